"""After a rewind: do the restored weights do well? If not, the data is to blame. Part of the policy."""

import math
from dataclasses import dataclass, field
from statistics import median

from lrd.protocol import Evidence
from lrd_client._rescue.snapshot_index import SnapshotInfo

JUDGED, _PLAINLY = 6, 3  # losses in a trial, and in one that they leave in no doubt


@dataclass
class Trial:
    restored: SnapshotInfo
    why: str
    evidence: Evidence
    began: int  # on the clock of readings
    is_proven: bool
    blames_rate: bool
    before: float = math.nan  # the loss with the newer weights
    start: float = 0.0  # and before any training, for restored weights that have had no loss yet
    aside: int | None = None  # the step of the newer weights' snapshot
    losses: list[float] = field(default_factory=list)

    @property
    def finite(self) -> list[float]:
        return [loss for loss in self.losses if math.isfinite(loss)]

    def is_plainly_bad(self) -> bool:
        """A healthy run loses each withheld update, so new data should be known for that soon."""
        level = self._usual + max(0.75 * self._rise, 2 * self.restored.baseline.noise)
        is_enough = self.aside is not None and len(self.losses) >= _PLAINLY
        return is_enough and all(level <= loss < math.inf for loss in self.losses)

    def does_well(self, *, mostly: bool) -> bool:
        """`mostly` is enough where all else speaks against the newer weights."""
        baseline = self.restored.baseline
        margin = min(baseline.margin, max(self._rise, 5 * baseline.noise))
        limit = self._usual + max(margin / 2, self._rise / 3)
        if mostly and self.finite == self.losses != []:
            return median(self.losses) <= limit
        return sum(loss <= limit for loss in self.finite) >= 0.8 * len(self.losses)

    @property
    def _usual(self) -> float:
        baseline = self.restored.baseline
        return max(baseline.level, baseline.smooth) if baseline.count else self.start

    @property
    def _rise(self) -> float:
        return self.before - self._usual if math.isfinite(self.before) else 3 * self.restored.baseline.margin
