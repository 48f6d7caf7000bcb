"""The shell blocks of the pages on steering and watching succeed on a live run."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from lrd import Refused
from lrd_client import attach
from scenarios.manual.pages import blocks, text
from support.daemon import BIN
from support.waiting import until


class Run:
    """It has every name that those pages use."""

    def __init__(self):
        self.optimizers = {
            name: torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=lr)
            for name, lr in [("muon", 0.02), ("adamw", 0.005)]
        }
        actions = {"save": lambda: "last.pt", "eval": lambda: None}
        self.hook = attach(self.optimizers, run="sweep-1", actions=actions)

    def update(self):
        if not self.hook.should_stop:
            for optimizer in self.optimizers.values():
                optimizer.step()
            self.hook.record(loss=1.0)
            self.hook.run_actions()

    def during(self, action):
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(action)
            until(future.done, timeout=120, between=self.update)
            return future.result()


def knows_its_pace(control):
    try:
        return control.cooldown("1h", dry_run=True)
    except Refused:
        return False


def test_they_succeed(daemon, tmp_path):
    (tmp_path / "train.csv").write_text("step,loss\n1,2.5\n")
    (tmp_path / "trainer_state.json").write_text('{"log_history": [{"step": 1, "loss": 2.5}]}')
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    shell = partial(subprocess.run, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
    run = Run()
    run.during(lambda: until(lambda: knows_its_pace(daemon.control)))
    for page in "lrctl", "several-optimizers", "watching", "health", "signal-files", "actions":
        for line in "".join(blocks(text(page), "sh")).splitlines():
            if line.startswith("lrctl wait"):  # for trouble that this run never has
                continue
            result = run.during(partial(shell, line))
            assert result.returncode == 0, (page, line, result.stderr)
