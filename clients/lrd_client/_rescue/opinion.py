"""What high losses say about the weights, and how long to bear them. Part of the policy, and as pure."""

import math
from collections.abc import Callable
from statistics import median

from lrd._health.early_ruin import SMALL
from lrd_client._rescue.cuts import HIGH, SOON, Cuts, Memory
from lrd_client._rescue.orders import Damage, Reading

_UNEXPLAINED = 21  # more high losses, if nothing points to the weights
SELDOM = 4  # readings between two losses, beyond which a trial would cost too much
_ABRUPT = 1000  # margins: no rate takes a calm loss this far in one update


class Opinion:
    def __init__(self, memory: Memory, cuts: Cuts, rate_has_risen: Callable[[float], bool]) -> None:
        self.high: list[Reading] = []  # the latest, if they are above the limit
        self._memory, self._cuts, self._rate_has_risen = memory, cuts, rate_has_risen
        self._rate_before_high = 0.0  # the last that has surely acted before the first of them
        self._grown_at = self._loss_at = -SOON  # on the clock
        self._loss_gap = SOON

    def follow(self, reading: Reading) -> None:
        clock = self._memory.clock
        if reading.loss is not None:
            self._loss_gap, self._loss_at = clock - self._loss_at, clock
        if reading.grown:
            self._grown_at = clock

    def add_high(self, reading: Reading) -> None:
        if not self.high:
            self._rate_before_high = self._cuts.previous_rate
        self.high.append(reading)

    @property
    def is_seldom(self) -> bool:
        return max(self._loss_gap, self._memory.clock - self._loss_at) > SELDOM

    def is_high(self, loss: float) -> bool:
        """Whether it lies far above the usual, in a way that says something about the weights."""
        memory, baseline = self._memory, self._memory.baseline
        if loss <= baseline.level + baseline.margin:
            return False
        if self._rate_has_risen(4 if self.is_seldom else 2) or self._cuts.is_wary:
            return memory.detector.minimised
        if self.is_seldom or memory.clock < memory.stood_down_until:
            return False
        lately = [level for when, level in memory.new_data if memory.clock < when + 10 * SOON]
        if len(lately) > 1 and loss <= max(lately) + baseline.margin:  # data that comes and goes
            return False
        # A GAN's or a critic's loss climbs and falls again, and a policy's starts near 0 and rises.
        is_sudden = baseline.smooth < baseline.level + baseline.margin / 2
        return is_sudden and (baseline.has_fallen or abs(baseline.start) >= SMALL)

    def high_loss(self) -> float:
        return median(high.loss or 0.0 for high in self.high[-HIGH:])

    def patience(self) -> int:
        """How many high losses in a row are worth a trial.

        New data makes the loss jump too, and loses the updates that a trial withholds. So unless something
        points to the weights, it waits to see whether the run learns its way down.
        """
        memory, level = self._memory, self._memory.baseline.level
        if self.is_seldom:
            return 2
        first, loss = self.high[0].loss or 0.0, self.high_loss()
        # A new phase brings its data and its rate together. Its first loss is high already, and then falls.
        is_new_phase = 2 * self._rate_before_high < self._cuts.rate and loss < first
        if self._rate_has_risen(2) and not is_new_phase:
            return HIGH
        climbs = loss - level > 2 * (first - level)
        is_back = self._cuts.is_wary or (memory.strikes > 0 and memory.is_soon)
        has_grown = memory.clock <= self._grown_at + (len(self.high) + 1) * self._loss_gap
        return memory.patience + (0 if climbs or is_back or has_grown else _UNEXPLAINED)

    def is_healing(self) -> bool:
        baseline, loss = self._memory.baseline, self.high_loss()
        rise = median(high.loss or 0.0 for high in self.high[:HIGH]) - baseline.level
        has_fallen = loss < baseline.level + rise * 3 / 4 and not baseline.is_ruin(loss)
        return len(self.high) > _UNEXPLAINED and has_fallen

    def may_be_the_rate(self, damage: Damage) -> bool:
        """Damage that a rate causes comes after a rise of the rate, or builds up over several updates."""
        baseline = self._memory.baseline
        if self._rate_has_risen(2):
            return True
        if self.is_seldom or math.isinf(baseline.margin):  # the loss cannot tell
            return damage.is_widespread
        if not self.high:
            return False
        first, *later = ((high.loss or 0.0) - baseline.level for high in self.high)
        return first < _ABRUPT * baseline.margin and max(later, default=0.0) > 10 * first
