"""The rules for overrides, which daemon and trainer share so that they cannot disagree.

`stack` is the arithmetic, `guard` the limit on jumps, `plan` the rates of a stretch of updates, and `held`
the overrides of one run as they change. `outline` lets the daemon run all that without the trainer's chain.

`beneath` always means the rates that an override lies on: the chain's, or else the optimizer's.

It does no I/O and reads no clock. It builds on `chain` and `protocol`.
"""
