"""The rules for overrides, which daemon and trainer share so that they cannot disagree.

It does no I/O and reads no clock. It builds on `chain` and `protocol`.
"""
