"""Which snapshots are kept, and which one to go back to. It knows their steps, and never sees a tensor."""

from typing import NamedTuple

from lrd._health.baseline import LossBaseline
from lrd._health.detector import Detector

_TRUST = 8  # calm updates that must follow a snapshot, since damage may take a few to show
_SPREAD = 3  # each older gap is this many times as wide


class SnapshotInfo(NamedTuple):
    """One snapshot, and how the run stood then."""

    step: int
    baseline: LossBaseline
    detector: Detector


class SnapshotIndex(list[SnapshotInfo]):
    """Oldest first. The newest two lie `every` updates apart, and older ones ever further."""

    def __init__(self, most: int, every: int) -> None:
        self._most, self.every = most, every

    @property
    def steps(self) -> tuple[int, ...]:
        return tuple(snapshot.step for snapshot in self)

    @property
    def next_step(self) -> int:
        return self[-1].step + self.every if self else 0

    def is_due(self, step: int) -> bool:
        return step >= self.next_step

    def trusted(self, calm: int, sound: int) -> SnapshotInfo:
        """The newest that calm updates have followed, given the last calm step and the last clean look."""
        return self.at_or_before(min(calm - _TRUST, sound))

    def at_or_before(self, step: int) -> SnapshotInfo:
        """Else the oldest."""
        return next((snapshot for snapshot in reversed(self) if snapshot.step <= step), self[0])

    def add(self, snapshot: SnapshotInfo, needed: SnapshotInfo | None) -> None:
        """To make room it drops another, but never `needed`."""
        if len(self) >= self._most:
            self.pop(self._least_useful(needed))
        self.append(snapshot)

    def drop_after(self, step: int) -> None:
        self[:] = [snapshot for snapshot in self if snapshot.step <= step]

    def drop_before(self, step: int) -> None:
        self[:] = [snapshot for snapshot in self if snapshot.step >= step]

    def _least_useful(self, needed: SnapshotInfo | None) -> int:
        gap = self.every
        for index in range(len(self) - 2, 0, -1):
            gap *= _SPREAD
            if self[index].step - self[index - 1].step < gap and self[index] is not needed:
                return index
        return int(self[0] is needed)
