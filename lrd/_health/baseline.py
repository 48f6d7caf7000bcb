"""What loss is usual for a run just now, and how far above that is trouble.

The detector needs some 75 updates to be sure of a divergence. A rewind costs little and is checked
afterwards, so rescue acts on a few. Every limit is relative to the run's own past.
"""

import math

from msgspec import Struct
from msgspec.structs import replace

_KNOWN, _SETTLED = 10, 20  # losses before there is any limit, and before it is a tight one
_RESTART = 200  # losses for which a warm restart is left to the detector
_SMOOTHING = 0.1  # the weight of a new loss in `smooth`, once that has settled


class LossBaseline(Struct, frozen=True):
    """Each loss that is no trouble makes a new one.

    >>> baseline = LossBaseline()
    >>> for step in range(300):
    ...     baseline = baseline.after(2 + 60 / (step + 20) + step % 3 / 50, rate=0.1)
    >>> round(baseline.level, 1), round(baseline.level + baseline.margin, 1)
    (2.2, 2.5)
    """

    count: int = 0
    start: float = 0.0  # the loss before training
    smooth: float = 0.0  # the mean of the last ten or so
    level: float = 0.0  # follows `smooth` down at once, and up slowly
    noise: float = 0.0  # a loss's mean distance from `smooth`
    swing: float = 0.0  # the highest that `smooth` has lately been above `level`
    rate: float = 0.0  # the mean of the last fifty or so
    peak_rate: float = 0.0
    restart: int = 0  # how many more losses belong to a warm restart

    @property
    def has_fallen(self) -> bool:
        """Whether training has clearly driven this loss down."""
        fall = self.start - self.level
        return self.level >= 0 and fall > max(self.start / 10, 3 * self.noise, 2 * self.swing)

    @property
    def margin(self) -> float:
        """A loss that stays this far above `level` is trouble."""
        fall, chance = self.start - self.level, max(5 * self.noise, 2 * self.swing)
        if self.count < _KNOWN:
            return math.inf
        if self.count < _SETTLED or self.restart:
            return max(2 * chance, 2 * abs(self.start), 2 * abs(self.level))
        if self.has_fallen:
            return max(chance, fall / 10, self.level / 10)
        # Fine-tuning starts low, and a GAN's or a policy's loss may drift anywhere.
        return max(2 * chance, abs(fall), abs(self.level) / (3 if self.swing < self.level / 20 else 0.5))

    def is_ruin(self, loss: float) -> bool:
        """Whether it is far worse than before any training."""
        return self.count > 0 and loss > self.start + abs(self.start)

    def at_rate(self, rate: float) -> "LossBaseline":
        """A schedule that jumps back to a rate which it has had before raises the loss on purpose."""
        restarts = 1.5 * self.rate < min(rate, self.peak_rate) and rate <= 1.5 * self.peak_rate
        return replace(self, restart=_RESTART) if restarts else self

    def warily_after(self, loss: float, rate: float) -> "LossBaseline":
        """Soon after a rewind, when the slow harm of a rate that is still too high must not become usual."""
        new = self.after(loss, rate)
        if self.count < _SETTLED:
            return new
        level, noise = min(new.level, self.level), min(new.noise, self.noise * 1.002)
        return replace(new, level=level, noise=noise, swing=self.swing)

    def after(self, loss: float, rate: float) -> "LossBaseline":
        if not self.count:
            return LossBaseline(1, loss, loss, loss, rate=rate, peak_rate=rate)
        count = self.count + 1
        if count > _SETTLED and loss > self.level + 5 * self.noise:  # one wild batch must not blind it
            loss = min(loss, self.level + 1.5 * self.margin)
        smooth = self.smooth + (loss - self.smooth) * max(_SMOOTHING, 2 / (count + 1))
        level = min(smooth, self.level + (smooth - self.level) * max(0.01, 1 / count))
        mean_rate = self.rate + (rate - self.rate) * max(0.02, 2 / (count + 1))
        return LossBaseline(
            count,
            self.start,
            smooth,
            level,
            noise=self.noise + (abs(loss - self.smooth) - self.noise) * max(0.02, 3 / (count + 2)),
            swing=max(self.swing * 0.999, self.smooth - self.level if smooth < self.smooth else 0.0),
            rate=mean_rate,
            peak_rate=max(self.peak_rate, mean_rate),
            restart=max(self.restart - 1, 0),
        )


class SafeLosses:
    """Tells, without making the baselines that follow one, that a loss would lie within their margin.

    No level falls below the lowest `smooth`. No margin is less than a tenth of the level, or of its fall.
    """

    def __init__(self, baseline: LossBaseline) -> None:
        self._start, self._smooth = baseline.start, baseline.smooth
        self._floor = min(baseline.level, baseline.smooth) if baseline.count >= _SETTLED else math.nan

    def take(self, loss: float) -> bool:
        """False if it cannot tell. It is then of no more use."""
        floor = self._floor
        if not loss < floor + max(floor, self._start - floor) / 10:
            return False
        self._smooth += (loss - self._smooth) * _SMOOTHING
        if self._smooth < floor:
            self._floor = self._smooth
        return True
