"""Daemons in unusual settings: with no sockets, forked, several at once, crowded, old, or on a sick host."""
