"""Signal files: noticing that one changed, reading it, and handing its text to `core`."""
