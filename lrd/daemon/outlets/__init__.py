"""Where events leave the daemon. Each outlet is one file here, and `Server` lists them.

An outlet may read `core`'s values. It changes no run, and does not touch the journal or the sockets.
"""
