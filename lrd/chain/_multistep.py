"""The link that drops the rate at milestones."""

from bisect import bisect_right
from collections.abc import Sequence

from lrd._text import non_negative
from lrd.chain._link import Curve, Link, Setting
from lrd.chain._positions import Position, position


class MultiStep(Link, frozen=True, tag="multistep"):
    """lr × gamma^k, where k counts the milestones ≤ step."""

    milestones: Sequence[Position]
    gamma: float = 0.1

    def __post_init__(self) -> None:
        self._check(gamma=non_negative)
        self._check(milestones=lambda _, name: tuple(position(value, name) for value in self.milestones))

    def _bind(self, setting: Setting) -> Curve:
        steps = [setting.units.steps(milestone, "a milestone") for milestone in self.milestones]
        rates = [setting.lr * self.gamma**k for k in range(len(steps) + 1)]

        def note(step: int) -> str:
            passed = bisect_right(steps, step)
            return f"next drop at step {steps[passed]:,}" if passed < len(steps) else "no drop left"

        return Curve(rate=lambda step: rates[bisect_right(steps, step)], peak=max(rates), note=note)
