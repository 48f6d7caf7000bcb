"""Values that daemon and trainer both hold. Journals, checkpoints and exports store them too."""

from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct

from lrd.protocol.actions import Abilities, Action
from lrd.protocol.conditions import NEVER, Condition
from lrd.protocol.events import EVENT_KINDS, Health, HealthEvent
from lrd.protocol.evidence import Evidence
from lrd.protocol.knobs import KnobFacts, KnobValue
from lrd.protocol.metrics import Extremes
from lrd.protocol.terms import STALL_SECONDS, Maker, Shape, Via

_MAKERS: dict[str, Maker] = {maker: maker for maker in get_args(Maker)}


class Override(Struct, frozen=True, omit_defaults=True):
    id: str
    via: Via
    kind: Literal["set", "scale", "follow"]
    value: float  # the rate, the factor, or the peak of the schedule followed
    order: int  # its place in the file, or in order of arrival
    text: str  # in lrctl's words
    schedule: dict[str, Any] | None = None
    at: int | None = None
    delay: int = 0
    over: int | None = None
    shape: Shape = "linear"
    duration: int | None = None
    group: int | None = None
    force: bool = False
    pinned: bool = False  # keeps its steps after a rollback
    author: str | None = None
    reason: str | None = None
    start: int | None = None  # fixed by the trainer when it takes the override
    restacked: tuple[int, int] | None = None  # after a rollback: the step and place that it stacks at
    origin: float | None = None  # where a ramp began, fixed by the trainer at its first update
    span: int = 1  # how many groups it aims at, from `group` on
    aim: str | None = None  # the name that `group` was found by, for ranks that hold other groups
    leaving: "tuple[Override, ...]" = ()  # the ended overrides that it ramps back from
    knobs: dict[str, KnobValue] = {}  # by name, the value or the factor
    knobs_only: Literal["set", "scale"] | None = None  # its verb if it names no rate. It is then a `scale 1`
    origins: dict[str, float] = {}  # as `origin`, for its knobs
    not_before: int = 0  # for these two, see `_steering.held`
    ending: tuple[int, Literal["withdrawn", "expired"]] | None = None
    above: tuple[str, ...] = ()  # for a rescue's cut, the ids of the signal file's lines that it holds over
    when: Condition | None = None  # its start is `NEVER` until this is met

    @property
    def is_waiting(self) -> bool:
        """For its condition."""
        return self.when is not None and self.start in (None, NEVER)

    @property
    def moves_rate(self) -> bool:
        return self.knobs_only is None

    @property
    def knob_verb(self) -> Literal["set", "scale"]:
        return self.knobs_only or ("scale" if self.kind == "scale" else "set")

    @property
    def has_knobs(self) -> bool:
        return bool(self.knobs) or any(carried.has_knobs for carried in self.leaving)

    @property
    def maker(self) -> Maker | None:
        """Who in the training process made it, if no operator did. It then lies in the socket link.

        The id tells, as in `script-7f3a09c2`.
        """
        return maker_of(self.id)


def maker_of(key: str) -> Maker | None:
    return _MAKERS.get(key[:-9])


class Call(Struct, frozen=True, omit_defaults=True):
    """A change that the training process asks for. Its id names its maker, as an override's does."""

    id: str
    adds: Override | None = None
    then: tuple[Action, ...] | Action | None = None  # checkpoints of version 2 hold a lone one
    ends: str | None = None  # the start of the ids of its maker's overrides that it ends; "" for all
    starts: str | None = None  # the id of anybody's override whose condition is met

    @property
    def actions(self) -> tuple[Action, ...]:
        return (self.then,) if isinstance(self.then, Action) else self.then or ()


class Drop(Struct, frozen=True):
    """An override left the trainer's stack."""

    id: str
    cause: Literal["withdrawn", "expired", "guard", "refused"]
    message: str = ""
    refusal: tuple[str, str] | None = None  # `message` as cause and remedy


class RescueEvent(Struct, frozen=True, omit_defaults=True):
    """Something that a rescue did to the weights, or that it concluded."""

    kind: Literal["skipped", "withheld", "judged", "rewound"]
    step: int  # the update's; for a rewind, the number of updates made
    to_step: int = 0  # the snapshot's
    passes: int = 0  # that a GradScaler had left out since the last update
    late: bool = False  # the snapshot was taken after the next forward pass, at the start of a session
    optimizer: int | None = None  # the first that was skipped, if others had stepped already
    message: str = ""
    evidence: Evidence | None = None
    in_actions: bool = False  # a rewind inside `run_actions()`, and not as an update ended
    only: int | None = None  # the place, among the optimizers' weights, of the only one that was rewound

    @property
    def event(self) -> Literal["skipped", "rewound"] | None:
        """Its name in the history. Withheld updates are summed up there by the `judged` that follows."""
        return None if self.kind == "withheld" else "rewound" if self.kind == "rewound" else "skipped"

    @property
    def text(self) -> str:
        return (f"back to step {self.to_step:,}: " if self.kind == "rewound" else "") + self.message


class Change(Struct, frozen=True, omit_defaults=True):
    """What one update changed in the stack. Parents link the changes that a set of weights has seen."""

    id: str
    parent: str | None
    step: int
    revision: int = 0
    put: tuple[Override, ...] = ()
    drop: tuple[Drop, ...] = ()
    started: dict[str, str | None] = {}  # override id -> the link that hides it, if any
    cut: float | None = None
    lrs: tuple[float, ...] = ()
    previous_lrs: tuple[float, ...] = ()
    clamped: bool = False
    time: float = 0.0
    summary: bool = False  # stands for earlier changes that this daemon never saw
    rescue_events: tuple[RescueEvent, ...] = msgspec.field(default=(), name="mends")
    knobs: dict[str, tuple[KnobValue, KnobValue]] = {}  # those that it touched: before, and in this update


class Point(Struct, frozen=True):
    """A stretch of a run that ends at `step`: its last rates, and the mean and range of each value."""

    step: int
    lr: float | None
    scheduled: float | None
    loss: float | None = None
    highest_loss: float | None = None
    non_finite: bool = False
    metrics: dict[str, float] = {}  # the mean of each other recorded name, such as grad_norm
    lowest_loss: float | None = None  # None too in a point that an earlier release stored
    ranges: dict[str, tuple[float, float]] = {}  # the lowest and highest of each metric, where they differ
    seldom: tuple[str, ...] = ()  # those of `metrics` that are single values of this very step


class Finding(Struct, frozen=True, omit_defaults=True):
    """An event that a trainer reports, such as a change in its health."""

    id: str
    time: float
    step: int
    event: HealthEvent
    message: str
    ends: Health | None = None  # what a `recovered` is the end of
    evidence: Evidence | None = None

    def __post_init__(self) -> None:
        if self.event not in EVENT_KINDS:
            raise ValueError(f"EVENT_KINDS has no event {self.event[:100]!r}")


class Outline(Struct, frozen=True, omit_defaults=True):
    """What the daemon must know of a run's chain, besides each link's rate, to predict an update."""

    ends: tuple[int | None, ...] = ()  # for each link, the step at which it stops answering
    cut: float = 1.0  # the product of the plateau link's cuts so far
    min_lr: float = 0.0  # the plateau link's floor


class LinkStatus(Struct, frozen=True):
    kind: str
    lr: float | None
    won: bool
    note: str


class Facts(Struct, frozen=True, omit_defaults=True):
    """How a run stands, as its trainer sees it."""

    step: int = 0  # of the next update
    lrs: tuple[float, ...] = ()  # each group's rate in the last update
    scheduled: tuple[float, ...] = ()  # the rates beneath the overrides in that update
    ratios: tuple[float, ...] = ()  # each group's base rate over the schedule's
    groups: tuple[str | None, ...] = ()
    links: tuple[LinkStatus, ...] = ()
    base: float = 0.0  # the peak for a followed schedule that has none
    peak: float = 0.0
    max_lr: float | None = None
    elapsed: float = 0.0
    steps_per_epoch: int | None = None
    total_steps: int | None = None
    step_seconds: float = 0.0
    ranks: int = 1
    missing_ranks: tuple[int, ...] = ()
    framework: str | None = None
    framework_step: int | None = None
    problems: tuple[str, ...] = ()
    optimizers: tuple[str, ...] = ()  # each group's, if the run has several or names its one
    elsewhere: bool = False  # the last group stands for the fastest one, which another rank holds
    ceiling: float | None = None  # the highest rate that the weights' number type can take
    obstacle: tuple[str, str] | None = None  # why changes cannot reach the weights, and the remedy
    outline: Outline = Outline()
    health: Health = "ok"
    metrics: dict[str, float | None] = {}  # each recorded name's latest value; None for NaN or infinity
    seconds_since_update: float = 0.0
    stall_after: float = STALL_SECONDS
    abilities: Abilities = Abilities()
    pause_left: float | None = None  # seconds until a pause ends by itself
    pace: float = 0.0  # seconds an update lately; 0 until that is known
    snapshots: tuple[int, ...] = ()  # the steps that a rescue can rewind to
    knobs: tuple[KnobFacts, ...] = ()
    judged: bool = False  # a loss has been judged, so a health of "ok" may be called healthy
    seen: str = ""  # what the looks have seen, such as "weights finite and moving", or why there are none
    no_loss: str = ""  # why the launcher gives no loss to judge
    stacks: Evidence | None = None  # taken while no update comes, for a stall or a death that follows
    extremes: dict[str, Extremes] = {}  # of each recorded name that the present weights have seen
    recent_loss: float | None = None  # the mean of the last 50 that were finite
    overfitted: tuple[str, ...] = ()  # the validation losses that raised `overfit`, and are still high
    frequent: tuple[str, ...] = ()  # the names that are recorded at every update
    conditions: dict[str, str] = {}  # by the id of what waits for one: how near it is, in words


class Process(Struct, frozen=True):
    machine: str  # equal only where pids mean the same
    pid: int
    birth: str  # tells a reused pid apart
