"""The code for rates on a GPU, run on CPU tensors that are treated as if asking for their value were slow."""

import pytest
import torch

from lrd_client._step import writers
from lrd_client._torch import tensor_rates
from support.trainer import Trainer


@pytest.fixture
def reads(monkeypatch):
    """The host's waits for a rate."""
    waits, item = [], torch.Tensor.item
    for module in writers, tensor_rates:
        monkeypatch.setattr(module, "is_on_device", torch.is_tensor)
    monkeypatch.setattr(torch.Tensor, "item", lambda self: (self.ndim or waits.append(1), item(self))[1])
    return waits


def rates_of(*values):
    return [torch.tensor(value, dtype=torch.float64) for value in values]


def halving(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)


@pytest.mark.parametrize(
    "lines", ["scale 0.5", "scale 0.25 --group 0", "0.25", "0.25\nscale 0.3", "cooldown 9"]
)
def test_a_schedulers_tensor_is_steered_as_a_float_is_without_being_read(reads, daemon, lines):
    for name in "train", "other":
        daemon.signal_file(name).write_text(lines + "\n")
    floats = Trainer([0.25, 1.0], halving)
    floats.update(8)
    tensors = Trainer(rates_of(0.25, 1.0), halving, run="other")
    tensors.update()
    reads.clear()
    tensors.update(7)
    assert (tensors.group_rates, reads) == (floats.group_rates, [])
    assert floats.group_rates[0] != [0.25, 1.0]


@pytest.mark.parametrize("max_lr", [None, 1.0])
def test_a_rate_that_is_written_through_data_is_followed(reads, daemon, max_lr):
    daemon.signal_file().write_text("scale 0.5 --at 3\n")
    run = Trainer(rates_of(1.0), max_lr=max_lr)
    for rate in 1.0, 0.95, 0.9, 0.8, 0.6, 0.4:
        run.optimizer.param_groups[0]["lr"].data.fill_(rate)
        run.update()
    assert run.rates[3:] == [0.4, 0.3, 0.2]
