"""Knobs that are read before `step()`: the script's own, a framework's clipping, and the builder's."""

import math
import numbers
import weakref
from typing import Any, Generic, TypeVar

from lrd._errors import Refused
from lrd._steering.knobs import values, words
from lrd._text import number, quoted
from lrd.protocol import KnobFacts, KnobOwner, KnobType, knob_name

Value = TypeVar("Value", bool, int, float)


class Knob(Generic[Value]):
    """A value that `lrctl set NAME=VALUE` can change. `Hook.knob` makes it.

    Read `value` wherever the number is used. It changes only between two updates.
    """

    def __init__(self, name: str, default: Value) -> None:
        self.name = name
        self.default: Value = default
        self.value: Value = default

    def __repr__(self) -> str:
        return f"<lrd Knob {self.name}={self.value!r}>"

    def __bool__(self) -> bool:
        raise TypeError(f"read the knob's value: {self.name}.value")  # `if knob:` would always hold

    def __deepcopy__(self, memo: object) -> "Knob[Value]":
        return self  # a copy of a model that holds it must follow the same changes


# By optimizer, for those that `build_optimizer` made with a `clip_norm`. No pickle or checkpoint holds these.
built_clip_norms: "weakref.WeakKeyDictionary[Any, Knob[float]]" = weakref.WeakKeyDictionary()


def checked(name: str, default: object, low: object, high: object, owner: KnobOwner) -> KnobFacts:
    """The arguments of `Hook.knob`, as the daemon is told them."""
    if words.is_rate(knob_name(name)):
        raise Refused(f"{name} is the rate, so it cannot name a knob", "Choose another name.")
    if not isinstance(default, numbers.Real):
        raise Refused(f"the default of {name} cannot be {quoted(default)}", "Give a float, int or bool.")
    kind: KnobType = "int" if isinstance(default, numbers.Integral) else "float"
    if isinstance(default, bool):
        if (low, high) != (None, None):
            raise Refused(f"{name} is true or false, so it has no range", "Leave min and max out.")
        return KnobFacts(name, default, default, owner, "bool", 0.0, 1.0, early=True)
    least, most = _bound(low, -math.inf, name), _bound(high, math.inf, name)
    amount = number(default, f"the default of {name}")
    value = round(amount) if kind == "int" else amount
    knob = KnobFacts(name, value, value, owner, kind, least, most, early=True)
    if not values.fits(knob, value):
        raise Refused(
            f"the default of {name}, {value:g}, is outside its range: {words.range_text(knob)}",
            "Change the default, or min and max.",
        )
    return knob


def _bound(given: object, open_end: float, name: str) -> float | None:
    is_open = given is None or (isinstance(given, float) and given == open_end)
    return None if is_open else number(given, f"a bound of {name}")
