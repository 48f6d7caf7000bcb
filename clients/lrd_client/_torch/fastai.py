"""fastai's own optimizers, which lrd never imports.

Their `param_groups` are fresh copies each time. The rates that an update uses are in `hypers`.
"""

from collections import ChainMap
from typing import Any


class LiveGroups:
    """Groups that read and write a fastai optimizer's `hypers`. Only the training thread uses it."""

    def __init__(self) -> None:
        self._groups: list[Any] = []

    @staticmethod
    def needed_for(optimizer: object) -> bool:
        return {"hypers", "param_lists"} <= getattr(optimizer, "__dict__", {}).keys()

    def of(self, optimizer: Any) -> list[Any]:
        """The same objects each time, until a load replaces the `hypers`."""
        if [id(group.maps[0]) for group in self._groups] != list(map(id, optimizer.hypers)):
            pairs = zip(optimizer.hypers, optimizer.param_lists, strict=True)
            self._groups = [ChainMap(settings, {"params": list(weights)}) for settings, weights in pairs]
        return self._groups
