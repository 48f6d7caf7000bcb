"""A run from its start, or from a load, until the next load."""

import dataclasses
import math
import os
import time
from typing import Any

from msgspec.structs import astuple, replace

from lrd._errors import Refused
from lrd._net.exit_status import Cause
from lrd._records.checkpoint import VERSION, SavedState
from lrd._steering.aims import Layout
from lrd._steering.held import HeldOverrides
from lrd._steering.plan import Baseline, Plan
from lrd.chain._internal import Progress
from lrd.protocol import Action, Override, OverrideSet, RescueEvent
from lrd_client._actions.runner import ActionRunner
from lrd_client._callback import HookParts, RunContext
from lrd_client._daemon.connection import DaemonConnection
from lrd_client._daemon.health_monitor import KEPT
from lrd_client._daemon.reporter import ExitState, Reporter
from lrd_client._daemon.samples import Samples
from lrd_client._daemon.shared_state import (
    Committed,
    Origin,
    RunState,
    SharedState,
    Stopwatch,
    finite,
    with_fastest_elsewhere,
)
from lrd_client._knobs.registry import KnobRegistry
from lrd_client._log import log
from lrd_client._ranks.barrier import StoreGroup
from lrd_client._recorder import Recorder
from lrd_client._run import announce, ending
from lrd_client._run.calls import Calls
from lrd_client._run.change_log import ChangeLog
from lrd_client._run.deciders import Decision, GuardReference, LocalDecider, RankRate
from lrd_client._run.distributed import DistributedDecider, with_rank_lr_ratio
from lrd_client._run.options import Options
from lrd_client._run.replay import Replay
from lrd_client._run.startup import Startup

_FIRST_ANSWER_SECONDS = 2.0


class Session(RunContext):
    """Holds a run's overrides, and decides what its rates are. Only the training thread uses it.

    A routine update never gets here. Before any other, the stepper calls `poll` for news and `plan` for the
    rates, and after it `commit`. What the background thread may know goes on the `shared_state`.
    """

    def __init__(
        self,
        options: Options,
        parts: HookParts,
        state: SavedState,
        startup: Startup,
        earlier: "Session | None",
    ) -> None:
        super().__init__(parts, state.name, replays=options.replay is not None)
        self.name = state.name
        self.counters = state.plateau
        self.calls = Calls(None if options.replay else state.calls)
        self.started = False
        # The highest rate that the run has had without overrides. Not every checkpoint says.
        self.highest_lr = state.peak if state.highest_lr is None else state.highest_lr
        self.knows_highest_lr = state.step == 0 or (state.highest_lr is not None and state.peak > 0)
        self._options = options
        self._first = state
        self._callbacks = parts.callbacks
        # An earlier session stays connected, and so steerable, until this one starts.
        running = earlier if earlier is None or earlier.started else earlier._earlier
        self._earlier: Session | None = running
        self.continues_lineage = running is not None and running.run_state.lineage == state.lineage
        self._progress = Progress(state.elapsed, state.cut)
        baseline = options.baseline(state.base, list(state.ratios), self._progress)
        self.held = HeldOverrides(baseline, state.step, state.overrides, state.head)
        self.knobs = parts.callbacks.find(KnobRegistry)  # decisions, the record and the writers hold knobs
        self._startup = startup
        self._guard_reference: GuardReference | None = None
        self._own_base = state.base
        self._replay = Replay(options.replay) if options.replay else None
        self._decider: LocalDecider | DistributedDecider = LocalDecider(self._local_view)
        self.shared_state = self._first_shared_state()
        if earlier is not None:  # a load changes no hardware
            self.shared_state.pace.seconds = earlier.shared_state.pace.seconds
        self.recorder = Recorder(self.shared_state, self.warn, self.wake_connection)
        self.publish = self.shared_state.publish
        self._change_log = ChangeLog(
            self.shared_state, state, lambda: self.connection.saved if self.connection else None
        )
        self._found_obstacle: Refused | None = None  # by this rank's verifier
        self._lasting_obstacle: Refused | None = None  # found at the start, and never lifted

    @property
    def baseline(self) -> Baseline:
        return self.held.baseline

    @property
    def takes_calls(self) -> bool:
        """Whether the script's changes count here."""
        return self.is_rank_zero and not self.replays

    @property
    def next_poll(self) -> float:
        """The next step at which `poll` must run, even if no news comes."""
        if self.held.timed and isinstance(self._decider, LocalDecider):
            return 0
        return min(self._decider.next_poll, self._replay.next_step if self._replay else math.inf)

    @property
    def store_group(self) -> StoreGroup | None:
        return self._decider.store_group

    def poll_at_next_update(self) -> None:
        self._decider.poll_soon(self.shared_state.last[0] + 1)
        self.alert()

    def start_override(self, key: str) -> None:
        if self.calls.start_override(key):
            self.alert()

    def offered(self) -> list[Override | Action]:
        own = [call.adds for call in self.calls.waiting if call.adds]
        if (news := self._override_set) is None or news.revision <= self.held.revision:
            return [*own]
        return [*own, *news.overrides, *news.actions]

    def raise_peak(self, rate: float) -> None:
        self.publish(peak=max(rate, self.run_state.peak))

    def note_rate(self, rate: float) -> None:
        """The script or its scheduler has given a rate above `highest_lr`."""
        if rate < math.inf:
            self.highest_lr = rate
            if rate > self.shared_state.run_state.peak:
                self.publish(peak=rate)

    def describe(self, layout: Layout, ceiling: float | None) -> None:
        """The optimizers' groups have changed."""
        self._amend_baseline(ceiling=ceiling, layout=None if self.is_rank_zero and self.started else layout)
        self.publish(layout=layout)

    def start(self, beneath: list[float], own_base: float) -> None:
        """At the first update, when it is known whether this is a fresh start or a resume.

        `own_base` is the highest base rate that this rank's optimizers were built with.
        """
        resumed_base = self.baseline.schedule.lr * max(self.baseline.ratios)
        self._own_base = own_base if self._first.lineage is None else resumed_base
        step, _, rates = self.shared_state.last
        self.shared_state.last = step, beneath, rates
        self.publish(lineage=self.run_state.lineage or self._first.seed)
        may_wait = self._take_over()
        ending.forget_closed_runs()
        self.started = True
        distributed = self._meet_ranks()
        for callback in self._callbacks:
            callback.before_first_update()
        self.shared_state.health_monitor.silent = not self.is_rank_zero
        if self.is_rank_zero:
            absence = self._connect(_FIRST_ANSWER_SECONDS * may_wait)
            self._startup.answer = self._override_set or absence or ""
        for sentence in self.baseline.schedule.shadowed_links():
            self.warn(sentence)
        if self.connection is None:
            self.shared_state.samples = Samples(kept=False)
        if distributed is not None:
            view = replace(self._local_view(), cut=self._progress.cut)
            offered = {o.id for o in (view.override_set or self._first).overrides}
            distributed.open(view, has_news=offered != self.held.held.keys())
            if self.is_rank_zero:
                announce.missing(self.name, self._first.step, distributed.missing_ranks)
        self.publish(stopwatch=Stopwatch(self._first.elapsed, time.monotonic()))

    def poll(self, step: int) -> bool:
        """Take in the news that holds from `step` on. True if the rates need a new plan."""
        cut = self._progress.cut
        changed = self.is_stale
        self.is_stale = False
        if self._replay is not None:
            changed = self._replay.catch_up(step, self.held) or changed
        if self.recorder.exchange or self.recorder.awaits_device:
            self.recorder.poll(step)
        for callback in self._callbacks:
            callback.before_poll(step)
        changed = self._take_decision(step) or changed
        while self._decider.next_poll <= step:  # after a pause, several may be on their way
            changed = self._take_decision(step) or changed
        if self._decider.missing_ranks != self.run_state.missing_ranks:
            self.publish(missing_ranks=self._decider.missing_ranks)
        return changed or cut != self._progress.cut

    def _take_decision(self, step: int) -> bool:
        """True if there was one, and the rates need a new plan."""
        if (decision := self._decider.poll(step)) is None:
            return False
        changed = self._obey(decision, step)
        if decision.calls:
            for call in decision.calls:
                # A checkpoint may bring back a waiting call whose override an operator has ended since.
                ended = call.id in self._change_log.tombstones.ended
                self.held.obey(replace(call, adds=None) if ended else call, step)
            self.calls.obeyed(decision.calls)
            changed = True
        asked = (*decision.asked, *(action for call in decision.calls for action in call.actions))
        for callback in self._callbacks if asked or decision.override_set else ():
            callback.on_news(decision.override_set, asked, step)
        return changed

    def plan(self, step: int, beneath: list[float]) -> Plan:
        if self.obstacle is not None:
            self.held.refuse(self.held.held, self.obstacle, step)
        peak, ratios = astuple(self._guard_reference) if self._guard_reference else (self.run_state.peak, ())
        plan = self.held.advance(step, beneath, None if self.replays else peak, ratios)
        for callback in self._callbacks:
            callback.after_plan(step)
        return plan

    def report_obstacle(self, found: Refused | None, step: int) -> None:
        self._found_obstacle = found
        self.alert()
        if found is not None:
            self._face_obstacle(None)
            self.shared_state.last = (step, (beneath := self.shared_state.last[1]), beneath)
            self.held.refuse(self.held.held, self.obstacle or found, step)
            self.is_stale = True

    def refuse_starting(self, refusal: Refused, step: int) -> None:
        self.held.refuse([override.id for override in self.held.starting], refusal, step)
        self.is_stale = True
        self._record(step, (rates := self.shared_state.last[2]), rates, clamped=False)

    def commit(self, previous: list[float]) -> None:
        """After an update with a new plan: put what changed on record, and tell the daemon."""
        (step, beneath, rates) = self.shared_state.last
        plan = self.held.plan
        clamped = plan.steers and rates != plan.rates(step, beneath, clamp=False)
        self._record(step, previous, rates, clamped=clamped)

    def put_on_record(self, event: RescueEvent) -> None:
        self._change_log.note(self.held, event, to_send=self.takes_calls)
        for callback in self._callbacks if event.kind == "rewound" else ():
            callback.on_rewind(event.to_step)
        if event.event:
            monitor = self.shared_state.health_monitor
            monitor.rescues = (*monitor.rescues, (event.event, event.step))[-KEPT:]
        self.wake_connection()

    def rebase(self, base: float, ratios: list[float]) -> None:
        schedule = self._options.baseline(base, ratios, self._progress).schedule
        self._amend_baseline(schedule=schedule, ratios=ratios)

    def record_metric(self, value: float) -> None:
        self.counters = self.baseline.schedule.observe(self.counters, value, self.shared_state.last[0] + 1)
        self.alert()

    def state(self, counter: int | None) -> SavedState:
        """What a checkpoint holds, without the callbacks' slots. `counter` is the optimizer's own count."""
        run_state = self.run_state
        step, beneath, rates = self.shared_state.last
        return replace(
            self._first,
            version=VERSION,
            step=step + 1,
            lineage=run_state.lineage,
            base=self.baseline.schedule.lr,
            ratios=tuple(self.baseline.ratios),
            peak=run_state.peak,
            scheduled=finite(beneath),
            lrs=finite(rates),
            elapsed=run_state.stopwatch.read(),
            overrides=run_state.committed.held,
            lines=run_state.committed.lines,
            head=run_state.committed.head,
            health=self.shared_state.health_monitor.state(),
            tombstones=run_state.committed.tombstones,
            seed=None if run_state.lineage else self._first.seed,
            counter=counter,
            highest_lr=self.highest_lr if self.knows_highest_lr else None,
            cut=self._progress.cut,
            plateau=self.counters,
            unsent=self._change_log.unsent(),
            calls=self.calls.state(),
            settings=self._startup.first,
        ).with_slots({})

    def close(self, exit_state: ExitState, cause: Cause | None = None) -> None:
        self.recorder.flush()
        if self._earlier is not None:
            self._earlier.close(exit_state, cause)
        if exit_state and self.started:
            stopped = self._callbacks.find(ActionRunner).executor.should_stop
            ending.conclude(self, self._options.endpoint, cause, stopped=stopped)
        if self.connection is not None:
            self.connection.close(exit_state)

    @property
    def _override_set(self) -> OverrideSet | None:
        return self.connection.override_set if self.connection else None

    def _first_shared_state(self) -> SharedState:
        state, options = self._first, self._options
        origin = Origin(
            state.name,
            state.step,
            resumed=state.lineage is not None or state.step > 0,
            forked_from=self._startup.forked_from,
            signal_file=options.signal_file,
            named=options.named,
            script=options.script_origin,
            weights_only=self._startup.weights_only,
            carries_on=self._startup.carries_on,
        )
        run_state = RunState(
            origin=origin,
            lineage=state.lineage,
            token=os.urandom(8).hex(),
            committed=Committed(state.overrides, state.lines, state.head, state.unsent, state.tombstones),
            plan=self.held.plan,
            peak=state.peak,
            stopwatch=Stopwatch(state.elapsed),
            knobs=self.knobs.describe,
        )
        last = state.step - 1, list(state.scheduled), list(state.lrs)
        shared = SharedState(run_state, last, self._parts.action_state)
        shared.health_monitor.name = state.name
        shared.health_monitor.stall_after = options.stall_after
        shared.health_monitor.circumstances.begin(shared.action_state, state.step if origin.resumed else None)
        shared.health_monitor.load(state.health, state.step)
        return shared

    def _amend_baseline(self, **changes: Any) -> None:
        self.held.baseline = dataclasses.replace(self.baseline, **changes)

    def _record(self, step: int, previous: list[float], rates: list[float], *, clamped: bool) -> None:
        overrides = self.held
        before = overrides.committed
        if self.calls.has_work:
            self.calls.used()
        self._tell_start(step, rates)
        change = self._change_log.commit(
            overrides, self.knobs, step, previous, rates, clamped=clamped, to_send=self.takes_calls
        )
        if change is None:
            return
        self.wake_connection()
        if self.is_rank_zero:
            known = before | overrides.committed
            self.shared_state.health_monitor.circumstances.changes.append((change, known))
            announce.change(self.shown_name, change, known)

    def _tell_start(self, step: int, rates: list[float]) -> None:
        """Print the first line and its warnings. Later, take back those that a change has settled."""
        held = list(self.held.held.values())
        startup = self._startup
        if startup.is_told:
            if self.run_state.problems and (settled := startup.settled(held)):
                self.publish(problems=tuple(text for text in self.run_state.problems if text not in settled))
            return
        rate = max(with_fastest_elsewhere(rates, self.baseline.rank_lr_ratio), default=0.0)
        startup.features = self.describe_features
        for text in startup.tell(self.shown_name, step, rate, held, self._options, aloud=self.is_rank_zero):
            self.warn(text)

    def _meet_ranks(self) -> DistributedDecider | None:
        distributed = None
        try:
            if self.ranks.are_several():
                self._decider = distributed = DistributedDecider(
                    self._local_view, self._measure, self.warn, self.ranks, self._first.step
                )
                self.publish(ranks=self.ranks.size, missing_ranks=distributed.missing_ranks)
        except Refused as refusal:  # torch.distributed was set up after `attach`, which could not refuse it
            self._lasting_obstacle = refusal
        if self.is_rank_zero:
            self._amend_baseline(layout=None)
        else:
            self.calls = Calls(None)  # only rank 0's count
        return distributed

    def _measure(self) -> tuple[RankRate, list[float]]:
        """How fast this rank is now, and its groups' ratios."""
        baseline = self.baseline
        beneath = list(finite(self.shared_state.last[1]))
        # A chain has one shape on every rank, so there only the base rates differ.
        rate = 0.0 if baseline.chained else max(beneath)
        ratios = baseline.present_ratios(beneath) if len(beneath) == len(baseline.ratios) else baseline.ratios
        return RankRate(rate, self._own_base, self.run_state.peak), ratios

    def _take_over(self) -> bool:
        """End the earlier session. False if its daemon was silent, which must not hold up every load."""
        earlier = self._earlier
        self._earlier = None
        if earlier is None:
            return True
        answered = earlier._override_set is not None
        earlier.close(None if earlier.run_state.lineage == self.run_state.lineage else "finished")
        earlier._decider.leave()
        return answered

    def _connect(self, patience: float) -> str | None:
        """Wait briefly for a daemon that runs. Returns why none answered."""
        if self.replays:
            return None
        if isinstance(endpoint := self._options.endpoint, Refused):
            return str(endpoint)
        try:
            self.connection = connection = DaemonConnection(Reporter(self.shared_state), endpoint, self.alert)
        except (OSError, RuntimeError) as error:
            return f"the connection to the daemon cannot start ({error})"
        connection.wait_for_answer(patience)
        return None if connection.override_set else connection.absence or "the daemon has not answered yet"

    def _local_view(self) -> Decision:
        run_state = self.run_state
        replaying = self._replay is not None and self._replay.covers(self.shared_state.last[0] + 1)
        return Decision(
            lineage=run_state.lineage or "",
            token=run_state.token,
            elapsed=run_state.stopwatch.read(),
            timed=self.held.timed,
            cut=self._progress.cut if replaying else self.counters.cut,
            override_set=self._override_set,
            calls=self.calls.waiting,
            asked=self.shared_state.action_state.asked,
            knobs=self.knobs.for_decision(self._override_set, self.calls.waiting),
            obstacle=self._own_obstacle,
        )

    def _obey(self, decision: Decision, step: int) -> bool:
        """True if the rates need a new plan."""
        override_set, run_state = decision.override_set, self.run_state
        lineage = override_set.lineage if override_set else decision.lineage
        if (lineage, decision.token) != (run_state.lineage, run_state.token):
            self.publish(lineage=lineage, token=decision.token)
        self._progress.elapsed = decision.elapsed
        if self._replay is None or not self._replay.covers(step):
            self._progress.cut = min(self._progress.cut, decision.cut)
        changed = self._face_obstacle(decision.obstacle)
        if decision.guard_reference is not None:
            self._guard_reference = decision.guard_reference
            self.raise_peak(decision.guard_reference.peak)
        ratio = self._decider.rank_lr_ratio
        if (fastest := decision.fastest) is not None and ratio != self.baseline.rank_lr_ratio:
            self.held.baseline = with_rank_lr_ratio(self.baseline, ratio, fastest, self._first, self._options)
            changed = True
        if self.held.knobs is not decision.knobs:
            self.held.knobs = decision.knobs
            changed = changed or not self.knobs.is_idle
        if override_set is None:
            return changed
        self.shown_name = self.shared_state.health_monitor.name = override_set.name
        self._change_log.receive(override_set)
        if override_set.warnings and self.is_rank_zero:
            self._startup.pass_on(override_set.warnings)
        self.held.adopt(override_set.overrides, override_set.revision, step, override_set.ended)
        return True

    @property
    def _own_obstacle(self) -> tuple[str, str] | None:
        """This rank's cause and remedy, to pass on to the others."""
        found = self._found_obstacle or self._lasting_obstacle
        return (found.cause, found.remedy) if found else None

    def _face_obstacle(self, decided: tuple[str, str] | None) -> bool:
        """Go by what the ranks have decided, else by this rank's own. True if that changes anything."""
        cause, remedy = decided or self._own_obstacle or ("", "")
        faced = (f"changes cannot reach the weights: {cause}", remedy) if cause else None
        if faced == self.run_state.obstacle:
            return False
        self.obstacle = Refused(*faced) if faced else None
        self.publish(obstacle=faced)
        if self.obstacle is not None and self.is_rank_zero:
            log.warning("%s: %s", self.shown_name, self.obstacle)
        return True
