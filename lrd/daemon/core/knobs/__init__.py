"""The daemon's part in knobs, where it differs from the rate's. No I/O."""
