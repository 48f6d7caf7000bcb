"""Positions and lengths: a number of steps, or text with a unit such as "3ep" or "10%"."""

import math
import re
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from lrd._errors import Refused
from lrd._text import number, quoted

Position: TypeAlias = int | str

LAST_STEP = 2**53
_WITH_UNIT = re.compile(r"(.*?)\s*(ep|epochs?|%|steps?|)", re.IGNORECASE | re.DOTALL)
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,_]\d{3})+")
_HOW = "Write a whole number of steps (500), epochs (3ep) or a share of the run (10%)."


def position(value: object, name: str) -> Position:
    """Check a position, and give it its one spelling."""
    text, unit = value, ""
    if isinstance(value, str) and len(value) < 100 and (match := _WITH_UNIT.fullmatch(value.strip())):
        unit = {"e": "ep", "%": "%"}.get(match[2][:1].lower(), "")
        whole = not unit and _GROUPED_DIGITS.fullmatch(match[1])
        text = re.sub("[,_]", "", match[1]) if whole else match[1]
    try:
        amount = number(text, name)
    except Refused:
        raise Refused(f"{name} cannot be {quoted(value)}", _HOW) from None
    if amount < 0:
        raise Refused(f"{name} cannot be negative ({quoted(value)})", _HOW)
    if amount > LAST_STEP or not (unit or amount.is_integer()):
        raise Refused(f"{name} cannot be {quoted(value)} steps", _HOW)
    return f"{repr(amount).removesuffix('.0')}{unit}" if unit else int(amount)


class Units(NamedTuple):
    """What a run knows about its own length."""

    steps_per_epoch: int | None = None
    total_steps: int | None = None

    def steps(self, value: Position, name: str) -> int:
        """A checked position in steps, rounded to the nearest."""
        if isinstance(value, int):
            return value
        if value.endswith("ep"):
            setting, size, amount = "steps_per_epoch", self.steps_per_epoch, Fraction(value[:-2])
        else:
            setting, size, amount = "total_steps", self.total_steps, Fraction(value[:-1]) / 100
        if size is None:
            raise Refused(
                f"{name} is {value}, but {setting} is not known",
                f"Give {setting} to attach() or in the schedule file, or write a number of steps.",
            )
        return min(math.floor(amount * size + Fraction(1, 2)), LAST_STEP)


def count(value: object, name: str, least: int = 1) -> int:
    """A whole number, `least` or more."""
    amount = number(value, name)
    if not amount.is_integer() or not least <= amount <= LAST_STEP:
        raise Refused(f"{name} cannot be {quoted(value)}", f"Give a whole number, {least} or more.")
    return int(amount)
