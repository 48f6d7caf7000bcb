"""Thousands of runs in one process: real sockets and real messages, with no optimizer behind them."""

import os
import resource

import zmq

from lrd import protocol
from lrd._net.process import this_process

LINKS = tuple(
    protocol.LinkStatus(kind, None, False, "") for kind in ("file", "socket", "warmup", "multistep")
)


def facts(step):
    rates = {"lrs": (0.1,), "scheduled": (0.1,), "ratios": (1.0,), "groups": (None,)}
    return protocol.Facts(step=step, links=LINKS, base=0.1, peak=0.1, step_seconds=0.1, **rates)


class Crowd:
    def __init__(self, home):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
        self.context, self.address, self.sockets = zmq.Context(), f"ipc://{home}/lrd.sock", []
        self.context.max_sockets = 8192

    def join(self, count):
        """Connect more runs, and return the daemon's answer to each."""
        first = len(self.sockets)
        for number in range(first, first + count):
            self.sockets.append(socket := self.context.socket(zmq.DEALER))
            socket.rcvtimeo = 100_000
            socket.connect(self.address)
            ids = {"lineage": os.urandom(8).hex(), "session": "s", "serial": 1, "process": this_process()}
            empty = {"forked_from": None, "signal_file": None, "held": (), "lines": {}, "head": None}
            start = {"first_step": 0, "resumed": False, "revision": 0, "changes": (), "facts": facts(0)}
            socket.send(protocol.encode(protocol.Hello(name=f"crowd{number}", **ids, **empty, **start)))
        return [protocol.decode_to_trainer(socket.recv()) for socket in self.sockets[first:]]

    def report(self, socket, second):
        """What a run of ten updates a second says each second, 10,000 steps in: a point of its curve."""
        step = 10_000 + 10 * second
        point = protocol.Point(step, 0.1, 0.1, 2.5, 2.75)
        socket.send(protocol.encode(protocol.Report(facts=facts(step + 1), points=(point,))), zmq.DONTWAIT)
        while socket.poll(0):
            socket.recv()

    def close(self):
        self.context.destroy(linger=0)
