"""The updates that are not routine: a start, a resume, news from the daemon. It runs on the training thread.

It decides what the rates should be. `_step` writes them into the optimizer.
"""
