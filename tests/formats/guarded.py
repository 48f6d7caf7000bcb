"""A run with what version 2 added: knobs, the script's own changes, an action and a rescue."""

import json
import pickle

import torch

from lrd_client import Rescue, attach
from support.daemon import lrctl
from support.trainer import receive
from support.waiting import until

NAN_AT, DAMAGE_AT, SAVED_AT, ACTION_AT, STEPS = 5, 40, 70, 75, 80


class Guarded:
    def __init__(self, **options):
        self.model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
        torch.nn.init.zeros_(self.model.weight)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, weight_decay=0.01)
        self.rescue, self.evaluated = Rescue(self.model, every=10), []
        actions = {"evaluate": lambda: self.evaluated.append(self.hook.step_count)}
        self.hook = attach(self.optimizer, run="guarded", rescue=self.rescue, actions=actions, **options)
        self.target = self.hook.knob("target", 1.0)

    def train_to(self, end):
        """Returns the weight."""
        weight = self.model.weight
        for step in range(self.hook.step_count, end):
            if step == DAMAGE_AT:
                weight.data.fill_(1e3)
            loss = (weight - self.target.value).square().sum() * (torch.nan if step == NAN_AT else 1)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.hook.record(loss=loss)
            self.hook.run_actions()
        return weight.item()

    def load(self, path):
        model, optimizer = torch.load(path, weights_only=True)
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)
        return self


def record(daemon, folder):
    run, control = Guarded(), daemon.control
    run.train_to(2)
    run.hook.scale(0.5, at=20)
    receive(run.hook, lambda: control.set(knobs={"weight_decay": 0.05, "target": 1.1}, wait=False))
    run.train_to(3)
    receive(run.hook, lambda: control.do("evaluate", at=ACTION_AT, wait=False))
    run.train_to(SAVED_AT)
    (folder := folder / "guarded").mkdir()
    torch.save([run.model.state_dict(), run.optimizer.state_dict()], folder / "checkpoint.pt")
    (folder / "things.pickle").write_bytes(pickle.dumps([run.rescue, run.target, control.knobs()]))
    (folder / "weight.json").write_text(json.dumps(run.train_to(STEPS)) + "\n")
    run.hook.close()
    until(lambda: control.status().state == "finished")
    (folder / "export.json").write_text(lrctl("export").stdout)
