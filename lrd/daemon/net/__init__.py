"""The daemon's sockets, and who may use them. It moves bytes, and knows nothing of runs."""
