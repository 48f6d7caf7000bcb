"""Daemons and trainers live for weeks, so each must understand what any release of the other sends."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import zmq

from formats.wire import RUN, UPDATES_BETWEEN
from support.trainer import Trainer
from support.waiting import until

# Wording may improve, and clocks and paths differ. Of these, only the key must still be there.
FREE = {"message", "notes", "note", "warnings", "problems", "time", "silent_seconds", "signal_file", "path"}
FREE |= {"id", "parent", "head", "session", "lineage", "serial", "process", "elapsed", "step_seconds"}


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*/wire.json")), ids=lambda path: path.parent.name)
def recording(request):
    return json.loads(request.param.read_text())


def assert_says_the_same(now, then, free=FREE):
    if isinstance(then, dict):
        assert then.keys() <= now.keys()
        for key in then.keys() - free:
            assert_says_the_same(now[key], then[key], free)
    elif isinstance(then, list):
        for new, old in zip(now, then, strict=True):
            assert_says_the_same(new, old, free)
    else:
        assert now == then


def next_of_kind(socket, op):
    while (message := socket.recv_json())["op"] != op:
        pass
    return message


def test_the_daemon_answers_a_released_trainer_and_operator(recording, daemon):
    with zmq.Context() as context, context.socket(zmq.DEALER) as trainer, ThreadPoolExecutor(1) as operator:
        trainer.linger, trainer.rcvtimeo = 0, 30_000
        trainer.connect(f"ipc://{daemon.home}/lrd.sock")
        for sender, receiver, message in recording["messages"]:
            if sender == "trainer":
                trainer.send(json.dumps(message, separators=(",", ":")).encode())
                step = message["facts"].get("step", 0)
                until(lambda: [run.step for run in daemon.control.runs()] == [step])  # noqa: B023
            elif sender == "operator":
                request = {key: value for key, value in message.items() if key != "deadline"}
                answer = operator.submit(daemon.ask, request) if message["op"] != "ping" else None
            elif receiver == "trainer" and message["op"] == "snapshot":
                assert_says_the_same(next_of_kind(trainer, "snapshot"), message, FREE - {"id", "session"})
            elif receiver == "operator" and answer is not None:
                timing = {"step", "state", "previous_lr"}  # of the report that crossed the question
                assert_says_the_same(answer.result(), message, FREE | timing)


def test_the_trainer_obeys_a_released_daemon(recording, home):
    messages = [message for *_, message in recording["messages"] if "op" in message]
    welcome, *snapshots = [message for message in messages if message["op"] == "snapshot"]
    run = Trainer(**RUN)
    with zmq.Context() as context, context.socket(zmq.ROUTER) as daemon, ThreadPoolExecutor(1) as pool:
        daemon.linger, daemon.rcvtimeo = 0, 30_000
        daemon.bind(f"ipc://{home}/lrd.sock")
        first_updates = pool.submit(run.update, UPDATES_BETWEEN)
        peer, hello = daemon.recv_multipart()
        assert hello.startswith(b'{"op":"hello"')  # release 0.1.0 routes by these bytes
        assert_says_the_same(json.loads(hello), messages[0])

        def tell(snapshot):
            own = {key: json.loads(hello)[key] for key in ("session", "lineage")}
            daemon.send_multipart([peer, json.dumps(snapshot | own).encode()])

        tell(welcome)
        first_updates.result()
        for snapshot in snapshots:
            run.receive(lambda: tell(snapshot))  # noqa: B023
            run.update(UPDATES_BETWEEN)
        run.hook.close()
        reports = []
        while not (reports and json.loads(reports[-1])["leaving"]):
            reports.append(daemon.recv_multipart()[1])
    assert run.group_rates == recording["rates"]
    assert all(report.startswith(b'{"op":"report"') for report in reports)
    changes = [change for report in reports for change in json.loads(report)["changes"]]
    recorded = [change for message in messages if message["op"] == "report" for change in message["changes"]]
    assert_says_the_same(changes, recorded)
