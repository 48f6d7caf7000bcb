"""What a schedule file holds, whichever format it has."""

from typing import NamedTuple

from lrd.chain import Chain


class ScheduleFile(NamedTuple):
    chain: Chain
    origin: str  # the project whose format it is
    optimizer: object = None  # the file's optimizer section, unchecked, if it has one
    optimizer_lr: object = None  # the rate in that section, which a preview and `follow` fall back on
    epochs: object = None  # the length of the run, which only a preview uses
