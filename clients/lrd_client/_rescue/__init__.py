"""Rescuing a run by itself: skipping bad updates, and rewinding to snapshots in host memory.

`rescuer` is the door, and `settings` holds the public `Rescue`. Every decision is made in `policy`, which has
no torch. This is the only room that changes weights, or that uses a collective during an update.
"""
