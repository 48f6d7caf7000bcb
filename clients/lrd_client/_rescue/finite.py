"""Asking whether tensors are finite, and keeping NaN out of a model's buffers."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lrd_client._torch.backup import overwrite
from lrd_client._torch.members import Members
from lrd_client._torch.readback import local
from lrd_client._torch.weights import weights_of

_SMALL = 8192  # values
_SEEN_AT_ONCE = ("cpu",)  # devices on which looking at a flag costs nothing
_CHECKED = torch.float32, torch.bfloat16, torch.float16, torch.float64  # float8 has no arithmetic
STATISTICS = "running_mean", "running_var"

_GRAD, _IS_CPU = attrgetter("grad"), attrgetter("is_cpu")
_Places = list[tuple[Any, str]]  # a module's table of buffers, and a name in it


def magnitude(tensors: Iterable[Tensor]) -> float | Tensor:
    """One number that is finite if they all are, and if their squares do not overflow, as Adam's would.

    It is a tensor if any of them lies on a device. On the host, floats are quicker.
    """
    kinds: dict[tuple[torch.device | None, torch.dtype], list[Tensor]] = defaultdict(list)
    small: list[Tensor] = []
    for tensor in tensors:
        if type(tensor) is not Tensor:
            tensor = local(tensor)
        if tensor.is_sparse:
            tensor = tensor._values()
        if not tensor.is_cpu:
            kinds[tensor.device, tensor.dtype].append(tensor)
        elif tensor.ndim == 1 and tensor.numel() < _SMALL:
            small.append(tensor)
        else:
            kinds[None, tensor.dtype].append(tensor)
    if small:  # for a bias, the call costs the host more than the values do
        joined = torch.cat(small)
        kinds[None, joined.dtype].append(joined)
    total: float | Tensor = 0.0
    for (device, dtype), batch in kinds.items():  # a foreach call is fast only on tensors of one kind
        norms = torch._foreach_norm(batch, dtype=torch.float32 if dtype is torch.float16 else None)
        if device is None:
            total = total + sum(map(Tensor.item, norms)) * 0  # only a NaN or an infinity is left of it
        else:
            total = total + beside(torch.stack(norms).detach().sum().float(), total)
    return total


def are_finite(tensors: list[Tensor]) -> bool:
    """As `magnitude` would tell, of dense tensors on the CPU."""
    return not tensors or math.isfinite(sum(map(Tensor.item, torch._foreach_norm(tensors))))


class HostCheck:
    """A short way to see that one optimizer's gradients on the CPU are finite. It sorts them once."""

    def __init__(self) -> None:
        self._fits = False
        self._sort([])

    def passes(self, members: Members) -> bool:
        """False also if it cannot tell."""
        if len(members) > 1:
            return False
        weights = weights_of(members[0].stepped())
        if len(weights) != len(self._is_small):
            self._sort(weights)
        if self._fits:
            try:
                joined = torch.cat(list(map(_GRAD, compress(weights, self._is_small))))
                if joined.is_cpu:
                    return are_finite([joined, *map(_GRAD, compress(weights, self._is_large))])
            except (TypeError, RuntimeError):  # one is missing or sparse
                pass
            self._fits = False
        return False

    def _sort(self, weights: list[Tensor]) -> None:
        self._is_small = [weight.ndim == 1 and weight.numel() < _SMALL for weight in weights]
        self._is_large = [not is_small for is_small in self._is_small]
        are_plain = all(type(weight) is nn.Parameter and weight.is_cpu for weight in weights)
        self._fits = are_plain and any(self._is_small)


def beside(number: Any, other: Any) -> Any:
    """`number`, where it can be combined with `other`. A model may lie on two GPUs."""
    if isinstance(number, Tensor) and isinstance(other, Tensor) and not other.is_cpu:
        return number.to(other.device, non_blocking=True)
    return number


class RunningStatistics:
    """BatchNorm's, as they last were finite. Only the training thread uses it, and it never waits.

    A bad batch poisons them in the forward pass, before any update can be skipped, and an evaluation or a
    snapshot may come next. So a GPU puts them back by itself. It puts back all of them, since a batch that
    has made one variance infinite has made the others wild.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.remember()

    def remember(self) -> None:
        """They are to be taken as they are, as after a load or a rewind."""
        self.look()
        self._kept = {kind: torch.cat(batch) for kind, batch in self._batches().items()}

    def mend(self) -> float | Tensor:
        """After a forward pass. Gives a number above 0 if it has put them back."""
        mended: float | Tensor = 0.0
        if not self.places:
            return mended
        kept = self._kept
        self._kept = {}
        for kind, batch in self._batches().items():
            values = self._kept[kind] = torch.cat(batch)
            if (old := kept.get(kind)) is None or old.shape != values.shape:
                continue
            spoilt = (old.isfinite() & ~values.isfinite()).any()
            if kind[0].type in _SEEN_AT_ONCE and not spoilt:
                continue
            values = self._kept[kind] = torch.where(spoilt, old, values)
            torch._foreach_copy_(batch, torch.split(values, [len(buffer) for buffer in batch]))
            mended = mended + beside(spoilt.float(), mended)
        return mended

    def look(self) -> None:
        """For those that are new."""
        self.places = [place for place in _places(self._model) if _is_statistic(*place)]

    def _batches(self) -> dict[tuple[torch.device, torch.dtype], list[Tensor]]:
        batches = defaultdict[tuple[torch.device, torch.dtype], list[Tensor]](list)
        for _, _, buffer in _present(self.places):
            # Autograd does not count a write to `data`, so a graph that the script has kept stays usable.
            batches[buffer.device, buffer.dtype].append(buffer.data)
        return batches


class Buffers:
    """A model's other floating-point buffers, as they last were finite. Only the training thread uses it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.places: _Places = []
        self._kept: dict[tuple[int, str], Tensor] = {}
        self._endless: set[tuple[int, str]] = set()  # such as a mask that holds -inf on purpose
        self.look()
        self.keep(self.copies())

    def copies(self) -> dict[tuple[int, str], Tensor]:
        """Pass them to `keep`, once they are known to be finite."""
        if not (self.places and (present := _present(self.places))):
            return {}
        with torch.no_grad():
            copies = torch._foreach_mul([buffer for _, _, buffer in present], 1)
        return {(id(table), name): copy for (table, name, _), copy in zip(present, copies, strict=True)}

    def keep(self, copies: dict[tuple[int, str], Tensor]) -> None:
        self._kept = copies

    def keep_if_finite(self) -> bool:
        """False also if it cannot tell without waiting."""
        copies = self.copies()
        values = list(copies.values())
        if all(map(_IS_CPU, values)) and are_finite(values):
            self._kept = copies
            return True
        return False

    def repair(self, *, spoilt: bool) -> bool:
        """Put back the buffers of each module in which one has turned NaN or infinite. It does wait.

        A mask may be filled with -inf on purpose, so that stays unless the batch was `spoilt`.
        Returns whether any were put back.
        """
        present = _present(self.places)
        kept = {
            (id(table), name): old
            for table, name, buffer in present
            if (old := self._kept.get((id(table), name))) is not None and old.shape == buffer.shape
        }
        damaged: set[int] = set()
        for table, name, buffer in present:
            if buffer.isfinite().all():
                continue
            if (id(table), name) in kept and (spoilt or (buffer.isnan() | buffer.isposinf()).any()):
                damaged.add(id(table))
            else:
                self._endless.add((id(table), name))
        for table, name, buffer in present:
            if id(table) in damaged and (key := (id(table), name)) in kept and key not in self._endless:
                overwrite(buffer, kept[key])
        self.look()
        return bool(damaged)

    def look(self) -> None:
        """For those that are new."""
        self.places = []
        for table, name in _places(self._model):
            if _is_statistic(table, name):
                continue
            key = id(table), name
            if key not in self._kept and key not in self._endless and local(table[name]).isinf().any():
                self._endless.add(key)
            if key not in self._endless:
                self.places.append((table, name))


def _places(model: nn.Module) -> _Places:
    return [
        (module._buffers, name)
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None
        and not (is_lazy(buffer) or buffer.is_meta)
        and buffer.dtype in _CHECKED
        and buffer.layout == torch.strided
    ]


def _is_statistic(table: Any, name: str) -> bool:
    return name in STATISTICS and table[name].ndim == 1 and not table[name].is_inference()


def _present(places: _Places) -> list[tuple[Any, str, Tensor]]:
    """The script may have removed a buffer since, as `prune.remove` does."""
    return [
        (table, name, local(table[name]))
        for table, name in places
        if name in table and table[name] is not None
    ]
