"""The `lrctl` command. Private: programs use `lrd.Control`, or `--json`.

`main` finds a command in `commands`, which asks the daemon through `Control` and shows the answer with
`display`. `host` has the work that needs no daemon.
"""
