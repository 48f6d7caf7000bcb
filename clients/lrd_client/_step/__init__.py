"""What runs around every update, on the training thread. Each call here is paid for on every step.

Anything that happens only now and then belongs in `_run`.
"""
