"""One update's verdict, which is the same on all ranks: are the gradients finite, and what was the loss?

With several ranks it takes one all-reduce of a few numbers. Without it one rank might skip alone, or rewind
alone on its own loss, and the ranks' weights would differ for good.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lrd_client._ranks.group import RankGroup
from lrd_client._rescue.finite import beside
from lrd_client._rescue.orders import Reading
from lrd_client._torch.members import Members
from lrd_client._torch.readback import HostCopy, local

_Number = float | Tensor
_PLAIN = frozenset({float, bool})


class RunningSum:
    """Adds up what the script records under one name. A value on a GPU stays there."""

    _needs_finite = False

    def __init__(self) -> None:
        self._total: Any = 0.0
        self._counted: Any = 0.0
        self._added = 0
        self.has_left_the_host = False

    def add(self, value: Any) -> None:
        self._added += 1
        if type(value) is float:
            number = value
        elif not isinstance(shard := local(value), Tensor):
            number = float(shard)
        elif shard.is_cpu:
            number = shard.item()
        else:
            self.has_left_the_host = True
            self._add_on_device(shard.detach().reshape(()).float())
            return
        if math.isfinite(number) or not self._needs_finite:
            self._total = self._total + number
            self._counted = self._counted + 1

    def take(self) -> tuple[_Number, _Number]:
        """The sum, and the number of values in it."""
        taken = self._total, self._counted
        self._total = self._counted = 0.0
        self._added = 0
        return taken

    def take_mean(self) -> float | None:
        """Only until it `has_left_the_host`."""
        mean = self._total / self._counted if self._counted else None
        self._total = self._counted = 0.0
        self._added = 0
        return mean

    def _add_on_device(self, value: Tensor) -> None:
        self._total = self._total + beside(value, self._total)
        self._counted = self._counted + 1


class Losses(RunningSum):
    """Only finite ones count. A micro-batch whose labels are all masked has a NaN loss, and does no harm."""

    _needs_finite = True

    def has_no_finite(self) -> Any:
        """Whether there were some, and each was NaN or infinite. On a GPU it is a tensor."""
        return self._added > 0 and self._counted == 0

    def _add_on_device(self, value: Tensor) -> None:
        is_finite = value.isfinite()
        self._total = self._total + beside(torch.where(is_finite, value, 0.0), self._total)
        self._counted = self._counted + beside(is_finite, self._counted)


class Signs(NamedTuple):
    """Each is true for all ranks if it is above 0 on any. Before the verdict, it may be a tensor."""

    lost: Any = False  # the loss or a later optimizer's gradient was not finite, though `bad` does not say so
    damaged: Any = False
    changed: Any = False
    grown: Any = False
    mended: Any = False  # BatchNorm's statistics were put back
    new_stage: Any = False


class Verdict:
    """It begins on the device, and the host may look at once or an update later. For the training thread.

    `reading`, `signs` and `spoilt_buffers` are there once `wait` has been called.
    """

    def __init__(
        self,
        step: int,
        bad: _Number,
        buffers: _Number,
        loss: RunningSum,
        norm: RunningSum,
        rate: float,
        signs: Signs,
        ranks: RankGroup | None,
        members: Members,
    ) -> None:
        """`bad` is 1 if a gradient is not finite, else 0. `buffers` is finite if they are.

        `ranks` is None for a run that has only one.
        """
        self.step = step
        self._on_the_way: HostCopy | None = None
        self._ranks = 1
        numbers = [bad, buffers, rate, *loss.take(), *norm.take(), *signs]
        are_plain = _PLAIN.issuperset(map(type, numbers))
        devices = [] if are_plain else [n.device for n in numbers if isinstance(n, Tensor) and not n.is_cpu]
        group = (ranks.process_group or dist.group.WORLD) if ranks and ranks.are_several() else None
        if group is None and not devices:
            self._bad = bad
            self._unpack(*(numbers if are_plain else map(float, numbers)))
            return
        device = devices[0] if group is None else meeting_place(group, members, devices)
        vector = torch.stack([_on(device, number) for number in numbers])
        if group is not None:
            dist.all_reduce(vector, group=group)
            self._ranks = group.size()
        self._bad = vector[0]
        self._on_the_way = HostCopy(vector)

    @property
    def flag(self) -> Tensor:
        """1 if the update must be skipped, else 0. With a GPU's gradients, it lies on a GPU."""
        return torch.as_tensor(self._bad, dtype=torch.float32).clamp(max=1)

    def wait(self) -> None:
        if self._on_the_way is not None:
            self._unpack(*self._on_the_way.read().tolist())
            self._on_the_way = None

    def _unpack(self, *numbers: Any) -> None:
        bad, buffers, rate, loss, losses, norm, norms, *signs = numbers
        means = loss / losses if losses else None, norm / norms if norms else None
        self.reading = Reading(self.step, *means, rate / self._ranks, bad > 0)
        self.signs = Signs._make(map(bool, signs))
        self.spoilt_buffers = not math.isfinite(buffers)


def meeting_place(group: Any, members: Members, in_use: Iterable[torch.device]) -> torch.device:
    """The device for the all-reduce. Ranks that chose different kinds would wait in different backends.

    So the kind depends on the weights and the group alone, and never on where this update's numbers lie.
    """
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    weight = next((weight for settings in members.param_groups for weight in settings["params"]), None)
    if weight is not None and local(weight).device.type in kinds:
        return local(weight).device
    if "cpu" in kinds:
        return torch.device("cpu")
    # Shards that are offloaded to the host, in a group that serves only GPUs.
    known = (device for device in (group.bound_device_id, *in_use) if device and device.type == kinds[0])
    return next(known, None) or torch.device(kinds[0], torch.get_device_module(kinds[0]).current_device())


def _on(device: torch.device, number: _Number) -> Tensor:
    if isinstance(number, Tensor) and not number.is_cpu:
        return number.to(device, torch.float32, non_blocking=device.type != "cpu")
    # A copy from the host would wait for the device. Filling does not, but refuses what float32 cannot hold.
    value = float(number)
    value = value * math.inf if abs(value) > 3e38 else value
    return torch.full((), value, dtype=torch.float32, device=device)
