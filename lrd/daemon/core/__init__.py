"""Every decision about a run. It does no I/O and reads no clock: callers pass `now`.

`run` is the state. `commands`, `file_lines` and `reports` change it, with `draft` and `signal_text` to read
what was asked, `admission` to check it and `tickets` to answer it. `predict` and `views` only look.
`actions` does the same for a run's actions.

The rest of the daemon calls it on the main thread, and then stores and sends what it decided.
"""
