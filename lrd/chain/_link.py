"""What every link is: a frozen value that binds to a run, and then maps a step to a rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from lrd.chain._positions import Units


@dataclass(slots=True)
class Progress:
    """What a rate can depend on besides the step. The trainer writes it, and bound links read it."""

    elapsed: float = 0.0  # seconds of training, over all resumes
    cut: float = 1.0  # the product of the plateau cuts so far


class Setting(NamedTuple):
    """The run that a link is bound to."""

    lr: float
    units: Units
    progress: Progress


@dataclass(frozen=True, slots=True)
class Curve:
    """A bound link that answers while step < `until`."""

    rate: Callable[[int], float]
    peak: float  # the highest rate it gives, for the guard
    until: float = math.inf
    note: Callable[[int], str] = lambda step: ""  # what comes next, for `lrctl status`
    timed: bool = False  # whether it reads `Progress.elapsed`


@dataclass(frozen=True, slots=True)
class Modifier:
    """A bound link that builds on the rate beneath it, and never raises it."""

    rate: Callable[[float], float]
    note: Callable[[int], str]


class Link(msgspec.Struct, frozen=True, tag_field="kind", omit_defaults=True):
    """One entry of a chain. Its fields are checked on construction."""

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def _bind(self, setting: Setting) -> Curve | Modifier | None:
        """Resolve units and return the link's rule. A live link has none: its overrides come later."""
        raise NotImplementedError

    def _check(self, **checks: Callable[[object, str], object]) -> None:
        """Replace each named field with its checked, plain Python form. Optional fields may stay None."""
        defaults = dict(zip(self.__struct_fields__[::-1], self.__struct_defaults__[::-1], strict=False))
        for name, check in checks.items():
            value = getattr(self, name)
            if value is not None or defaults.get(name, ...) is not None:
                msgspec.structs.force_setattr(self, name, check(value, name))


class _Live(Link, frozen=True):
    def _bind(self, setting: Setting) -> None:
        return None


class File(_Live, frozen=True, tag="file"):
    """The overrides in the run's signal file."""


class Socket(_Live, frozen=True, tag="socket"):
    """The overrides sent with `lrctl`, `lrd.Control` or a ZMQ client."""
