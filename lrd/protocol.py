"""Every message on the wire. docs/protocol.md is the contract; these Python names are private.

Each message is one frame of JSON. Unknown fields are ignored, so a new field needs only a default.
`Override` and `Change` are also stored, in journals, checkpoints and exports.
"""

import re
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, field

from lrd._errors import Refused, suggest
from lrd._text import plain, quoted

__all__: list[str] = []

VERSION = 1
MAX_REQUEST_BYTES = 2**20
MAX_TRAINER_BYTES = 2**25  # a trainer may have to hand back 1,000 overrides with their reasons
MAX_REASON = 1000
MAX_OVERRIDES = 1000
MAX_RUNS = 4000

Via = Literal["file", "socket"]
Shape = Literal["linear", "cosine", "sqrt"]
State = Literal["running", "finished", "lost"]
Outcome = Literal["applied", "scheduled", "pending", "outranked", "refused", "dry_run", "unknown"]

_RUN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


def run_name(name: object) -> str:
    if not isinstance(name, str) or not _RUN_NAME.fullmatch(name):
        raise Refused(
            f"{quoted(name)} cannot name a run",
            "Use 1 to 64 letters, digits, dots, dashes or underscores, starting with a letter or digit.",
        )
    return name


def without_suffix(name: str, lineage: str) -> str:
    """The name that a run asked for, before the daemon told it apart from a namesake."""
    stem, _, suffix = name.rpartition("-")
    return stem if stem and len(suffix) >= 4 and lineage.startswith(suffix) else name


# What an operator asks


class Request(Struct, tag_field="op", kw_only=True, omit_defaults=True):
    v: int = VERSION
    id: str | None = None
    deadline: float | None = None  # on the daemon's clock, which `ping` tells
    run: str | None = None


class Command(Request, kw_only=True):
    """A request that changes the rate."""

    reason: str | None = None
    author: str | None = None
    force: bool = False
    dry_run: bool = False
    wait: bool = True
    timeout: float | None = None


class Timed(Command, kw_only=True):
    """A command that adds an override."""

    at: int | float | str | None = None
    over: int | float | str | None = None
    shape: str | None = None
    duration: int | float | str | None = field(default=None, name="for")
    duration_alias: int | float | str | None = field(default=None, name="duration")
    group: int | str | None = None


class Set(Timed, tag="set", kw_only=True):
    lr: float | str


class Scale(Timed, tag="scale", kw_only=True):
    factor: float | str


class Cooldown(Timed, tag="cooldown", kw_only=True):
    length: int | float | str
    to: float | str = 0.0


class Follow(Timed, tag="follow", kw_only=True):
    schedule: dict[str, Any]
    name: str = "a schedule"


class Undo(Command, tag="undo"):
    pass


class Clear(Command, tag="clear", kw_only=True):
    override: str | None = None


class Ping(Request, tag="ping"):
    pass


class GetStatus(Request, tag="status"):
    pass


class GetRuns(Request, tag="runs"):
    pass


class GetHistory(Request, tag="history"):
    pass


class GetPath(Request, tag="path"):
    pass


class GetCurve(Request, tag="curve"):
    pass


class GetExport(Request, tag="export", kw_only=True):
    lineage: str | None = None


class Forget(Request, tag="forget"):
    pass


# Values that both sides hold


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


class Drop(Struct, frozen=True):
    id: str
    cause: Literal["withdrawn", "expired", "guard", "refused"]
    message: str = ""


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


class Point(Struct, frozen=True):
    """A stretch of a run that ends at `step`: its last rates, and its mean and highest loss."""

    step: int
    lr: float | None
    scheduled: float | None
    loss: float | None = None
    highest_loss: float | None = None
    non_finite: bool = False


class LinkStatus(Struct, frozen=True):
    kind: str
    lr: float | None
    won: bool
    note: str


class Facts(Struct, frozen=True, omit_defaults=True):
    """How a run stands, as its trainer sees it."""

    step: int = 0
    lrs: tuple[float, ...] = ()
    scheduled: tuple[float, ...] = ()
    ratios: tuple[float, ...] = ()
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


class Process(Struct, frozen=True):
    machine: str  # equal only where pids mean the same
    pid: int
    birth: str  # tells a reused pid apart


# What a trainer sends


class FromTrainer(Struct, tag_field="op", kw_only=True):
    v: int = VERSION


class Hello(FromTrainer, tag="hello", kw_only=True):
    """Sent at the first update, after a load, and on each reconnection."""

    name: str
    lineage: str
    session: str  # new at each start and each load
    serial: int  # counts this process's hellos, so that a late one is known
    process: Process
    first_step: int
    resumed: bool
    forked_from: str | None
    signal_file: str | None
    revision: int
    held: tuple[Override, ...]
    lines: dict[str, str]
    head: str | None
    changes: tuple[Change, ...]
    facts: Facts


class Report(FromTrainer, tag="report", kw_only=True):
    facts: Facts
    changes: tuple[Change, ...] = ()
    points: tuple[Point, ...] = ()
    answers: int = 0  # the last `Poll` seen
    leaving: Literal["finished", "lost"] | None = None


# What the daemon sends a trainer


class ToTrainer(Struct, frozen=True, tag_field="op", kw_only=True):
    v: int = VERSION


class Snapshot(ToTrainer, frozen=True, tag="snapshot"):
    """The run's whole state. Any one of them repairs whatever was missed."""

    session: str
    name: str
    lineage: str
    revision: int
    signal_file: str
    overrides: tuple[Override, ...]
    lines: dict[str, str]  # a signal file line's identity -> its override's id
    warnings: tuple[str, ...] = ()


class Saved(ToTrainer, frozen=True, tag="saved"):
    """The journal holds every change up to `head`."""

    head: str | None


class Poll(ToTrainer, frozen=True, tag="poll"):
    number: int


class Unknown(ToTrainer, frozen=True, tag="unknown"):
    """The daemon does not know this connection, and needs a `Hello`."""


class Rejected(ToTrainer, frozen=True, tag="rejected"):
    error: str


# What the daemon answers an operator


class Reply(Struct, frozen=True):
    """The answer to a change."""

    outcome: Outcome
    run: str | None = None
    id: str | None = None
    step: int | None = None
    lr: float | None = None
    previous_lr: float | None = None
    message: str = ""
    notes: tuple[str, ...] = ()
    error: str | None = None
    saved: bool = True
    patience: float = 0.0  # how many seconds a pending change is worth waiting for
    v: int = VERSION


class GroupStatus(Struct, frozen=True):
    index: int
    name: str | None
    lr: float | None


class OverrideStatus(Struct, frozen=True):
    id: str
    via: Via
    text: str
    state: Literal["pending", "scheduled", "active", "outranked"]
    start: int | None
    ramp_end: int | None
    end: int | None
    group: int | None
    author: str | None
    reason: str | None


class Status(Struct, frozen=True):
    run: str
    state: State
    step: int
    lr: float | None
    source: str
    groups: list[GroupStatus]
    chain: list[LinkStatus]
    overrides: list[OverrideStatus]
    problems: list[str]
    lineage: str
    ranks: int
    peak_lr: float
    signal_file: str
    silent_seconds: float
    step_seconds: float
    total_steps: int | None
    framework: str | None
    framework_step: int | None
    v: int = VERSION


class RunSummary(Struct, frozen=True):
    run: str
    state: State
    step: int
    lr: float | None
    source: str
    ranks: int
    overrides: int
    silent_seconds: float


class Event(Struct, frozen=True):
    time: str  # ISO 8601, UTC
    event: str
    lineage: str
    id: str | None = None
    step: int | None = None
    via: Via | None = None
    author: str | None = None
    reason: str | None = None
    text: str | None = None
    lr: float | None = None
    previous_lr: float | None = None
    message: str | None = None


class Mark(Struct, frozen=True):
    """A change of the rate that the run's present weights have seen."""

    step: int
    text: str
    reason: str | None
    lr: float | None
    previous_lr: float | None


class Curve(Struct, frozen=True):
    run: str
    points: list[Point]
    marks: list[Mark]
    v: int = VERSION


class SignalPath(Struct, frozen=True):
    run: str
    path: str
    v: int = VERSION


class Pong(Struct, frozen=True):
    version: str
    time: float
    pid: int
    home: str
    signals: str
    listen: str | None
    connected_runs: int
    journal_problem: str | None
    watch_problem: str | None
    v: int = VERSION


class Forgotten(Struct, frozen=True):
    run: str
    lineages: int
    v: int = VERSION


_T = TypeVar("_T")
_REQUESTS = (
    *(Set, Scale, Cooldown, Follow, Undo, Clear),
    *(Ping, GetStatus, GetRuns, GetHistory, GetPath, GetCurve, GetExport, Forget),
)
_EXAMPLE = 'Send one JSON object, such as {"op": "set", "lr": 1e-4}.'

encode = msgspec.json.Encoder().encode


class _Header(Struct):
    op: str
    v: int = VERSION


def decode(data: bytes | str, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else plain(str(error))[:200]
        raise Refused(f"the message cannot be read: {cause}", _EXAMPLE) from None


def _decode_one_of(data: bytes, kinds: tuple[type[Struct], ...]) -> Any:
    header = decode(data, _Header)
    if header.v != VERSION:
        raise Refused(
            f"the message has protocol version {quoted(header.v)}, and this lrd speaks {VERSION}",
            "Install the same lrd release on both sides, and restart the daemon.",
        )
    for kind in kinds:
        if kind.__struct_config__.tag == header.op:
            return decode(data, kind)
    ops = [str(kind.__struct_config__.tag) for kind in _REQUESTS]
    raise Refused(f"unknown op {quoted(header.op)}", suggest(header.op, ops))


def is_from_trainer(data: bytes) -> bool:
    return data.startswith((b'{"op":"report"', b'{"op":"hello"'))


def check_size(data: bytes) -> bytes:
    if len(data) > MAX_REQUEST_BYTES:
        raise Refused(f"the message has {len(data):,} bytes, and the limit is 1 MiB", "Send less.")
    return data


def decode_request(data: bytes) -> Request:
    request: Request = _decode_one_of(check_size(data), _REQUESTS)
    return request


def decode_from_trainer(data: bytes) -> Hello | Report:
    message: Hello | Report = _decode_one_of(data, (Report, Hello))
    return message


def decode_to_trainer(data: bytes) -> ToTrainer:
    message: ToTrainer = _decode_one_of(data, (Saved, Snapshot, Poll, Unknown, Rejected))
    return message


def refusal(error: Refused, run: str | None = None) -> Reply:
    text = f"{error.cause}. Nothing changed. {error.remedy}".strip()
    return Reply("refused", run=run, error=text, message=text)
