"""The release's real processes never take a knob for a rate."""

import subprocess

import pytest

from lrd import Refused
from scenarios.knobs.rigs import UNTOUCHED, Probed
from support.daemon import lrctl
from support.waiting import until


def test_a_released_daemon_refuses_knobs_and_does_not_spoil_the_scripts(released, stopped_daemon):
    daemon, run = released.start_daemon(stopped_daemon), Probed()
    run.update()
    for verb in daemon.control.set, daemon.control.scale:
        with pytest.raises(Refused, match="the daemon's lrd is too old for knobs"):
            verb(0.25, knobs={"weight_decay": 0.2})
    with pytest.raises(Refused, match="too old for knobs"):
        daemon.control.knobs()
    assert daemon.ask({"op": "set_knobs", "lr": 0.25, "knobs": {"aux": 2}})["outcome"] == "refused"
    daemon.signal_file().write_text("weight_decay = 0.2\n")
    until(lambda: daemon.control.status().problems)
    assert run.update(2) == UNTOUCHED

    run.hook.set(knobs={"weight_decay": 0.2})
    until(lambda: daemon.control.status().overrides, between=run.update)
    run.during(lambda: daemon.control.scale(0.5))
    assert run.update() == UNTOUCHED | {"lr": 0.25, "decays": [0.2, 0, 0.1]}
    run.during(daemon.control.clear)
    assert run.update() == UNTOUCHED


OLD_TRAINER = """
import logging, sys, torch
from lrd import Control, Refused
from lrd_client import attach
from support.trainer import measured_step, weight

with Control() as control:
    print([override.text for override in control.status("train").overrides])
    print([(e.text, e.lr) for e in control.history("train") if e.event == "applied"])
    print([summary.lr for summary in control.runs()])

def sgd():
    return torch.optim.SGD([{"params": [weight() for _ in range(n)]} for n in (5, 1, 1)], lr=0.5)

logging.getLogger("lrd").addHandler(logging.FileHandler(sys.argv[1] + "/old.log"))
try:
    attach(sgd(), replay=sys.argv[1] + "/export.json")
except Refused as refusal:
    print(refusal)
hook = attach(optimizer := sgd(), run="train")
optimizer.load_state_dict(torch.load(sys.argv[1] + "/steered.pt")[0])
print([group["weight_decay"] for group in optimizer.param_groups])
optimizer.load_state_dict(torch.load(sys.argv[1] + "/plain.pt")[0])
print(measured_step(optimizer), flush=True)
input()
print(measured_step(optimizer))
"""


def test_a_released_trainer_and_control_meet_a_run_with_knobs(released, daemon, tmp_path):
    run = Probed()
    run.update()
    (tmp_path / "plain.pt").write_bytes(run.save())
    run.during(lambda: daemon.control.set(knobs={"weight_decay": 0.2}))
    (tmp_path / "steered.pt").write_bytes(run.save())
    (tmp_path / "export.json").write_text(lrctl("export").stdout)
    run.hook.close()

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with released.python("-c", OLD_TRAINER, tmp_path, **pipes) as old:
        overrides, history, runs, replay, decays, rates = (old.stdout.readline().strip() for _ in range(6))
        with pytest.raises(Refused, match="trainer of train has an lrd that is too old for knobs"):
            daemon.control.set(0.25, knobs={"weight_decay": 0.3})
        daemon.signal_file().write_text("lr=0.25 weight_decay=0.3\n")
        until(lambda: any("train.lr" in problem for problem in daemon.control.status().problems))
        status = daemon.control.status()
        assert old.communicate("\n")[0].strip() == rates == "[0.5, 0.5, 0.5]"
    assert (overrides, history, runs) == (
        "['set weight_decay=0.2']",
        "[('set weight_decay=0.2', 0.5)]",
        "[0.5]",
    )
    assert "Upgrade lrd" in replay
    assert decays == "[0.1, 0.0, 0.05]"
    assert "Upgrade lrd to get its overrides back" in (tmp_path / "old.log").read_text()
    assert (status.overrides, ["too old for knobs" in problem for problem in status.problems]) == (
        [],
        [True] * 2,
    )
