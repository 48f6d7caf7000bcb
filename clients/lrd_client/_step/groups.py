"""One optimizer's parameter groups, as lrd last saw them."""

import weakref
from operator import itemgetter
from typing import Any

from torch import Tensor

from lrd_client._torch.rates import Groups, TensorRates

rate_of = itemgetter("lr")


class GroupTable:
    """Which groups an optimizer has, and what kind of rates they hold. Only the training thread uses it."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.known: list[dict[str, Any]] = []
        self.tensors = TensorRates()
        self.careful = False  # a tensor rate, or a step that a CUDA graph may capture: no update is routine
        self.written: list[float] | None = None  # what a chain left in the groups, to notice another writer

    @property
    def names(self) -> list[str | None]:
        return [None if group.get("name") is None else str(group["name"])[:200] for group in self.known]

    def match(self, groups: Groups, ratios: list[float]) -> list[float | None]:
        """Make `groups` the known ones. Returns the ratio that each had among the earlier ones, if any."""
        earlier: dict[int, float] = {}
        for group, ratio in zip(self.known, ratios, strict=False):
            earlier.update(dict.fromkeys(_marks(group), ratio))
        self.known = list(groups)
        return [next((earlier[mark] for mark in _marks(group) if mark in earlier), None) for group in groups]

    def survey(self) -> None:
        self.careful = any(isinstance(group["lr"], Tensor) or group.get("capturable") for group in self.known)

    def start_over(self, groups: Groups = ()) -> None:
        """Assume nothing about the rates, but that those of `groups` stay as they are."""
        rates = list(map(rate_of, groups))
        self.written = rates if rates and all(type(rate) is float for rate in rates) else None
        self.tensors.forget()

    def floats(self, rates: list[Any], groups: Groups, *, exact: bool) -> list[float]:
        """`rates`, just read from `groups`, as floats. Unless `exact`, one on a GPU may lag."""
        if not self.careful:
            if type(sum(rates)) is float:
                return rates
            self.careful, exact = any(isinstance(rate, Tensor) for rate in rates), True
        return self.tensors.read(groups, exact=exact)


def _marks(group: dict[str, Any]) -> list[int]:
    """A group is the same if its dict is, or its first parameter: frameworks replace one or the other."""
    return [id(group), *map(id, group["params"][:1])]
