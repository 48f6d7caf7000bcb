import fcntl
import os
import re
import select
import struct
import subprocess
import termios

import pytest

from support.daemon import BIN
from support.waiting import until

STYLE = re.compile(r"\x1b\[[0-9;]*m")


class Terminal:
    """A program on a pseudo-terminal of its own."""

    def __init__(self, words, size, environment):
        self.master, self.slave = os.openpty()
        self.resize(*size)
        self.modes = termios.tcgetattr(self.slave)
        self._output = b""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *map(str, words)],
            stdin=self.slave,
            stdout=self.slave,
            stderr=self.slave,
            env=os.environ | {"TERM": "xterm-256color", "PATH": f"{BIN}:{os.environ['PATH']}"} | environment,
        )

    def resize(self, columns, lines):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))

    def type(self, keys):
        os.write(self.master, keys.encode())

    @property
    def output(self):
        while select.select([self.master], [], [], 0)[0]:
            self._output += os.read(self.master, 65536)
        return self._output.decode(errors="replace")

    @property
    def text(self):
        return STYLE.sub("", self.output)

    @property
    def screen(self):
        """The last frame of a full-screen program. Each begins by moving the cursor home."""
        return self.text.rpartition("\x1b[H")[2].replace("\r", "")

    def shows(self, *words, between=None):
        """Wait for a whole frame that holds all the words."""

        def frame():
            screen = self.screen
            assert "Traceback" not in screen, screen
            return all(word in screen for word in (*words, "q quits")) and screen

        try:
            return until(frame, between=between)
        except AssertionError as error:
            raise AssertionError(f"no {words} in:\n{self.screen}") from error

    def wait(self):
        until(lambda: self.process.poll() is not None, between=lambda: self.output)
        assert "Traceback" not in self.output, self.output
        return self.process.returncode

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)


@pytest.fixture
def terminal(monkeypatch):
    for name in "COLUMNS", "LINES", "FORCE_COLOR", "TTY_COMPATIBLE":
        monkeypatch.delenv(name, raising=False)
    opened = []

    def start(*words, size=(80, 24), **environment):
        opened.append(Terminal(words, size, environment))
        return opened[-1]

    yield start
    for one in opened:
        one.close()


@pytest.fixture
def train():
    """Make updates with these losses, and wait until the daemon knows of them."""

    runs = []  # a run finishes when its optimizer is collected

    def train(daemon, run, losses):
        runs.append(run)
        for loss in losses:
            if loss is not None:
                run.hook.record_loss(loss)
            run.update()
        name = run.options["run"]
        until(lambda: daemon.control.status(name).step == run.hook.step_count)

    return train
