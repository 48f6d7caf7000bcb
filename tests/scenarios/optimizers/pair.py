"""A run of several optimizers whose rates show in their weights."""

import copy

import torch

from lrd_client import attach
from support.trainer import measured_step, receive, weight


class Muon(torch.optim.SGD):
    pass


class AdamW(torch.optim.SGD):
    pass


class Pair:
    """Two SGDs under the usual pair's names: one group at 0.5, then groups at 0.125 and 0.25."""

    def __init__(self, chain=None, scheduler=None, given=list, **options):
        self.muon = Muon([weight()], lr=0.5)
        self.adamw = AdamW(
            [{"params": [weight()], "lr": 0.125}, {"params": [weight()], "name": "head"}], lr=0.25
        )
        self.optimizers = [self.muon, self.adamw]
        self.schedulers = [scheduler(optimizer) for optimizer in self.optimizers] if scheduler else []
        self.given = given(self.optimizers)
        self.hook = attach(self.given, chain, **{"run": "train"} | options)

    def update(self, times=1):
        """Each group's rate in the last of so many steps. Each scheduler steps right after its optimizer."""
        for _ in range(times):
            rates = []
            for index, optimizer in enumerate(self.optimizers):
                rates += measured_step(optimizer)
                for scheduler in self.schedulers[index : index + 1]:
                    scheduler.step()
        return rates

    def send(self, verb, *arguments, **options):
        return receive(self.hook, lambda: verb(*arguments, wait=False, **options))

    def save(self):
        return copy.deepcopy([part.state_dict() for part in self.optimizers + self.schedulers])

    def load(self, checkpoint):
        for part, state in zip(self.optimizers + self.schedulers, copy.deepcopy(checkpoint), strict=True):
            part.load_state_dict(state)
        return self
