"""The run's curve: the training thread appends, and the background thread thins."""

import math
from bisect import bisect_left
from collections import deque
from operator import itemgetter
from typing import TypeAlias, TypeVar

from lrd._curve import thin, width_for
from lrd.protocol import Point

Update: TypeAlias = tuple[int, list[float], list[float]]  # step, the rates beneath, the rates used

_T = TypeVar("_T")
_POINTS_PER_RUN = 512
_step_of, _value_of = itemgetter(0), itemgetter(1)


class Samples:
    def __init__(self, kept: bool = True) -> None:
        self.updates: deque[Update] = deque(maxlen=16384 * kept)
        self.losses: deque[tuple[int, float]] = deque(maxlen=65536 * kept)
        self._last: Update | None = None
        self._waiting: list[tuple[int, float]] = []  # losses that no update has followed yet
        self._unsent: list[Point] = []

    def collect(self) -> list[Point]:
        """The points not yet sent, with what has come since the last call."""
        updates, fresh = _drain(self.updates), _drain(self.losses)
        losses = sorted(self._waiting + fresh, key=_step_of)
        self._waiting = [] if updates else _most_telling(losses)
        if updates:
            self._last, taken = updates[-1], 0
            last, width = self._last[0], width_for(self._last[0], _POINTS_PER_RUN)
            for end in range((updates[0][0] // width + 1) * width, last + width + 1, width):
                upto = len(losses) if end > last else bisect_left(losses, end, key=_step_of)
                update = updates[bisect_left(updates, end, key=_step_of) - 1]
                self._unsent.append(_point(update, losses[taken:upto]))
                taken = upto
        elif fresh and self._last is not None:  # as when GradScaler skips every update for NaN
            self._unsent.append(_point((self._last[0] + 1, *self._last[1:]), losses))
        self._unsent = thin(self._unsent, 2 * _POINTS_PER_RUN)
        return self._unsent

    def sent(self) -> None:
        self._unsent = []


def _drain(queue: deque[_T]) -> list[_T]:
    return [queue.popleft() for _ in range(len(queue))]


def _most_telling(losses: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Bound a backlog, keeping its highest loss, or a non-finite one."""
    if len(losses) <= _POINTS_PER_RUN:
        return losses
    worst = max(losses, key=lambda sample: sample[1] if math.isfinite(sample[1]) else math.inf)
    return [worst, *losses[-_POINTS_PER_RUN:]]


def _point(update: Update, samples: list[tuple[int, float]]) -> Point:
    step, scheduled, rates = update
    losses = list(map(_value_of, samples))
    finite = losses if math.isfinite(sum(losses)) else list(filter(math.isfinite, losses))
    mean = sum(finite) / len(finite) if finite else None
    return Point(step, max(rates), max(scheduled), mean, max(finite, default=None), len(finite) < len(losses))
