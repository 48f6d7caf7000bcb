"""A short steered run, and a tap that records every message of it."""

import json
from contextlib import contextmanager
from unittest import mock

import zmq

from support.trainer import Trainer
from support.waiting import until

RUN = {"lr": [0.01, 0.1], "names": ["backbone", "head"], "run": "wire"}
UPDATES_BETWEEN = 2  # after each snapshot that the trainer gets


@contextmanager
def tapped():
    """Yields a list that fills with [sender, receiver, message]."""
    messages, send, receive = [], zmq.Socket.send, zmq.Socket.recv
    ends = {zmq.DEALER: "trainer", zmq.REQ: "operator"}

    def tapped_send(socket, data, *arguments):
        entry = [ends[socket.type], "daemon", json.loads(data)]
        send(socket, data, *arguments)
        messages.append(entry)

    def tapped_receive(socket, *arguments):
        data = receive(socket, *arguments)
        messages.append(["daemon", ends[socket.type], json.loads(data)])
        return data

    with mock.patch.multiple(zmq.Socket, send=tapped_send, recv=tapped_receive):
        yield messages


def converse(control):
    """Returns each update's rates."""
    run = Trainer(**RUN)
    run.update(UPDATES_BETWEEN)
    for verb, arguments, options in (
        (control.set, [0.02], {"over": 3, "reason": "spike"}),
        (control.scale, [0.5], {"group": "backbone", "duration": 3}),
        (control.cooldown, [4], {"to": 0.001, "shape": "sqrt"}),
        (control.undo, [], {}),
        (control.clear, [], {}),
    ):
        run.send(verb, *arguments, run="wire", **options)
        run.update(UPDATES_BETWEEN)
        control.status("wire")
    run.hook.close()
    until(lambda: control.status("wire").state == "finished")
    control.history("wire"), control.export("wire"), control.path("wire")
    return run.group_rates
