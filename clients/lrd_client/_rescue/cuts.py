"""When a rescue cuts the rate, and when it gives the rate back. It is part of the policy, and as pure."""

import math
from typing import Literal, NamedTuple, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lrd._health.baseline import LossBaseline
from lrd._health.detector import Detector
from lrd_client._rescue.orders import Order, Scale

HIGH = 4  # losses in a row that are an opinion
MOST_REWINDS = 10  # in a row, each soon after the last
SOON, _CALM = 200, 40  # readings
_LEAP = 16  # times the rate before
_MOST_UNDONE = 1024  # a rate that is further off shows a broken script, which a person should see

Hidden: TypeAlias = Literal["partly", "wholly"] | None  # by a later `set`, in some groups or in all


class Memory(Struct, omit_defaults=True):
    """The part of the policy that a checkpoint keeps."""

    baseline: LossBaseline = msgspec.field(default=LossBaseline(), name="usual")
    detector: Detector = msgspec.field(default_factory=Detector)
    clock: int = 0  # readings so far
    patience: int = HIGH  # how many high losses in a row are trouble
    strikes: int = 0  # rewinds in a row that the rate may have caused
    proofs: int = 0  # rewinds in a row on proof
    soon_until: int = 0
    stood_down_until: int = 0
    factor: float = 1.0
    ease_at: int | None = None  # None: there is no cut, or one that undoes a leap
    calm_for: int = _CALM  # before a cut is eased
    sound_rate: float = 0.0  # the highest before these troubles began
    sound_loss: float = 0.0  # the usual one before the last of them
    harmful_rate: float = 0.0  # the rate in it
    eased: bool = False  # the factor's last move was up
    uncut_rate: float = 0.0  # the run's own rate at the last cut
    new_data: tuple[tuple[int, float], ...] = ()  # the last two changes of data: when, and to what loss

    def expect_trouble_soon(self) -> None:
        self.soon_until = max(self.soon_until, self.clock + SOON)

    @property
    def is_soon(self) -> bool:
        """Trouble now would count as the last one come back."""
        return self.clock <= self.soon_until

    @property
    def is_last_proof(self) -> bool:
        """One more, and rescue gives up."""
        return self.proofs + 1 >= MOST_REWINDS

    def divide_rates(self, ranks: int) -> None:
        baseline = self.baseline
        self.baseline = replace(baseline, rate=baseline.rate / ranks, peak_rate=baseline.peak_rate / ranks)
        self.sound_rate /= ranks
        self.harmful_rate /= ranks
        self.uncut_rate /= ranks


class RateLeap(NamedTuple):
    """The rate has leapt in one update, far beyond any that the run has borne."""

    step: int
    rate_before: float
    limit: float  # once the rate is back, a smoothed loss above this shows that harm is left
    may_be_undone: bool  # False if it may be the end of a warm-up


class Cuts:
    """It keeps its state in the policy's `memory`."""

    def __init__(self, memory: Memory) -> None:
        self.rate = 0.0  # of the latest update, with the cut
        self.previous_rate = 0.0  # and of the one before
        self.hidden: Hidden = None
        self.leap: RateLeap | None = None  # until the loss has shown what it does
        self._memory = memory

    def follow(self, step: int, rate: float) -> None:
        """The update at `step` has used `rate`."""
        before, baseline = self.rate, self._memory.baseline
        self.previous_rate, self.rate = before, rate
        is_leap = 0 < _LEAP * before < rate and rate > 2 * baseline.peak_rate
        if is_leap and self.leap is None and math.isfinite(baseline.margin):
            limit = max(baseline.level + 1.5 * baseline.noise, baseline.smooth + baseline.noise)
            self.leap = RateLeap(step, before, limit, self._has_warmed_up(before))

    @property
    def is_wary(self) -> bool:
        """The slow harm of a rate that is still too high must not become usual."""
        return self._memory.factor < 1 and self._memory.is_soon

    def leap_has_harmed(self, smooth: float) -> bool:
        """While the higher rate lasts, a somewhat higher loss may be the price of a better end."""
        return self.leap is not None and self.rate < 2 * self.leap.rate_before and smooth > self.leap.limit

    @property
    def rate_is_suspect(self) -> bool:
        """The trouble is back at a rate far above any that the run has borne.

        With each cut the harm gets smaller, until a few noisy losses cannot tell it from new data. To accept
        it as that would end the cuts, and leave the run at a harmful rate for good.
        """
        return self._memory.strikes > 0 and self._exceeds_sound(2)

    @property
    def have_failed(self) -> bool:
        """Three cuts or more have led well below a rate that the run has borne."""
        return self._memory.factor <= 1 / 8 and self.rate <= self._memory.sound_rate / 4

    def begin_trouble(self, before: LossBaseline) -> None:
        memory = self._memory
        if not memory.is_soon:
            memory.strikes = memory.proofs = 0
            memory.eased = False
            memory.sound_rate = before.peak_rate
            if memory.factor == 1:
                memory.calm_for = _CALM
        memory.sound_loss = before.level
        memory.harmful_rate = self.rate

    def cut(self) -> list[Order]:
        """After a strike: the weights were to blame, and the rate may be."""
        memory, leap = self._memory, self.leap
        self.leap = None
        times = self.rate / leap.rate_before if leap and leap.may_be_undone else 1.0
        if undoes_leap := _LEAP < times <= _MOST_UNDONE:
            why = f"the rate had leapt {times:.0f}-fold"
        elif memory.strikes > 1:
            why = "the trouble came back when the cut was eased" if memory.eased else "the trouble came back"
        elif self._exceeds_sound(4):
            why = "the rate is far above any that the run has borne"
        else:
            return []
        if self.hidden == "wholly":  # so it is the rate that somebody set that is to be halved
            self.lose()
        elif memory.eased:
            memory.calm_for *= 4
        memory.uncut_rate = self.rate / memory.factor
        memory.eased = False
        if undoes_leap:
            memory.factor = float(f"{memory.factor / times:.2g}")
            memory.ease_at = None
        else:
            memory.factor /= 2
            memory.ease_at = memory.clock + memory.calm_for
        return [Scale(memory.factor, why)]

    def lose(self) -> None:
        """Rescue's override has ended."""
        self._memory.factor = 1.0
        self._memory.ease_at = None
        self._memory.eased = False

    def end_if_needless(self) -> list[Order]:
        """The rate that caused it is gone, as when the line that set it has been deleted."""
        memory = self._memory
        if memory.factor == 1 or self.hidden:
            return []
        own, borne = self.rate / memory.factor, 1.25 * memory.sound_rate
        if not (0 < own <= borne and memory.uncut_rate > min(2 * borne, 4 * own)):
            return []
        self.lose()
        memory.strikes = 0
        return [Scale(1.0, "the run's own rate is back at one that it has borne")]

    def ease(self) -> list[Order]:
        memory, baseline = self._memory, self._memory.baseline
        if memory.factor == 1 or memory.clock < (memory.ease_at or 0):
            return []
        if memory.ease_at is None and self.rate > memory.uncut_rate * memory.factor / _LEAP:
            return []  # with the leap undone, the schedule goes on as it was meant
        if self.hidden:
            return []  # the eased cut would lie on top, and lower the rate that somebody set
        if baseline.smooth > baseline.level + baseline.noise:
            return []
        if memory.sound_rate and 2 * self.rate > max(memory.harmful_rate / 4, 1.5 * memory.sound_rate):
            return []  # the run has never borne that rate, and has just come to harm near it
        memory.factor = min(memory.factor * 2, 1.0)
        memory.eased = True
        memory.strikes = 1
        memory.ease_at = None if memory.factor == 1 else memory.clock + memory.calm_for
        memory.expect_trouble_soon()
        return [Scale(memory.factor, f"the run is calm, at a loss of {baseline.smooth:.4g}")]

    def _has_warmed_up(self, rate: float) -> bool:
        """The rate has begun to decay, or has halved the loss."""
        baseline = self._memory.baseline
        has_halved = baseline.has_fallen and baseline.level < baseline.start / 2
        return rate <= 1.1 * baseline.rate and (has_halved or baseline.rate < 0.9 * baseline.peak_rate)

    def _exceeds_sound(self, times: float) -> bool:
        return 0 < times * self._memory.sound_rate < self.rate
