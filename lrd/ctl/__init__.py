"""The `lrctl` command. Private: programs use `lrd.Control`, or `--json`."""
