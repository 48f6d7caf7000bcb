"""The commands of docs/recipes.md, run by a shell as they stand there."""

import json
import math
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.optim.lr_scheduler import CosineAnnealingLR

from lrd_client import attach
from scenarios.actions.loop import Loop
from support.daemon import BIN
from support.paths import ROOT
from support.trainer import Trainer, untouched
from support.waiting import until

SECTIONS = re.split(r"^## ", (ROOT / "docs" / "recipes.md").read_text(), flags=re.MULTILINE)[1:]
RECIPES = {text.partition("\n")[0]: re.findall(r"```\w+\n(.*?)```", text, re.DOTALL) for text in SECTIONS}
SCRIPT = """
import sys
from pathlib import Path
from support.trainer import Trainer

run = Trainer(run=None).load(Path(sys.argv[sys.argv.index("--resume") + 1]).read_bytes())
run.update(3)
print(run.rates)
"""


def cosine(optimizer):
    return CosineAnnealingLR(optimizer, 10**6)


@pytest.fixture
def shell(daemon, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT / "tests")}
    return lambda block: subprocess.check_output(
        ["sh", "-ec", block], cwd=tmp_path, env=environment, text=True
    )


def steer(run, shell, block):
    """The step at which the block's change applied."""
    output = run.during(lambda: shell(block))
    return int(re.search(r"applied at step ([\d,]+),", output)[1].replace(",", ""))


def resnet(**options):
    run = Trainer(run="resnet", **options)
    run.update(5)
    return run


def test_each_recipe_is_tested_here():
    names = {f"test_{re.sub('[ -]', '_', title.lower())}" for title in RECIPES}
    assert names <= set(globals())


def test_rescue_a_spike(shell):
    run = resnet(scheduler=cosine)
    cut, back, again = (steer(run, shell, block) for block in RECIPES["Rescue a spike"])
    run.update(510)
    lowered = {*range(cut, back), *range(again, again + 500)}
    schedule = enumerate(untouched(cosine, len(run.rates)))
    assert run.rates == [rate * 0.33 if step in lowered else rate for step, rate in schedule]


def test_cool_down_early(shell):
    run = resnet()
    start = steer(run, shell, *RECIPES["Cool down early"])
    run.update(2010)
    assert run.rates[start + 499] == pytest.approx(0.05)
    assert run.rates[start + 1998] > 0
    assert set(run.rates[start + 1999 :]) == {0.0}


def test_extend_a_run(shell, tmp_path):
    schedule, commands = RECIPES["Extend a run"]
    (tmp_path / "longer.toml").write_text(schedule)
    run = resnet(lr=0.05)
    start = steer(run, shell, commands)
    run.update(210)
    assert run.rates[start] == pytest.approx(0.05, rel=0.01)
    for step in range(start + 199, len(run.rates)):
        assert run.rates[step] == pytest.approx(0.05 * (1 + math.cos(math.pi * step / 20000)))


def test_change_the_rate_on_resume(daemon, shell, tmp_path):
    run = resnet()
    (tmp_path / "resnet.pt").write_bytes(run.save())
    run.hook.close()
    until(lambda: daemon.control.status().state == "finished")
    output = shell(*RECIPES["Change the rate on resume"])
    assert json.loads(output.splitlines()[-1]) == [1e-4] * 3


def test_branch_from_a_checkpoint(daemon, shell, tmp_path):
    run = resnet()
    (tmp_path / "resnet.pt").write_bytes(run.save())
    output = run.during(lambda: shell(*RECIPES["Branch from a checkpoint"]))
    assert json.loads(output) == pytest.approx([0.0999, 0.0998, 0.0997])
    assert set(run.rates) == {0.1}
    assert daemon.control.history("resnet-short")[0].event == "forked"


def saved_and_then(daemon, path, verb, argument):
    run = resnet()
    path.write_bytes(run.save())
    run.send(verb, argument)
    run.update(3)
    run.hook.close()
    until(lambda: daemon.control.status().state == "finished")


def test_go_back_before_a_spike(daemon, shell, tmp_path):
    saved_and_then(daemon, tmp_path / "before-spike.pt", daemon.control.scale, 0.33)
    assert json.loads(shell(*RECIPES["Go back before a spike"]).splitlines()[-1]) == [0.1 * 0.7] * 3


def test_continue_from_before_a_cooldown(daemon, shell, tmp_path):
    saved_and_then(daemon, tmp_path / "before-cooldown.pt", daemon.control.cooldown, 2)
    assert json.loads(shell(*RECIPES["Continue from before a cooldown"]).splitlines()[-1]) == [0.1] * 3


def test_fine_tune_from_a_steered_run(daemon):
    run, tuned = resnet(), Trainer(attached=False)
    run.send(daemon.control.cooldown, 2)
    assert run.update(3) == 0
    scope = {"attach": attach, "optimizer": tuned.optimizer, "checkpoint": run.optimizer.state_dict()}
    exec(*RECIPES["Fine-tune from a steered run"], scope)
    assert (tuned.update(), scope["hook"].step_count) == (1e-5, 1)


def test_out_of_budget(shell):
    run = Loop(run="resnet")
    run.update(5)
    with ThreadPoolExecutor(1) as pool:
        output = pool.submit(shell, *RECIPES["Out of budget"])
        until(lambda: run.hook.should_stop, timeout=60, between=run.update)
        run.hook.close()
        assert "then it saves and stops" in output.result()
    assert run.calls == [("save", len(run.rates))]
    assert run.rates[-2001] == 0.1 > run.rates[-2000] > run.rates[-2] > run.rates[-1] == 0


def test_a_checkpoint_before_a_risky_change(shell):
    run = Loop(run="resnet")
    run.update(5)
    start = steer(run, shell, *RECIPES["A checkpoint before a risky change"])
    ((_, saved),) = run.calls
    assert saved <= start
    assert set(run.rates[:start]) == {0.1}
    assert run.rates[start] > 0.1


def test_preemption_under_slurm(daemon, shell, tmp_path):
    script, batch = RECIPES["Preemption under SLURM"]
    (tmp_path / "train.py").write_text(script)
    slurm = """SLURM_JOB_ID=7; scontrol() { echo "$@"; }
        srun() { sh -c 'echo $$ >pid; exec "$@"' - "$@"; }\n"""
    step = 0
    for number, printed in (signal.SIGUSR1, "requeue 7\n"), (signal.SIGTERM, ""):
        with ThreadPoolExecutor(1) as pool:
            output = pool.submit(shell, slurm + batch)
            until(lambda: any(run.step > step for run in daemon.control.runs()), timeout=120)  # noqa: B023
            os.kill(int((tmp_path / "pid").read_text()), number)
            assert output.result() == printed
        *_, begun, stopped, finished = daemon.control.history("resnet")
        assert (begun.step, stopped.event, stopped.result) == (step, "done", "last.pt")
        step = stopped.step
        assert (finished.event, finished.step) == ("finished", step)
