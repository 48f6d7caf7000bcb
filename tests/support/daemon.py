import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import zmq

from lrd import Control, Unreachable
from support.waiting import until

BIN = Path(sys.executable).parent


def lrctl(*words, **environment):
    """Run the real command. No traceback may reach its user."""
    command = [BIN / "lrctl", *map(str, words)]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | environment, timeout=120
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    until(lambda: Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "T")


def megabytes(pid):
    """Resident memory."""
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


class Daemon:
    def __init__(self, home, log_path):
        self.home, self.log_path = home, log_path
        self.process = None
        self.control = Control(endpoint=f"ipc://{home}/lrd.sock")

    def start(self, *arguments, preexec_fn=None, **environment):
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                [BIN / "lrd", *map(str, arguments)],
                stderr=log,
                env=os.environ | {"LRD_HOME": str(self.home)} | environment,
                preexec_fn=preexec_fn,
            )
        until(self._answers)
        return self

    def _answers(self):
        assert self.process.poll() is None, self.log_path.read_text()
        try:
            return self.control._ping()
        except Unreachable:
            return None

    def stop(self, how=signal.SIGTERM):
        self.control.close()
        if self.process is not None and self.process.poll() is None:
            self.process.send_signal(how)
            self.process.send_signal(signal.SIGCONT)
        return self.process and self.process.wait(timeout=30)

    def kill(self):
        assert self.stop(signal.SIGKILL) == -signal.SIGKILL

    def freeze(self):
        freeze(self.process.pid)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def signal_file(self, run="train"):
        return self.home / "signals" / f"{run}.lr"

    def log(self, event=None):
        """A thread writes the log, so a line may come after the answer that it is about. Wait for it."""
        lines = self.log_path.read_text().splitlines() if self.log_path.exists() else []
        events = []
        for line in lines:
            with suppress(ValueError):  # a kill or a full disk can tear a line
                events.append(json.loads(line))
        return [entry for entry in events if event in (None, entry["event"])]

    def ask(self, *frames):
        """Send raw frames from a plain REQ socket, as a client in any language would."""
        with zmq.Context() as context, context.socket(zmq.REQ) as socket:
            socket.linger, socket.rcvtimeo = 0, 30_000
            socket.connect(f"ipc://{self.home}/lrd.sock")
            socket.send_multipart([f if isinstance(f, bytes) else json.dumps(f).encode() for f in frames])
            return json.loads(socket.recv())
