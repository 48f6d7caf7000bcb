"""The link that cuts the rate when a metric stops improving."""

import math
from functools import partial
from typing import Literal

import msgspec

from lrd._errors import Refused, suggest
from lrd._text import non_negative, quoted
from lrd.chain._link import Link, Modifier, Setting
from lrd.chain._positions import Position, count, position

_SMALLEST_CUT = 1e-8


class Counters(msgspec.Struct, frozen=True):
    """A plateau link's memory. It is stored in checkpoints."""

    best: float | None = None
    misses: int = 0
    resting: int = 0
    cut: float = 1.0


class Plateau(Link, frozen=True, tag="plateau"):
    """The rate beneath × factor^cuts, never cut below `min_lr`.

    A metric is a gain if it beats the best so far by the relative `threshold`. A cut comes when more than
    `patience` metrics in a row are no gain. The `cooldown` metrics after a cut count no misses, and metrics
    recorded before `start` are ignored.
    """

    factor: float = 0.1
    patience: int = 10
    mode: Literal["min", "max"] = "min"
    threshold: float = 1e-4
    cooldown: int = 0
    min_lr: float = 0.0
    start: Position = 0

    def __post_init__(self) -> None:
        whole = partial(count, least=0)
        self._check(factor=non_negative, threshold=non_negative, min_lr=non_negative)
        self._check(patience=whole, cooldown=whole, start=position)
        if self.factor >= 1:
            raise Refused(f"factor must be below 1, not {self.factor:g}", "0.5 halves the rate at each cut.")
        if self.mode not in ("min", "max"):
            raise Refused(f"unknown mode {quoted(self.mode)}", suggest(self.mode, ["min", "max"]))

    def _bind(self, setting: Setting) -> Modifier:
        setting.units.steps(self.start, "start")
        progress = setting.progress
        return Modifier(
            rate=lambda beneath: self._after_cut(beneath, progress.cut),
            note=lambda step: "no cut yet" if progress.cut == 1 else f"cut to {progress.cut:g} times",
        )

    def _after_cut(self, beneath: float, cut: float) -> float:
        return max(beneath * cut, min(self.min_lr, beneath))

    def _observe(self, counters: Counters, value: float, beneath: float) -> Counters:
        best, misses, resting, cut = msgspec.structs.astuple(counters)
        if self._is_gain(value, best):
            best, misses = value, 0
        else:
            misses += 1
        if resting:
            resting, misses = resting - 1, 0
        if misses > self.patience:
            resting, misses = self.cooldown, 0
            if self._after_cut(beneath, cut) - self._after_cut(beneath, cut * self.factor) > _SMALLEST_CUT:
                cut *= self.factor
        return Counters(best, misses, resting, cut)

    def _is_gain(self, value: float, best: float | None) -> bool:
        if not math.isfinite(value):
            return False
        if best is None:
            return True
        if self.mode == "min":
            return value < best * (1 - self.threshold)
        return value > best * (1 + self.threshold)
