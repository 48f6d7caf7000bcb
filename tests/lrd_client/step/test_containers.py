"""An optimizer that holds a list of others is not always a container of them."""

import pytest
import torch
from torch.optim import SGD, Optimizer

from lrd_client import attach


class WithHelper(SGD):
    def __init__(self, weights):
        super().__init__(weights, lr=1.0)
        self.helpers = [SGD([torch.nn.Parameter(torch.zeros(1))], lr=1.0)]


class AmongPeers(WithHelper):
    def __init__(self, weights):
        super().__init__(weights)
        self.helpers.append(self)


class HandsItsRateOn(Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 1.0})
        self.inner = [SGD([weight], lr=1.0) for weight in weights]

    def step(self):
        for inner in self.inner:
            inner.param_groups[0]["lr"] = self.param_groups[0]["lr"]
            inner.step()


class Container(HandsItsRateOn):
    """As torchtitan's: its own groups count for nothing, and it saves what is inside."""

    def step(self):
        for inner in self.inner:
            inner.step()

    def state_dict(self):
        return [inner.state_dict() for inner in self.inner]

    def load_state_dict(self, states):
        for inner, state in zip(self.inner, states, strict=True):
            inner.load_state_dict(state)


@pytest.mark.parametrize("kind", [WithHelper, AmongPeers, HandsItsRateOn, Container])
def test_a_change_reaches_the_weights_and_the_checkpoint(kind):
    weights = [torch.nn.Parameter(torch.zeros(1)) for _ in range(2)]
    for weight in weights:
        weight.grad = torch.ones(1)
    with attach(optimizer := kind(weights)) as hook:
        hook.scale(0.5)
        optimizer.step()
        saved = optimizer.state_dict()
    with attach(optimizer := kind(weights)) as hook:
        optimizer.load_state_dict(saved)
        optimizer.step()
        assert ([weight.item() for weight in weights], hook.step_count) == ([-1.0, -1.0], 2)
