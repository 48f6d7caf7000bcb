"""Answering operators' requests, at once or when the trainer has spoken.

`door` sorts a request to `commands` or `questions`. They ask `core` what to do, and do the rest: find the
run, commit, and wait for its trainer. All of it runs on the main thread.
"""

from lrd.daemon.operators.door import Operators
from lrd.daemon.operators.waits import failure

__all__ = ["Operators", "failure"]
