"""What the tests of the finder, the EMA and the builder share."""

import copy
import json
import random

import numpy as np
import pytest
import torch
from torch import nn

from support.paths import ROOT


def reference_cases(name):
    lines = (ROOT / "tests" / "data" / f"{name}.jsonl").read_text().splitlines()
    return [pytest.param(case, id=case["id"]) for case in map(json.loads, lines)]


def close(expected):
    return pytest.approx(expected, rel=1e-9, abs=1e-15)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def weights(**values):
    """A model that is nothing but these float64 parameters."""
    return nn.ParameterDict(
        {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
    )


class Training:
    """A seeded run that uses dropout, BatchNorm, Adam and every global random generator."""

    def __init__(self):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.batches = torch.utils.data.DataLoader(torch.randn(24, 4), batch_size=8, shuffle=True)

    def loss(self, batch):
        noise = 0.01 * (random.random() + np.random.rand())
        return (self.model(batch + noise) - batch.sum(dim=1, keepdim=True)).square().mean()

    def step(self, batch):
        self.optimizer.zero_grad()
        loss = self.loss(batch)
        loss.backward()
        self.optimizer.step()
        return loss

    def epoch(self):
        for batch in self.batches:
            self.step(batch)

    def state(self):
        """Everything that a sweep could leave a trace in, as numbers."""
        state = {
            "model": self.model.state_dict(),
            "gradients": [weight.grad for weight in self.model.parameters()],
            "optimizer": self.optimizer.state_dict()["state"],
            "rates": [group["lr"] for group in self.optimizer.param_groups],
            "random": [hash(random.getstate()[1]), np.random.get_state()[1:3], torch.get_rng_state()],
        }
        return copy.deepcopy(state)
