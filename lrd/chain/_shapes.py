"""The ways from one rate to another. Each maps u, from 0 to 1, to the share of the way that is done."""

import math
from collections.abc import Callable


def half_cosine(u: float) -> float:
    return (1 - math.cos(math.pi * u)) / 2


def cosine_fall(high: float, low: float, u: float) -> float:
    """Exactly `high` at u = 0 and `low` at u = 1."""
    return low + (high - low) * (1 + math.cos(math.pi * u)) / 2 if u else high


SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda u: u,
    "cosine": half_cosine,
    "sqrt": math.sqrt,
}
