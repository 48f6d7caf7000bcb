"""The run's curve: the training thread appends, and the background thread makes points of it."""

import math
import time
from collections import defaultdict, deque
from typing import TypeAlias

from lrd._records.points import thin, width_for
from lrd.protocol import Point

Update: TypeAlias = tuple[int, list[float], list[float]]  # step, the rates beneath, the rates used

_POINTS_PER_RUN = 512
_LEAD_SECONDS = 1.0


class Samples:
    """The training thread appends to `stream`. The background thread calls `collect` and `sent`.

    The stream holds bare losses, other values each after its name, and only the update that ends each
    stretch. Keeping an object for every update would feed the garbage collector, whose full passes stop a
    process for a tenth of a second.
    """

    def __init__(self, kept: bool = True) -> None:
        self.stream: deque[float | str | Update] = deque(maxlen=2**18 * kept)
        self._reached = -1  # the step of the last point
        self._unsent: list[Point] = []
        self._values = defaultdict[str, list[float]](list)  # of the stretch that has not ended
        self._values_lead: bool | None = None  # whether the script records before it steps
        self._values_came = 0.0  # when the first of `_values` was collected
        self._updated = False  # until then, `last` is a checkpoint's update

    def end_stretch(self, update: Update) -> int:
        """Returns the step that ends the next stretch."""
        self.stream.append(update)
        following = update[0] + 1
        return following | (width_for(following, _POINTS_PER_RUN) - 1)

    def collect(self, last: Update) -> list[Point]:
        """The points not yet sent, up to the `last` update."""
        if self._values_lead is None and self.stream:
            self._values_lead = not isinstance(self.stream[0], tuple)
        name = "loss"
        for sample in [self.stream.popleft() for _ in range(len(self.stream))]:
            if isinstance(sample, tuple):
                self._add(sample)
                self._updated = True
            elif isinstance(sample, str):
                name = sample
            else:
                if not self._values:
                    self._values_came = time.monotonic()
                self._values[name].append(sample)
                name = "loss"
        # A loss that is recorded before its update waits for it. But the update may never come, as when
        # GradScaler skips them all for NaN.
        waits = self._values_lead and time.monotonic() - self._values_came < _LEAD_SECONDS
        waits = waits and math.isfinite(sum(self._values.get("loss", ())))
        if last[2] and (last[0] > self._reached or (self._values and not waits)):
            kept = {} if self._updated or not waits else {n: self._values.pop(n) for n in list(self._values)}
            self._add(last)
            self._values.update(kept)
        self._unsent = thin(self._unsent, 2 * _POINTS_PER_RUN)
        return self._unsent

    def sent(self) -> None:
        self._unsent = []

    def _add(self, update: Update) -> None:
        step, scheduled, rates = update
        losses = self._values.pop("loss", [])
        finite = _finite(losses)
        metrics = {name: _mean(known) for name, values in self._values.items() if (known := _finite(values))}
        mean, highest = _mean(finite) if finite else None, max(finite, default=None)
        self._values.clear()
        self._reached = max(step, self._reached)
        self._unsent.append(
            Point(
                self._reached, max(rates), max(scheduled), mean, highest, len(finite) < len(losses), metrics
            )
        )


def _finite(values: list[float]) -> list[float]:
    return values if math.isfinite(sum(values)) else list(filter(math.isfinite, values))


def _mean(values: list[float]) -> float:
    mean = sum(values) / len(values)
    return mean if math.isfinite(mean) else max(values)  # the sum of finite values can overflow
