"""Reading and writing the groups' rates, be they floats or tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from lrd._errors import Refused
from lrd._text import non_negative
from lrd_client._torch.readback import Readback

Groups: TypeAlias = Sequence[dict[str, Any]]

FOREIGN_WRITER = (
    "something else writes the optimizer's lr, and the chain overrules it. To change the rate, set the "
    "chain's lr or use lrctl. To keep a scheduler, call attach() without a chain."
)


class Fill(NamedTuple):
    """An override that was written into the user's tensor."""

    group: int
    beneath: float
    version: int


Swapped: TypeAlias = list[tuple[dict[str, Any], Any, Any, Fill | None]]  # group, the user's rate, ours


def checked_rates(groups: Groups, key: str = "lr") -> list[float]:
    if any(isinstance(rate := group.get("lr"), Tensor) and not rate.is_floating_point() for group in groups):
        raise Refused("an integer tensor cannot hold a rate", "Write torch.tensor(1.0), with the point.")
    try:
        return [non_negative(group.get(key, group.get("lr")), "its rate") for group in groups]
    except Refused as refusal:
        remedy = "Give every parameter group an lr. An optimizer that sets its own rate cannot be steered."
        raise Refused(f"a parameter group cannot be steered: {refusal.cause}", remedy) from None


def give_own_tensors(groups: Groups) -> None:
    """Groups share the optimizer's default tensor, and one fill would set them all."""
    seen = set()
    for group in groups:
        if isinstance(rate := group["lr"], Tensor):
            if id(rate) in seen:
                group["lr"] = rate.clone()
            seen.add(id(rate))


class TensorRates:
    """Reads and writes rates that may be tensors. Only the training thread uses it.

    Asking a GPU for a value stalls it. So this remembers each value with the tensor's version counter.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, int, float]] = {}
        self._spares: dict[int, Tensor] = {}
        self._readback = Readback[int]()

    @property
    def has_spares(self) -> bool:
        return bool(self._spares)

    def read(self, groups: Groups, *, exact: bool) -> list[float]:
        """Unless `exact`, a rate that a scheduler wrote on a GPU may lag by a few updates."""
        for index, value in self._readback.finished():
            if self._known[index][1] < 0:
                self._known[index] = self._known[index][0], -1, value
        return [self._read(index, group["lr"], exact) for index, group in enumerate(groups)]

    def overwrite(self, groups: Groups, rates: Sequence[float]) -> bool:
        """Write `rates` for good, and tell whether somebody else had written since the last time."""
        foreign = False
        for index, (group, rate) in enumerate(zip(groups, rates, strict=True)):
            if not isinstance(tensor := group["lr"], Tensor):
                group["lr"] = rate
                continue
            known = self._known.get(index)
            untouched = known is not None and known[0] is tensor and known[1] == tensor._version
            foreign = foreign or (known is not None and not untouched)
            if known is not None and known[0] is not tensor:
                give_own_tensors(groups)
            if known is None or not untouched or known[2] != rate:
                self._fill(index, group["lr"], rate)
        return foreign

    def swap_in(self, groups: Groups, beneath: Sequence[float], rates: Sequence[float]) -> Swapped:
        swap: Swapped = []
        filled: dict[int, float] = {}
        for index, (group, rate) in enumerate(zip(groups, rates, strict=True)):
            users = group["lr"]
            if not isinstance(users, Tensor):
                group["lr"] = rate
                swap.append((group, users, rate, None))
            elif id(users) not in filled:
                filled[id(users)] = rate
                self._fill(index, users, rate)
                swap.append((group, users, users, Fill(index, beneath[index], users._version)))
            elif filled[id(users)] != rate:
                # The user may fill the shared tensor by hand, so it is only set aside for this update.
                if index not in self._spares:
                    self._spares[index] = users.clone()
                group["lr"] = spare = self._spares[index].fill_(rate)
                swap.append((group, users, spare, None))
        return swap

    def undo(self, tensor: Tensor, fill: Fill) -> None:
        if tensor._version == fill.version:  # else the user has written a rate since
            self._fill(fill.group, tensor, fill.beneath)

    def forget(self) -> None:
        self._known, self._spares, self._readback = {}, {}, Readback[int]()

    def _fill(self, index: int, tensor: Tensor, rate: float) -> None:
        tensor.detach().fill_(rate)  # shares the version counter, and works on a rate that requires grad
        self._known[index] = tensor, tensor._version, rate

    def _read(self, index: int, rate: Any, exact: bool) -> float:
        if not isinstance(rate, Tensor):
            return float(rate)
        if rate.is_cpu:
            return rate.item()
        known = self._known.get(index)
        if known is not None and known[0] is rate and known[1] == rate._version:
            return known[2]
        if exact or known is None:
            self._known[index] = rate, rate._version, rate.item()
        else:
            self._readback.start(index, rate)
            self._known[index] = rate, -1, known[2]
        return self._known[index][2]
