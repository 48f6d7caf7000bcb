"""Reaching the daemon: its address, the keys for TCP, and telling whether a process still lives.

Daemon, trainer and `lrctl` all use it. It knows nothing of runs or rates.
"""
