"""The link that cuts the rate when a metric stops improving."""

import math
from typing import ClassVar, Literal

import msgspec

from lrd._errors import Refused
from lrd._fields import one_of, whole
from lrd._positions import Position, position
from lrd._text import non_negative
from lrd.chain._link import Link, Modifier, Setting


class Counters(msgspec.Struct, frozen=True):
    """A plateau link's memory. It is stored in checkpoints."""

    best: float | None = None
    misses: int = 0
    resting: int = 0
    cut: float = 1.0


class Plateau(Link, frozen=True, tag="plateau"):
    """The rate beneath × factor^cuts, never cut below `min_lr`.

    A metric is a gain if it beats the best so far by `threshold`. A cut comes when more than `patience`
    metrics in a row are no gain; one of `eps` or less is skipped. The `cooldown` metrics after a cut count
    no misses, and metrics recorded before `start` are ignored. `floor` says whose rate `min_lr` bounds:
    the fastest group's, to which the others keep their ratio, or each group's, as in torch.
    """

    _always_answers: ClassVar[bool] = False

    factor: float = 0.1
    patience: int = 10
    mode: Literal["min", "max"] = "min"
    threshold: float = 1e-4
    cooldown: int = 0
    min_lr: float = 0.0
    start: Position = 0
    threshold_mode: Literal["rel", "abs"] = "rel"
    eps: float = 1e-8
    floor: Literal["fastest", "each"] = "fastest"

    def __post_init__(self) -> None:
        self._check(mode=one_of("min", "max"), threshold_mode=one_of("rel", "abs"))
        self._check(factor=non_negative, threshold=non_negative, min_lr=non_negative, eps=non_negative)
        self._check(patience=whole, cooldown=whole, start=position, floor=one_of("fastest", "each"))
        if self.factor >= 1:
            raise Refused(f"factor must be below 1, not {self.factor:g}", "0.5 halves the rate at each cut.")

    def _reads_lr(self) -> bool:
        return False

    def _bind(self, setting: Setting) -> Modifier:
        setting.units.steps(self.start, "start")
        progress = setting.progress
        return Modifier(
            rate=lambda beneath: self._after_cut(beneath, progress.cut),
            note=lambda step: "no cut yet" if progress.cut == 1 else f"cut to {progress.cut:g} times",
            each_group=self.floor == "each",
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
            if self._after_cut(beneath, cut) - self._after_cut(beneath, cut * self.factor) > self.eps:
                cut *= self.factor
        return Counters(best, misses, resting, cut)

    def _is_gain(self, value: float, best: float | None) -> bool:
        if not math.isfinite(value):
            return False
        if best is None:
            return True
        if self.threshold_mode == "abs":
            return value < best - self.threshold if self.mode == "min" else value > best + self.threshold
        if self.mode == "min":
            return value < best * (1 - self.threshold)
        return value > best * (1 + self.threshold)
