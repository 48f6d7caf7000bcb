"""One module for each family of `lrctl` commands: its options, and what it asks of `Control`.

A module here imports `display` and other slow libraries inside its functions, so `lrctl set` starts quickly.
"""
