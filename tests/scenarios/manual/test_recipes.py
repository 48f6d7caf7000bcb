"""The commands of docs/recipes.md, run by a shell as they stand there."""

import json
import math
import os
import re
import subprocess

import pytest
from torch.optim.lr_scheduler import CosineAnnealingLR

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
    names = {f"test_{title.lower().replace(' ', '_')}" for title in RECIPES}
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
