"""A small network with a rescue, and the accidents that tests arrange for it."""

import copy

import torch
from torch import nn

from lrd_client import Rescue, attach


def adamw(weights):
    return torch.optim.AdamW(weights, 0.01)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))


def batch(step, rank=0):
    inputs = torch.randn(32, 5, generator=torch.Generator().manual_seed(step * 8 + rank))
    return inputs[:, :4], inputs[:, :4].sum(1, keepdim=True) + inputs[:, 4:] / 2


def same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)
    return True


class Patient:
    """`nan` lists the steps with a NaN batch, and `corrupt` those before which a weight is damaged."""

    def __init__(self, build=adamw, *, nan=(), corrupt=(), rescue=True, device="cpu", **options):
        self.model, self.device = network().to(device), device
        built = build(list(self.model.parameters()))
        self.optimizers = built if isinstance(built, list) else [built]
        self.nan, self.corrupt, self.passes, self.ema = nan, corrupt, 0, None
        rescue = Rescue(self.model, **({} if rescue is True else rescue)) if rescue else None
        self.hook = attach(built, rescue=rescue, **{"run": "train"} | options)

    def loss(self):
        step, self.passes = self.passes, self.passes + 1
        inputs, targets = (part.to(self.device) for part in batch(step))
        if step in self.corrupt:
            self.model[3].weight.data[0, 0] = self.corrupt[step] if isinstance(self.corrupt, dict) else 3e4
        return (self.model(inputs * torch.nan if step in self.nan else inputs) - targets).square().mean()

    def update(self):
        (loss := self.loss()).backward()
        for optimizer in self.optimizers:
            optimizer.step()
        self.model.zero_grad()
        self.hook.record(loss=loss)

    def train_to(self, passes):
        while self.passes < passes:
            self.update()
        return self

    def state(self):
        """A copy of all that a rewind must put back."""
        states = [optimizer.state_dict()["state"] for optimizer in self.optimizers]
        return copy.deepcopy([self.model.state_dict(), states, self.ema and self.ema.state_dict()])

    def weights(self):
        return [weight.detach().clone() for weight in self.model.parameters()]

    def is_well(self):
        inputs, targets = (part.to(self.device) for part in batch(10**6))
        with torch.no_grad():
            return float((copy.deepcopy(self.model).eval()(inputs) - targets).square().mean()) < 1
