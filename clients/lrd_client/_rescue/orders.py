"""What a rescue's policy is told after each update, and the orders that it gives."""

from typing import NamedTuple, TypeAlias

from msgspec import Struct

from lrd.protocol import Evidence

CHANGE_UNDONE = (
    ". No sound snapshot holds the script's latest change to the model. New layers and masks stay, "
    "but what it wrote into older tensors is undone too"
)


class Damage(NamedTuple):
    """Proof, from a look at the weights."""

    text: str
    evidence: Evidence = Evidence()
    is_widespread: bool = False  # in more than one tensor
    is_finite: bool = True
    is_written: bool = False  # the script itself has just written each of those tensors
    weight: int | None = None  # its place among the optimizers' weights, if it is one weight alone


class Reading(Struct):
    """What one update showed, over all ranks."""

    step: int
    loss: float | None = None  # the mean of the finite ones recorded since the update before
    norm: float | None = None
    rate: float = 0.0
    bad: bool = False  # a gradient was not finite, a GradScaler's overflow at a finite loss aside
    looked: int | None = None  # the step at which the weights were looked at
    damage: Damage | None = None
    changed: bool = False  # the script has changed the model on purpose
    grown: bool = False  # a weight has grown too much for training, though too little for proof
    new_stage: bool = False  # the script or a person has said that the loss changes on purpose


class Keep(NamedTuple):
    """Take a snapshot now."""


class Rewind(NamedTuple):
    to_step: int
    why: str
    evidence: Evidence | None = None
    only: int | None = None  # the place of the one tensor that goes back. The other weights stay as they are


class Resume(NamedTuple):
    """A trial is over."""

    why: str
    loss: float | None = None  # with the restored weights


class NewLevel(NamedTuple):
    """From now on, a higher loss is usual."""


class AcceptLeap(NamedTuple):
    """The weights' new size is usual."""


class Scale(NamedTuple):
    """Rescue's override is to be this factor from now on. 1 ends it."""

    factor: float
    why: str


class NonFinite(NamedTuple):
    why: str


class StandDown(NamedTuple):
    why: str
    evidence: Evidence


class GiveUp(NamedTuple):
    why: str


Order: TypeAlias = Keep | Rewind | Resume | NewLevel | AcceptLeap | Scale | NonFinite | StandDown | GiveUp
