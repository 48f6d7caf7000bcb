"""Every decision about a run. It does no I/O and reads no clock: callers pass `now`.

the state       `run`
a command       `commands`, with `admission` and `slips` to check it, `ramps` for a gentle way back, and
                `tickets` to answer it
a signal file   `signal_text` reads it, and `file_lines` applies it
a hello         `identity` says which run it is, `merge` what holds, `arrival` books that, `surprises` warns
a report        `reports`, `health`
only looking    `views`, `predict`, `forecast`
`actions` and `knobs` add what is particular to those.

The rest of the daemon calls it on the main thread, and then stores and sends what it decided.
"""
