"""Keyframes as people write them, checked and given one spelling."""

import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, TypeAlias

from lrd._errors import Refused
from lrd._fields import at, check_keys, listed, one_of, positive
from lrd._positions import LAST_STEP, check_order, position
from lrd._text import non_negative, quoted
from lrd.chain._functions import FUNCTION_KEY, checked_function

Spot: TypeAlias = int | float | str  # a number, "end", or a position with a unit
Frame: TypeAlias = tuple[Spot, float]
Transition: TypeAlias = str | Callable[..., Any]

_PARAMETERS = ("last_lr", "start_frame", "end_frame", "position", "scheduler")
_named_transition = one_of("linear", "cos", "cosine")
_DURATION = re.compile(r"(.*?)\s*(s|min|h|d)", re.IGNORECASE)
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400}


def seconds(value: object, name: str) -> int | float:
    """A number of seconds, or text such as "90min" or "8h"."""
    match = _DURATION.fullmatch(value.strip()) if isinstance(value, str) and len(value) < 100 else None
    if not match:
        return _tidy(positive(value, name))
    return _tidy(positive(positive(match[1], name) * _SECONDS[match[2].lower()], name))


def steps(value: object, name: str) -> Spot:
    """Like a position, but it may lie between two steps."""
    try:
        return position(value, name)
    except Refused as refusal:
        try:
            amount = non_negative(value, name)
        except Refused:
            raise refusal from None
        if amount > LAST_STEP:
            raise
        return amount


def read_frames(value: object, units: str) -> tuple[Frame | Transition, ...]:
    entries: list[Frame | Transition] = []
    for index, entry in enumerate(listed(value, "frames")):
        with at(f"frames[{index}]"):
            entries.append(_entry(entry, units))
            if index and not isinstance(entries[-1], tuple) and not isinstance(entries[-2], tuple):
                raise Refused("it is a second transition in a row", "Put a frame between the two.")
    if not entries:
        raise Refused("frames is empty", "Give at least one [position, lr].")
    spots = [entry[0] for entry in entries if isinstance(entry, tuple)]
    check_order([spot for spot in spots if spot != "end"], "the frames' positions")
    return tuple(entries)


def _entry(entry: object, units: str) -> Frame | Transition:
    if isinstance(entry, Mapping):
        if FUNCTION_KEY in entry:
            return checked_function(entry, "the transition", _PARAMETERS)
        if "transition" in entry:
            if len(entry) > 1:
                raise Refused(
                    "a transition takes no other key", "Make it an entry of its own, between frames."
                )
            return _transition(entry["transition"])
        check_keys(entry, ("position", "lr", "transition"), required=("position", "lr"))
        entry = entry["position"], entry["lr"]
    if isinstance(entry, str) or callable(entry):
        return _transition(entry)
    if not isinstance(entry, list | tuple) or len(entry) != 2:
        raise Refused(f"{quoted(entry)} is no frame", 'Write [position, lr], "linear" or "cos".')
    return _spot(entry[0], units), non_negative(entry[1], "lr")


def _transition(value: object) -> Transition:
    if callable(value):
        return checked_function(value, "the transition", _PARAMETERS)
    return _named_transition(value, "transition").replace("cosine", "cos")


def _spot(value: object, units: str) -> Spot:
    text = value.strip().lower() if isinstance(value, str) else ""
    if text == "end":
        return text
    if units == "steps":
        return steps(value, "position")
    if text.endswith("%"):
        amount = float(Decimal(repr(non_negative(text[:-1], "position"))) / 100)
    else:
        amount = non_negative(value, "position")
    if amount > 1:
        raise Refused(
            f"position {amount:g} lies past the end: with units {units!r}, positions run from 0 to 1",
            'Write half way as 0.5 or "50%", or set units = "steps".',
        )
    return _tidy(amount)


def _tidy(amount: float) -> int | float:
    return int(amount) if amount.is_integer() and amount <= LAST_STEP else amount
