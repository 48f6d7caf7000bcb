"""The link that raises the rate at the start of a run."""

from lrd.chain._link import Curve, Link, Setting
from lrd.chain._positions import Position, position


class Warmup(Link, frozen=True, tag="warmup"):
    """lr × step / length, while step < length."""

    length: Position

    def __post_init__(self) -> None:
        self._check(length=position)

    def _bind(self, setting: Setting) -> Curve:
        lr, length = setting.lr, setting.units.steps(self.length, "length")
        return Curve(
            rate=lambda step: lr * step / length,
            peak=lr,
            until=length,
            note=lambda step: f"{'ends' if step < length else 'ended'} at step {length:,}",
        )
