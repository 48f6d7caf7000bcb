"""The links whose rate stands still: for the whole run, or from milestone to milestone."""

from bisect import bisect_right
from collections.abc import Sequence

from lrd._errors import Refused
from lrd._fields import check_length, list_of
from lrd._positions import Position, check_order, position
from lrd._text import non_negative
from lrd.chain._link import Formula, Link, Setting


class Constant(Link, frozen=True, tag="constant"):
    """Its own `lr`, or the peak rate × `factor`, or else the peak rate.

    >>> from lrd.chain import Chain
    >>> Chain([Constant(factor=0.5)], lr=0.4).rate(7)
    0.2
    """

    lr: float | None = None
    factor: float | None = None

    def __post_init__(self) -> None:
        self._check(lr=non_negative, factor=non_negative)
        if self.lr is not None and self.factor is not None:
            raise Refused("lr and factor both give the rate", "Keep one.")

    def _reads_lr(self) -> bool:
        return self.lr is None

    def _bind(self, setting: Setting) -> Formula:
        base = setting.lr if self.lr is None else self.lr
        rate = base if self.factor is None else base * self.factor
        return Formula(rate=lambda step: rate, peak=rate)


class MultiStep(Link, frozen=True, tag="multistep"):
    """lr × gamma^k (gamma is 0.1 by default), lr × factors[k − 1] or values[k], after k milestones.

    >>> from lrd.chain import Chain
    >>> chain = Chain([MultiStep(milestones=[10, 20], factors=[0.5, 0.125])], lr=0.4)
    >>> [chain.rate(step) for step in (9, 10, 20)]
    [0.4, 0.2, 0.05]
    """

    milestones: Sequence[Position]
    gamma: float | None = None
    factors: Sequence[float] | None = None
    values: Sequence[float] | None = None

    def __post_init__(self) -> None:
        self._check(milestones=list_of(position), gamma=non_negative)
        self._check(factors=list_of(non_negative), values=list_of(non_negative))
        check_order(self.milestones, "milestones")
        given = [name for name in ("gamma", "factors", "values") if getattr(self, name) is not None]
        if len(given) > 1:
            raise Refused(f"{given[0]} and {given[1]} both give the rates", "Keep one.")
        drops = len(self.milestones)
        if self.factors is not None:
            check_length(self.factors, "factors", drops, "Give one for each milestone.")
        if self.values is not None:
            check_length(self.values, "values", drops + 1, "Give one to start with, then one a milestone.")

    def _reads_lr(self) -> bool:
        return self.values is None

    def _bind(self, setting: Setting) -> Formula:
        steps = [setting.units.steps(milestone, "a milestone") for milestone in self.milestones]
        if steps != sorted(steps):
            check_order(steps, "milestones, in steps,")
        rates = self._rates(setting.lr)

        def note(step: int) -> str:
            passed = bisect_right(steps, step)
            for index in range(passed, len(steps)):
                if (after := rates[bisect_right(steps, steps[index])]) != rates[passed]:
                    return f"next {'rise' if after > rates[passed] else 'drop'} at step {steps[index]:,}"
            return "no drop left"

        return Formula(lambda step: rates[bisect_right(steps, step)], peak=max(rates), note=note, marks=steps)

    def _rates(self, lr: float) -> Sequence[float]:
        if self.values is not None:
            return self.values
        if self.factors is not None:
            return [lr, *(lr * factor for factor in self.factors)]
        gamma = 0.1 if self.gamma is None else self.gamma
        return [lr * gamma**k for k in range(len(self.milestones) + 1)]
