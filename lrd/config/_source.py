"""What a schedule file holds, whichever format it has."""

from typing import NamedTuple

from lrd.chain import Chain


class Source(NamedTuple):
    chain: Chain
    origin: str  # the project whose format it is
    optimizer_lr: object = None  # the rate that the file gives its optimizer, unchecked: only previews use it
    epochs: object = None  # the length of the run, likewise
