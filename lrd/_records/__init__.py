"""What lrd stores outside the journal: a checkpoint's state, an export, and the points of a curve.

Users keep these files, so each format is recorded in tests/formats. It builds on `chain` and `protocol`.
"""
