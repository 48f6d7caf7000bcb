"""The daemon's home folder, and the lock that keeps a second daemon out of it."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from lrd._errors import Refused

JOURNAL_NAME = "journal.sqlite"
LOCK_NAME = "lock"


class HomeLock:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._path = home / LOCK_NAME
        self._descriptor = self._take()

    def keep(self) -> None:
        """Take the lock again if its file, or the whole home, was deleted."""
        with suppress(FileNotFoundError):
            if self._path.stat().st_ino == os.fstat(self._descriptor).st_ino:
                return
        previous, self._descriptor = self._descriptor, self._take()
        os.close(previous)

    def close(self) -> None:
        os.close(self._descriptor)

    def _take(self) -> int:
        try:
            self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._home.stat().st_mode & 0o1000:  # a sticky folder such as /tmp belongs to everybody
                raise Refused(f"{self._home} is a shared folder", "Set LRD_HOME to a folder of your own.")
            self._home.chmod(0o700)
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            remedy = "Set LRD_HOME to a folder that you own."
            raise Refused(f"cannot use {self._home} as the home: {error.strerror}", remedy) from None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            holder = os.read(descriptor, 20).decode(errors="replace").strip() or "unknown"
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                cause = f"a daemon (pid {holder}) already runs in {self._home}"
                raise Refused(cause, "Use that one, stop it, or set LRD_HOME to another folder.") from None
            raise Refused(f"cannot lock {self._path}: {error.strerror}", "Use a local LRD_HOME.") from None
        with suppress(OSError):  # a full disk must not keep the daemon from starting
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"{os.getpid()}\n".encode())
        return descriptor
