"""The `lrd` daemon. Private: its interfaces are the command line, the socket and the signal files."""
