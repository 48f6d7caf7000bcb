"""A real daemon on a host whose mounts can hang and whose clock can be set.

Both need root, so `install` wraps the few calls of `os` and `time` by which they reach the daemon.
"""

import os
import time
from pathlib import Path

from support.waiting import until


class SickHost:
    """Start the daemon with `**host.environment`."""

    def __init__(self, folder):
        folder.mkdir()
        self._folder = folder
        (folder / "sitecustomize.py").write_text(
            f"import support.daemons.sick_host as s; s.install({str(folder)!r})"
        )
        self.environment = {"PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"}
        self.recover()
        self.set_clock(0)

    def hang(self, prefix):
        """From now on, a call on any path that starts with `prefix` does not return."""
        (self._folder / "caught").unlink(missing_ok=True)
        self._tell("hung", prefix)

    def wait_until_caught(self):
        until((self._folder / "caught").exists)

    def recover(self):
        self._tell("hung", "nothing")

    def set_clock(self, seconds_off):
        self._tell("clock", seconds_off)

    def _tell(self, name, value):
        (self._folder / "new").symlink_to(str(value))  # a link's target is replaced in one step
        (self._folder / "new").replace(self._folder / name)


def install(folder):
    def told(name):
        return os.readlink(f"{folder}/{name}")  # noqa: PTH115

    def hanging(call):
        def wrapped(path, *arguments, **options):
            while str(path).startswith(told("hung")):
                Path(folder, "caught").touch()
                time.sleep(0.02)
            return call(path, *arguments, **options)

        return wrapped

    for name in "open", "stat", "lstat", "listdir", "mkdir", "replace":
        setattr(os, name, hanging(getattr(os, name)))
    true_time = time.time
    time.time = lambda: true_time() + float(told("clock"))
    time.time_ns = lambda: int(time.time() * 1e9)
