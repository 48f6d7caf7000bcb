"""The hook's methods for knobs."""

from lrd.protocol import KnobOwner, KnobValue
from lrd_client._knobs.declared import Knob, Value, checked
from lrd_client._knobs.panel import Panel


class Tuning:
    """A part of `Hook`, for the thread that trains."""

    _knobs: Panel

    @property
    def step_count(self) -> int:
        raise NotImplementedError

    @property
    def knobs(self) -> dict[str, KnobValue]:
        """Every knob's value in the last update, to log beside `lr`. Where groups differ, the largest."""
        return self._knobs.last_values(self.step_count)

    def knob(
        self, name: str, default: Value, *, min: float | None = None, max: float | None = None
    ) -> Knob[Value]:
        """Declare a value that `lrctl set NAME=VALUE` can change. Read it as `.value`, wherever it is used.

        `default` gives its type: float, int or bool. A value outside `min` and `max` is refused.
        """
        return self._declare(name, default, min, max, "script")

    def _declare(
        self, name: str, default: Value, low: float | None, high: float | None, owner: KnobOwner
    ) -> Knob[Value]:
        return self._knobs.declare(checked(name, default, low, high, owner), self.step_count)
