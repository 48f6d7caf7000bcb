"""Knobs: the numbers beside the rate that a run lets people change."""

import re
from typing import Literal, TypeAlias

from msgspec import Struct

from lrd._errors import Refused
from lrd._text import quoted

MAX_KNOBS = 64
KNOB_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_./-]{0,63}")

KnobValue: TypeAlias = bool | int | float
KnobOwner = Literal["optimizer", "script", "framework"]
KnobType = Literal["float", "int", "bool"]


def knob_name(name: object) -> str:
    if not isinstance(name, str) or not KNOB_NAME.fullmatch(name):
        raise Refused(
            f"{quoted(name)} cannot name a knob",
            "Use 1 to 64 letters, digits, dots, dashes, slashes or underscores, starting with a letter.",
        )
    return name


class KnobFacts(Struct, frozen=True, omit_defaults=True):
    """One knob, as its trainer reports it. Where groups differ, `value` and `beneath` are the largest."""

    name: str
    value: KnobValue
    beneath: KnobValue  # what it would be with no override
    owner: KnobOwner = "optimizer"
    type: KnobType = "float"
    min: float | None = 0.0
    max: float | None = None
    excluded: float | None = None  # a bound that is itself out of range, as 1 is for a beta
    groups: tuple[float | None, ...] = ()  # each group's `beneath`, if they differ. None: it lacks the knob
    early: bool = False  # it is read before `step()`, so it belongs to no group and changes between updates
    keeps_zero: str | None = None  # why it cannot go from 0 or to 0
    obstacle: str | None = None  # why it cannot change at all


class KnobStatus(Struct, frozen=True):
    """One knob, as `lrctl knobs` shows it."""

    name: str
    value: KnobValue
    source: str  # its owner, or the link of the override that decides it
    min: float | None
    max: float | None
    range: str  # in words, such as "0 to below 1"
    type: KnobType
    owner: KnobOwner
    beneath: KnobValue
    override: str | None = None  # the id of the highest one in force
    problem: str | None = None  # why changes are refused
    groups: tuple[float | None, ...] = ()  # each group's value, if they differ. None: it lacks the knob
