"""What the importers read from, and what they give back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from lrd.chain import Chain

Origin = Literal["lrd", "DBNet", "PaddleDetection", "MolCRAFT"]
Settings = dict[str, Any]  # the keys of lrd's own [optimizer] section, not yet checked


@dataclass(frozen=True)
class Config:
    """One reading of a file or mapping, with its `_BASE_` files merged in."""

    document: Mapping[str, Any]
    origin: Origin | None  # None if nothing in it marks a format
    values: Mapping[str, Any]  # from --set or values=
    inherits: bool = False
    notes: list[str] = field(default_factory=list)  # what the user should hear: importers add to it


class ScheduleFile(NamedTuple):
    chain: Chain
    origin: Origin
    optimizer: object = None  # the file's optimizer section, unchecked, if it has one
    optimizer_lr: object = None  # the rate in that section, which a preview and `follow` fall back on
    epochs: object = None  # the length of the run, which only a preview uses
    script_lr: object = None  # the default of a rate left to a script's flag, which only a preview uses
    notes: Sequence[str] = ()
