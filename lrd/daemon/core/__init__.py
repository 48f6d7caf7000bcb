"""Every decision about a run. It does no I/O and reads no clock: callers pass `now`.

The rest of the daemon calls it on the main thread, and then stores and sends what it decided.
"""
