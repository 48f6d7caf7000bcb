"""The one way for a feature to take part in updates: a `Callback`, and the `RunContext` that it may use.

`_features/__init__.py` lists the callbacks, in the order in which they are called.
"""

import math
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from lrd._errors import Refused
from lrd._records.checkpoint import SavedState
from lrd._steering import stack
from lrd._steering.held import HeldOverrides
from lrd.protocol import Action, AnyTimed, Call, Clear, Evidence, Override, OverrideSet, Reply, RescueEvent
from lrd.protocol.events import EVENT_KINDS
from lrd_client._daemon.action_state import ActionState
from lrd_client._daemon.connection import DaemonConnection
from lrd_client._daemon.metrics import Metrics
from lrd_client._daemon.shared_state import RunState, SharedState, Stopwatch
from lrd_client._log import log
from lrd_client._ranks.barrier import StoreGroup
from lrd_client._ranks.group import RankGroup
from lrd_client._recorder import Recorder
from lrd_client._torch.members import Members
from lrd_client._torch.rates import Groups

_Kind = TypeVar("_Kind", bound="Callback")


class StepCall(Struct):
    """One call of an optimizer's `step()`. An update of several optimizers takes several."""

    step: int
    index: int  # of the optimizer
    parameter: Any = None  # the only one that it updates, for an optimizer that is stepped so
    loss: Any = None  # what its closure returned
    # Known once it has returned:
    beneath: Sequence[float] = ()
    rates: Sequence[float] = ()
    ends_update: bool = False


class Callback:
    """A feature that takes part in updates. Each method runs on the training thread, on every rank.

    Most features need only the first group of methods.
    """

    name = ""  # the key of its slot in the checkpoint
    takes_every_update = False  # and leaves it routine. `next_step` must then give 0
    run: "RunContext"  # the latest that `start` was given

    def start(self, run: "RunContext", saved: Any) -> None:
        """At `attach`, and at each load. `saved` is what `state` gave for that checkpoint, or None."""

    def next_step(self) -> float:
        """The first update that it wants to be called for. To bring that forward, call `run.alert()`."""
        return math.inf

    def before_update(self, step: int) -> None:
        """The gradients exist, and no weight has moved. If the update then fails, `step` comes again."""

    def after_update(self, step: int) -> None:
        """The update is made and on record. Where an optimizer sat it out, this may come late."""

    def on_record(self, values: Mapping[str, Any]) -> None:
        """At each `hook.record`, with its numbers or tensors. Reading one on a GPU would wait for it."""

    def on_new_stage(self, reason: str) -> None:
        """The loss changes on purpose from here on. Some ranks may be told a little before the others."""

    def on_rewind(self, to_step: int) -> None:
        """A rescue has put back the weights of `to_step`. The run's step goes on."""

    def state(self) -> Any:
        """What a checkpoint is to keep, as JSON data, or None. It may be called after `close`."""

    def close(self) -> None:
        """Let go of all that would keep the model alive."""

    # Around each `step()` of an update that `next_step` asked for, in the order of the calls.

    def before_call(self, call: StepCall) -> None:
        """The groups still hold the script's own rates."""

    def before_closure(self, call: StepCall) -> None:
        pass

    def after_closure(self, call: StepCall) -> None:
        pass

    def on_gradients(self, call: StepCall) -> None:
        """This optimizer's gradients exist, and its rates are written. The last chance to skip it."""

    def after_call(self, call: StepCall) -> None:
        pass

    def on_failure(self, step: int, error: BaseException | None) -> None:
        """In place of `after_call`. `error` is the optimizer's own, if it is known to have raised one."""

    def before_commit(self, step: int) -> None:
        """The update is made, and what it changed is about to go on record. A routine one changes nothing."""

    # Whatever `next_step` says, but never in a routine update.

    def before_first_update(self) -> None:
        """After each `start`, once the ranks have met and before the daemon hears of the run."""

    def before_actions(self) -> None:
        """`hook.run_actions()` is about to look for news, as it does after each `alert`."""

    def before_poll(self, step: int) -> None:
        """The run is about to look for news."""

    def on_news(self, override_set: OverrideSet | None, asked: tuple[Action, ...], step: int) -> None:
        """The daemon's list if it is new, and the actions that rank 0 asked for. All ranks get the same."""

    def after_plan(self, step: int) -> None:
        """The overrides have been brought up to `step`."""

    def on_new_groups(self, index: int, earlier: Groups) -> None:
        """At an optimizer's first `step()`, and at the first since its groups came, went or were replaced."""

    def on_capture(self, index: int) -> None:
        """A CUDA graph is recording this optimizer's `step()`, or is replaying it."""


class Callbacks(list[Callback]):
    """A hook's callbacks, in order."""

    def find(self, kind: type[_Kind]) -> _Kind:
        return next(callback for callback in self if isinstance(callback, kind))

    def defining(self, method: str) -> list[Callback]:
        """Those that do anything in it, for a method that is called at every update."""
        return [one for one in self if getattr(type(one), method) is not getattr(Callback, method)]

    def start(self, run: "RunContext", state: SavedState) -> None:
        for callback in self:
            callback.run = run
            callback.start(run, state.slot(callback.name))

    def states(self) -> dict[str, Any]:
        return {callback.name: state for callback in self if (state := callback.state()) is not None}


class StepControl(Protocol):
    """The stepper, as features see it. It lasts through loads."""

    step: int
    paused: bool  # the hook is closed, or stands aside for `find_lr`

    @property
    def is_in_step(self) -> bool: ...
    def alert(self) -> None: ...
    def start_early(self) -> None: ...
    def end_open_step(self) -> None: ...
    def abandon(self, error: BaseException | None = None) -> None: ...


@dataclass(frozen=True)
class HookParts:
    """What lasts as long as the hook, and so passes from one session to the next."""

    optimizers: Members
    ranks: RankGroup
    stepper: StepControl
    callbacks: Callbacks
    action_state: ActionState
    change: Callable[[AnyTimed | Clear], Reply]


class RunContext(ABC):
    """All that a feature may touch of a run, until the next load. `Session` is the rest of that run."""

    shared_state: SharedState
    held: HeldOverrides
    recorder: Recorder

    def __init__(self, parts: HookParts, name: str, *, replays: bool) -> None:
        self.optimizers = parts.optimizers
        self.ranks = parts.ranks
        self.stepper = parts.stepper
        self.shown_name = name  # with the daemon's suffix, if it got one
        self.replays = replays  # an export decides, and no daemon is used
        self.connection: DaemonConnection | None = None  # only on rank 0
        self.obstacle: Refused | None = None  # why changes cannot reach the weights, on any rank
        self.is_stale = False  # overrides have ended since the last plan was made
        self.continues_lineage = False  # this process has trained the same lineage before the load
        self.describe_features: list[Callable[[], str]] = []  # what the run's first line says of them
        self.alert = parts.action_state.alert  # the next update looks for news. Any thread may call it
        self._parts = parts

    @property
    def step(self) -> int:
        """The number of updates made, and so the step of the next."""
        return self.stepper.step

    @property
    def is_rank_zero(self) -> bool:
        return self.ranks.rank == 0

    @property
    def run_state(self) -> RunState:
        return self.shared_state.run_state

    @property
    def metrics(self) -> Metrics:
        """On rank 0, of the values that any rank has recorded."""
        return self.shared_state.metrics

    @property
    def overrides(self) -> list[Override]:
        return list(self.held.held.values())

    @property
    @abstractmethod
    def store_group(self) -> StoreGroup | None:
        """Where the ranks can wait for each other. None for a lone process, and before the first update."""

    def recorded(self) -> dict[str, float]:
        """The latest value of each name that this rank has recorded. One from a GPU may lag."""
        self.shared_state.health_monitor.catch_up()
        return self.shared_state.health_monitor.latest.copy()

    def report(self, kind: str, message: str, evidence: Evidence | None = None) -> None:
        """Print an event, and send it to the daemon's history. Only rank 0's call counts."""
        if kind not in EVENT_KINDS:
            raise ValueError(f"the event {kind!r} has no row in lrd.protocol.events.EVENT_KINDS")
        if self.is_rank_zero:
            self.shared_state.health_monitor.report(self.step, kind, message, evidence)
            self.wake_connection()

    def begin_stage(self, reason: str) -> None:
        """On this rank: forget the loss so far."""
        self.shared_state.health_monitor.new_stage(reason)
        for callback in self._parts.callbacks:
            callback.on_new_stage(reason)

    def warn(self, problem: str) -> None:
        """Print it once, and have `lrctl status` show it."""
        if problem not in self.run_state.problems:
            self.shared_state.publish(problems=(*self.run_state.problems, problem))
            if self.is_rank_zero:
                log.warning("%s: %s", self.shown_name, problem)

    def request_change(self, command: AnyTimed | Clear) -> Reply:
        """As `hook.set` or `hook.scale` does. Rank 0's call counts, and all ranks obey on the same update."""
        return self._parts.change(command)

    def request_action(self, name: str, reason: str | None = None) -> None:
        """Such as "save" or "stop", for `hook.run_actions()`. Rank 0's call counts, as for a change."""
        action_state = self._parts.action_state
        saves = "save" in action_state.abilities.functions
        if self.is_rank_zero:
            action_state.ask(Action("", name, name, save=saves, reason=reason))

    def start_action(self, waiting: Action) -> None:
        """On rank 0: its condition is met. A second call does nothing."""
        action_state = self._parts.action_state
        if all(action.id != waiting.id for action in action_state.asked):
            action_state.asked = (*action_state.asked, replace(waiting, at=self.step))
            self.alert()

    @abstractmethod
    def start_override(self, key: str) -> None:
        """The same for an override."""

    @abstractmethod
    def offered(self) -> list[Override | Action]:
        """On rank 0: what the daemon or the script has sent, if no update has taken that news yet."""

    def before_actions(self) -> None:
        for callback in self._parts.callbacks:
            callback.before_actions()

    def wake_connection(self) -> None:
        """Have the background thread report now."""
        if self.connection is not None:
            self.connection.wake()

    # For the features that steer: every rank must make these calls alike.

    def is_outranked(self, override: Override, step: int) -> bool:
        """Whether something above it decides at `step`, as far as is known now. All ranks answer alike."""
        baseline = self.held.baseline
        acting = stack.in_force(self.overrides, step, baseline.live_links)
        groups = len(baseline.ratios) if self.ranks.size == 1 else sys.maxsize  # ranks' may differ
        if override not in acting:
            return False
        above = acting[acting.index(override) + 1 :]
        hiding = stack.hidden_by(override, acting, baseline.schedule.answering(step), groups)
        return hiding is not None or any(stack.covers(other, override, groups) for other in above)

    def end_override(self, key: str, why: Refused) -> None:
        """Between two updates."""
        if key in self.held.held:
            self.held.refuse([key], why, self.shared_state.last[0] + 1)
            self.is_stale = True
            self.alert()

    def obey_at_once(self, calls: Sequence[Call], step: int) -> None:
        """Just before the update at `step`, with no wait for rank 0's decision."""
        for call in calls if not self.replays else ():
            self.held.obey(call, step)
        self.is_stale = True
        self.alert()

    def hold_clock(self, held: bool) -> None:
        """A pause is no training time, so a schedule in hours stands still."""
        began = None if held else time.monotonic()
        self.shared_state.publish(stopwatch=Stopwatch(self.run_state.stopwatch.read(), began))

    @abstractmethod
    def poll_at_next_update(self) -> None:
        """As a pause ends, so that the next update has what came meanwhile."""

    @abstractmethod
    def put_on_record(self, event: RescueEvent) -> None:
        """As a change of its own, so that exports and rollbacks follow it."""

    @abstractmethod
    def report_obstacle(self, found: Refused | None, step: int) -> None:
        """After the update at `step`: why it cannot have used lrd's rates, or None once that is over."""

    @abstractmethod
    def refuse_starting(self, refusal: Refused, step: int) -> None:
        """The update at `step` has failed. End the overrides that it was the first of, and say so at once."""
