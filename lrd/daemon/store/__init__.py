"""The daemon's home folder: its lock, and the SQLite journal. It stores what `core` decided."""
