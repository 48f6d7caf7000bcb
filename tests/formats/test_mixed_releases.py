"""The release's real processes, steering and steered by today's."""

import json
import subprocess

import zmq

from support.trainer import Trainer
from support.waiting import until

OLD_TRAINER = """
from support.trainer import Trainer
from support.waiting import until

run = Trainer()
until(lambda: run.update() == 0.05, timeout=100)
"""


def test_a_released_lrctl_and_daemon_steer_todays_trainer(released, stopped_daemon):
    daemon = released.start_daemon(stopped_daemon)
    run = Trainer()
    run.update()
    assert run.during(released.python("-m", "lrd.ctl", "scale", "0.5").wait) == 0
    assert (run.update(), daemon.control.status().lr) == (0.05, 0.05)


def test_todays_daemon_steers_a_released_trainer(released, daemon):
    with released.python("-c", OLD_TRAINER) as trainer:
        until(daemon.control.runs, timeout=100)
        assert daemon.control.scale(0.5).outcome == "applied"
    assert trainer.returncode == 0


OLD_LOOK = """
from lrd import Control

with Control() as control:
    seen = control.status().overrides + [event for event in control.history() if event.event == "applied"]
    for item in seen:
        print(item.via, item.reason)
"""


def test_only_a_released_control_is_told_that_the_scripts_change_came_by_the_socket(released, daemon):
    run, reason = Trainer(), '{"via":"script"}'
    run.hook.scale(0.5, reason=reason)
    run.update()
    assert [override.via for override in daemon.control.status().overrides] == ["script"]
    assert "script" in {event.via for event in daemon.control.history()}
    with released.python("-c", OLD_LOOK, stdout=subprocess.PIPE, text=True) as look:
        assert look.stdout.read().splitlines() == [f"socket {reason}"] * 2

    for numbered, request in [
        (False, b'{"op":"status"}'),
        (True, b'{"op": "status"}'),
        (True, b'{"op":"status","capabilities":["own_changes"]}'),
    ]:
        with zmq.Context() as context, context.socket(zmq.REQ) as client:
            client.linger, client.rcvtimeo, client.req_correlate = 0, 15_000, numbered
            client.connect(f"ipc://{daemon.home}/lrd.sock")
            client.send(request)
            assert json.loads(client.recv())["overrides"][0]["via"] == "script"
