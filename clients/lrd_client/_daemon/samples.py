"""The run's curve: the training thread appends, and the background thread makes points of it."""

import math
import time
from collections import defaultdict, deque
from typing import TypeAlias

from lrd._records.points import thin, width_for
from lrd.protocol import Point

Update: TypeAlias = tuple[int, list[float], list[float]]  # step, the rates beneath, the rates used
_Values: TypeAlias = defaultdict[str, list[float]]

_POINTS_PER_RUN = 512
_LEAD_SECONDS = 60.0
_BEGUN = None  # in the stream: the first update of a stretch has been made


class Samples:
    """The training thread appends to `stream`. The background thread calls `collect` and `sent`.

    The stream holds bare losses, other values each after its name, and only the updates that begin and end
    each stretch. Keeping an object for every update would feed the garbage collector, whose full passes stop
    a process for a tenth of a second.

    A value between two stretches belongs to the later one if its name "leads", and else to the earlier.
    A name leads if it was first recorded before the first update.
    """

    def __init__(self, kept: bool = True) -> None:
        self.stream: deque[float | str | Update | None] = deque(maxlen=2**18 * kept)
        self._ends: int | None = None  # the last step of the stretch under way; the training thread's

        self._reached = -1  # the step of the last point
        self._unsent: list[Point] = []
        self._leads: dict[str, bool] = {}
        self._updated = False
        self._ended: Update | None = None  # the update that ended a stretch, until the next one begins
        self._values: _Values = defaultdict(list)
        self._early: _Values = defaultdict(list)  # of a stretch that has not begun
        self._early_since = 0.0

    def mark(self, update: Update) -> int:
        """Note an update that begins or ends a stretch. Returns the step of the next that does."""
        step = update[0]
        if self._ends is None:
            self.stream.append(_BEGUN)
            self._ends = step | (width_for(step, _POINTS_PER_RUN) - 1)
        if step < self._ends:
            return self._ends
        self.stream.append(update)
        self._ends = None
        return step + 1

    def collect(self, last: Update, *, final: bool = False) -> list[Point]:
        """The points not yet sent, up to the `last` update. After a `final` call, no update will come."""
        name = "loss"
        for sample in [self.stream.popleft() for _ in range(len(self.stream))]:
            if sample is _BEGUN:
                self._begin_stretch()
            elif isinstance(sample, tuple):
                self._ended = sample
            elif isinstance(sample, str):
                name = sample
            else:
                self._take(name, sample)
                name = "loss"
        if self._ended and self._ended[0] > last[0]:  # the training thread has moved on since
            last = self._ended
        if last[2] and last[0] >= self._reached:
            if final or self._has_waited_in_vain():
                self._admit_early()
            self._add(last)
        self._unsent = thin(self._unsent, 2 * _POINTS_PER_RUN)
        return self._unsent

    def sent(self) -> None:
        self._unsent = []

    def _take(self, name: str, value: float) -> None:
        if self._leads.setdefault(name, not self._updated) and (self._ended or not self._updated):
            if not self._early:
                self._early_since = time.monotonic()
            self._early[name].append(value)
        else:
            self._values[name].append(value)

    def _begin_stretch(self) -> None:
        if self._ended:
            self._add(self._ended)
        self._ended, self._updated = None, True
        self._admit_early()

    def _has_waited_in_vain(self) -> bool:
        """The update may never come, as when GradScaler skips them all for NaN."""
        is_finite = math.isfinite(sum(self._early.get("loss", ())))
        return not is_finite or time.monotonic() - self._early_since > _LEAD_SECONDS

    def _admit_early(self) -> None:
        for name, values in self._early.items():
            self._values[name] += values
        self._early.clear()

    def _add(self, update: Update) -> None:
        step, scheduled, rates = update
        if step <= self._reached and not self._values:
            return
        losses = self._values.pop("loss", [])
        finite = _finite(losses)
        metrics = {name: _mean(known) for name, values in self._values.items() if (known := _finite(values))}
        mean, highest = _mean(finite) if finite else None, max(finite, default=None)
        self._values.clear()
        self._reached = step
        self._unsent.append(
            Point(step, max(rates), max(scheduled), mean, highest, len(finite) < len(losses), metrics)
        )


def _finite(values: list[float]) -> list[float]:
    return values if math.isfinite(sum(values)) else list(filter(math.isfinite, values))


def _mean(values: list[float]) -> float:
    mean = sum(values) / len(values)
    return mean if math.isfinite(mean) else max(values)  # the sum of finite values can overflow
