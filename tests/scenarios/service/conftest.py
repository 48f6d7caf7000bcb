import os
import subprocess

import pytest

from support.waiting import until


@pytest.fixture
def wrapped_daemon(stopped_daemon):
    """Starts the real daemon by a command of the test's own."""

    def start(*command, stderr=None, **environment):
        with stopped_daemon.log_path.open("a") as log:
            stopped_daemon.process = subprocess.Popen(
                list(map(str, command)), stderr=stderr or log, env=os.environ | environment
            )
        until(stopped_daemon._answers)
        return stopped_daemon

    return start
