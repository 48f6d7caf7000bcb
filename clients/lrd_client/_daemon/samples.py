"""The run's curve: the training thread appends, and the background thread makes points of it."""

import math
from collections import deque
from typing import TypeAlias

from lrd._records.points import thin, width_for
from lrd.protocol import Point

Update: TypeAlias = tuple[int, list[float], list[float]]  # step, the rates beneath, the rates used

_POINTS_PER_RUN = 512


class Samples:
    """The training thread appends to `stream`. The background thread calls `collect` and `sent`.

    The stream holds bare losses, and only the update that ends each stretch. Keeping an object for every
    update would feed the garbage collector, whose full passes stop a process for a tenth of a second.
    """

    def __init__(self, kept: bool = True) -> None:
        self.stream: deque[float | Update] = deque(maxlen=2**18 * kept)
        self._reached = -1  # the step of the last point
        self._unsent: list[Point] = []

    def end_stretch(self, update: Update) -> int:
        """Returns the step that ends the next stretch."""
        self.stream.append(update)
        following = update[0] + 1
        return following | (width_for(following, _POINTS_PER_RUN) - 1)

    def collect(self, last: Update) -> list[Point]:
        """The points not yet sent, up to the `last` update."""
        losses: list[float] = []
        for sample in [self.stream.popleft() for _ in range(len(self.stream))]:
            if isinstance(sample, tuple):
                self._add(sample, losses)
                losses = []
            else:
                losses.append(sample)
        # Losses may come with no update, as when GradScaler skips them all for NaN.
        if last[2] and (losses or last[0] > self._reached):
            self._add(last, losses)
        self._unsent = thin(self._unsent, 2 * _POINTS_PER_RUN)
        return self._unsent

    def sent(self) -> None:
        self._unsent = []

    def _add(self, update: Update, losses: list[float]) -> None:
        step, scheduled, rates = update
        finite = losses if math.isfinite(sum(losses)) else list(filter(math.isfinite, losses))
        mean, highest = sum(finite) / len(finite) if finite else None, max(finite, default=None)
        self._reached = max(step, self._reached)
        self._unsent.append(
            Point(self._reached, max(rates), max(scheduled), mean, highest, len(finite) < len(losses))
        )
