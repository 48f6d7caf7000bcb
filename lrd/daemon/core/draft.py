"""From what an operator asked for to an override: first checked by itself, then fitted to a run."""

from dataclasses import dataclass
from typing import Any, Literal, assert_never, cast, get_args

from msgspec.structs import replace

from lrd import protocol
from lrd._errors import Refused, suggest
from lrd._positions import Position, Units, position
from lrd._steering.action_text import read_then
from lrd._steering.aims import Layout
from lrd._steering.stack import bind_followed
from lrd._text import non_negative, plain, quoted
from lrd.chain._door import Progress, from_data, to_data
from lrd.protocol import Action, Facts, Override, Shape, Via


@dataclass(frozen=True)
class Start:
    """The `--at` of an override or an action."""

    position: Position
    relative: bool

    def __str__(self) -> str:
        return f"{'+' * self.relative}{self.position}"

    def fit(self, facts: Facts) -> tuple[int | None, int]:
        """The step, or else the number of updates from whenever the trainer hears of it."""
        steps = Units(facts.steps_per_epoch, facts.total_steps).steps(self.position, "--at")
        return (None, steps) if self.relative else (steps, 0)


def start_of(at: object) -> Start | None:
    if at is None:
        return None
    return Start(position(at, "--at"), relative=isinstance(at, str) and at.strip().startswith("+"))


@dataclass(frozen=True)
class OverrideDraft:
    """An override that is sound in itself, with its positions still in the operator's units."""

    kind: Literal["set", "scale", "follow"]
    value: float
    text: str  # the same however it was typed. It identifies a signal file's line, so it is a stored format
    schedule: dict[str, Any] | None
    at: Start | None
    over: Position | None
    shape: Shape
    duration: Position | None
    group: int | str | None
    force: bool
    pinned: bool
    cools: bool  # it was asked for as a cooldown
    reason: str | None
    then: Action | None

    def fit(self, facts: Facts, *, key: str, via: Via, order: int, author: str | None) -> Override:
        units = Units(facts.steps_per_epoch, facts.total_steps)
        at, delay = (None, 0) if self.at is None else self.at.fit(facts)
        value, schedule = (self.value, None) if self.schedule is None else _fit_schedule(self.schedule, facts)
        return Override(
            id=key,
            via=via,
            kind=self.kind,
            value=value,
            order=order,
            text=self.text,
            schedule=schedule,
            at=at,
            delay=delay,
            over=_length(self.over, "--over", units),
            shape=self.shape,
            duration=_length(self.duration, "--for", units),
            force=self.force,
            pinned=self.pinned,
            author=author,
            reason=self.reason,
            **_aim(self.group, facts),
        )


def check_reason(reason: str | None) -> str | None:
    if reason is not None and len(reason) > protocol.MAX_REASON:
        raise Refused(f"the reason has {len(reason):,} characters, and the limit is 1,000", "Shorten it.")
    return reason or None


def draft_of(request: protocol.AnyTimed) -> OverrideDraft:
    over = _optional_length(request.over, "--over")
    given_duration = request.duration_alias if request.duration is None else request.duration
    duration = _optional_length(given_duration, "--for")
    at, then = start_of(request.at), None if request.then is None else read_then(request.then)
    group = request.group.strip() if isinstance(request.group, str) else request.group
    options = {
        "at": at,
        "over": over,
        "shape": None
        if request.shape is None or request.shape.lower() == "linear"
        else request.shape.lower(),
        "for": duration,
        "group": group,
        "then": then and then.text.removeprefix("do "),
    }
    kind: Literal["set", "scale", "follow"] = "set"
    value, schedule = 0.0, None
    match request:
        case protocol.Set():
            value = non_negative(request.lr, "the rate")
            text = f"set {_short(value)}"
        case protocol.Scale():
            kind, value = "scale", non_negative(request.factor, "the factor")
            text = f"scale {_short(value)}"
        case protocol.Cooldown():
            if over is not None:
                raise Refused("a cooldown's length is its ramp, so it takes no --over", "Leave --over out.")
            value, over = non_negative(request.to, "--to"), _optional_length(request.length, "the length")
            text = f"cooldown {over}" + (f" --to {_short(value)}" if value else "")
        case protocol.Follow():
            kind, schedule, text = "follow", request.schedule, f"follow {plain(request.name[:200])}"
        case _:
            assert_never(request)
    if then is not None and over is None and duration is None:
        raise Refused(
            "--then follows a ramp or a window, and there is none",
            "Add --over N or --for N, or send the action by itself.",
        )
    text += "".join(
        f" --{name} {plain(str(given)[:200])}" for name, given in options.items() if given is not None
    )
    return OverrideDraft(
        kind=kind,
        value=value,
        text=text + " --force" * request.force,
        schedule=schedule,
        at=at,
        over=over,
        shape=_shape(request.shape, over),
        duration=duration,
        group=group,
        force=request.force,
        pinned=isinstance(request, protocol.Cooldown) or at is not None or duration is not None,
        cools=isinstance(request, protocol.Cooldown),
        reason=check_reason(request.reason),
        then=then,
    )


def _short(value: float) -> str:
    """The shortest text that reads back as `value`: 0.5, 1e-4, 20."""
    if 0 < value < 0.01:
        text = next(text for digits in range(17) if float(text := f"{value:.{digits}e}") == value)
    else:
        text = repr(value).removesuffix(".0")
    return text.replace("e-0", "e-").replace("e+", "e")


def _optional_length(value: object, name: str) -> Position | None:
    length = None if value is None else position(value, name)
    if length in (0, "0ep", "0%"):
        raise Refused(f"{name} cannot be 0", "Give a length of at least one step.")
    return length


def _length(length: Position | None, name: str, units: Units) -> int | None:
    if length is None:
        return None
    if (steps := units.steps(length, name)) < 1:
        raise Refused(f"{name} {length} is less than one step", "Give a longer length.")
    return steps


def _shape(shape: str | None, over: Position | None) -> Shape:
    if shape is None:
        return "linear"
    if shape.lower() not in get_args(Shape):
        raise Refused(f"unknown shape {quoted(shape)}", suggest(shape, get_args(Shape)))
    if over is None:
        raise Refused("--shape describes a ramp, and there is none", "Add --over N, or leave --shape out.")
    return cast(Shape, shape.lower())


def _aim(group: int | str | None, facts: Facts) -> dict[str, Any]:
    """The fields of an override that say which groups it aims at."""
    if group is None:
        return {}
    own = len(facts.groups) - facts.elsewhere
    found = Layout(facts.groups[:own], facts.optimizers[:own]).find(group)
    by_name = facts.ranks > 1 and str(group) != str(found.start)
    return {"group": found.start, "span": len(found), "aim": str(group) if by_name else None}


def _fit_schedule(data: dict[str, Any], facts: Facts) -> tuple[float, dict[str, Any]]:
    """Its peak, and the schedule with the run's base rate and units filled in where it has none."""
    chain = from_data(data)
    fitted = to_data(
        replace(
            chain,
            lr=facts.base if chain.lr is None else chain.lr,
            steps_per_epoch=chain.steps_per_epoch or facts.steps_per_epoch,
            total_steps=chain.total_steps or facts.total_steps,
            signal_file=None,
        )
    )
    return bind_followed(fitted, Progress()).peak, fitted
