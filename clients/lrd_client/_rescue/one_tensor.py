"""Rewinding one damaged weight tensor, where rewinding all would undo what the script has done since."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lrd_client._rescue.finite import STATISTICS
from lrd_client._rescue.writes import WILD
from lrd_client._torch.backup import is_plain, overwrite
from lrd_client._torch.readback import local

_MOMENTUM = "exp_avg", "momentum_buffer"
_THROWN_OFF = 100  # times the old statistics


class OneTensor:
    """Make it before `weight` and the optimizers' state go back, and call `finish` after that."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._damaged = local(weight).detach().clone()

    @torch.no_grad()
    def finish(self, weights: Iterable[Tensor], state_tables: list[dict[Any, Any]]) -> None:
        sound, damaged = local(self._weight).detach(), self._damaged
        if is_plain(sound) and sound.numel():
            sound.masked_fill_(damaged == 0, 0)  # what was pruned stays so
            limit = WILD * sound.abs().max().clamp(min=1)
            # A target network may have been given the same wild values.
            for other in (local(weight).detach() for weight in weights):
                if is_plain(other) and _kind(other) == _kind(sound):
                    overwrite(other, torch.where(damaged.abs().minimum(other.abs()) > limit, sound, other))
        for table in state_tables:
            for weight, entry in table.items():
                if isinstance(entry, dict):
                    _hold_zeros(weight, [entry.get(name) for name in _MOMENTUM])


def goes_along(module: nn.Module, name: str, old: Tensor) -> bool:
    """Whether a buffer goes back too. A BatchNorm that is not training has only what the script gave it."""
    if name not in STATISTICS or (present := module._buffers[name]) is None:
        return False
    limit = _THROWN_OFF * max([1, *old.abs().flatten().tolist()])
    return module.training or bool((local(present).abs() > limit).any())


def _kind(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device


def _hold_zeros(weight: Tensor, moments: list[Any]) -> None:
    """The old momentum would bring pruned values back to life."""
    for moment in moments:
        if isinstance(moment, Tensor) and is_plain(local(moment)) and moment.shape == weight.shape:
            local(moment).masked_fill_((local(weight) == 0).to(moment.device), 0)
