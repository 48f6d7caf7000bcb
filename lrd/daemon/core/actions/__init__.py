"""A run's actions in the daemon's books. Like the rest of `core`, it does no I/O and reads no clock.

`action_commands` takes what operators ask, and `action_reports` what trainers did. `action_views` only looks.
"""
