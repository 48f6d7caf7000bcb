"""A run from its start, or from a load, until the next load."""

import os
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from lrd._errors import Refused
from lrd._records.checkpoint import VERSION, SavedState, finite
from lrd._steering.held import HeldOverrides
from lrd._steering.plan import Baseline, Plan
from lrd.chain._door import Progress
from lrd.protocol import Change, Snapshot
from lrd_client._daemon.board import Board, Committed, Origin, Standing, Stopwatch
from lrd_client._daemon.connection import DaemonConnection
from lrd_client._daemon.reporter import Farewell, Reporter
from lrd_client._daemon.samples import Samples
from lrd_client._log import log
from lrd_client._ranks.agreement import Agreement
from lrd_client._ranks.group import RankGroup
from lrd_client._run import announce
from lrd_client._run.deciders import Alone, Decider, Decision, Together
from lrd_client._run.options import Options
from lrd_client._run.replay import Replay
from lrd_client._run.resume import new_lineage

_FIRST_ANSWER_SECONDS = 2.0
_MAX_UNSENT = 1000


class Session:
    """Holds a run's overrides, and decides what its rates are. Only the training thread uses it.

    A routine update never gets here. Before any other, the stepper calls `poll` for news and `plan` for the
    rates, and after it `commit`. What the background thread may know goes on the `board`.
    """

    def __init__(
        self,
        options: Options,
        ranks: RankGroup,
        state: SavedState,
        forked_from: str | None,
        alert: Callable[[], None],
        earlier: "Session | None",
    ) -> None:
        """`alert` makes the next update call `poll`. The background thread calls it when there is news."""
        self.name = state.name
        self.shown_name = state.name  # with the daemon's suffix, if it got one
        self.counters = state.plateau
        self.started = False
        self.connection: DaemonConnection | None = None
        self._options, self._ranks, self._alert, self._first = options, ranks, alert, state
        # An earlier session stays connected, and so steerable, until this one starts.
        self._earlier: Session | None = earlier if earlier is None or earlier.started else earlier._earlier
        self._progress = Progress(state.elapsed, state.cut)
        baseline = options.baseline(state.base, list(state.ratios), self._progress)
        self._overrides = HeldOverrides(baseline, state.step, state.overrides, state.head)
        self._lines = state.lines
        self._replay = Replay(options.replay)
        self._decider: Decider = Alone(self._look)
        resumed = state.lineage is not None or state.step > 0
        standing = Standing(
            origin=Origin(state.name, state.step, resumed, forked_from, options.signal_file),
            lineage=state.lineage,
            token=os.urandom(8).hex(),
            committed=Committed(state.overrides, state.lines, state.head, state.unsent),
            plan=self._overrides.plan,
            peak=state.peak,
            stopwatch=Stopwatch(state.elapsed),
        )
        self.board = Board(standing, (state.step - 1, list(state.scheduled), list(state.lrs)))

    @property
    def standing(self) -> Standing:
        return self.board.standing

    @property
    def baseline(self) -> Baseline:
        return self._overrides.baseline

    @property
    def has_overrides(self) -> bool:
        return bool(self._overrides.held)

    @property
    def leads(self) -> bool:
        return self._ranks.rank == 0

    @property
    def next_poll(self) -> float:
        """The next step at which `poll` must run, even if no news comes."""
        if self._overrides.timed and isinstance(self._decider, Alone):
            return 0
        return min(self._decider.next_poll, self._replay.next_step)

    def publish(self, **changes: Any) -> None:
        """Change some fields of what the background thread sees."""
        self.board.standing = replace(self.board.standing, **changes)

    def start(self, beneath: list[float]) -> None:
        """At the first update, when it is known whether this is a fresh start or a resume."""
        step, _, rates = self.board.last
        self.board.last = step, beneath, rates
        self.publish(lineage=self.standing.lineage or new_lineage())
        patient = self._take_over()
        self.started, together = True, None
        if self._ranks.are_several():
            agreement = Agreement(self._ranks, self._first.step)
            agreement.await_start()
            self._decider = together = Together(self._look, agreement, self._first.step)
            self.publish(ranks=self._ranks.size, missing_ranks=together.missing_ranks)
        if self.leads:
            absence = self._connect(_FIRST_ANSWER_SECONDS * patient)
            announce.start(self.name, self._first.step, self._snapshot, absence, self._options)
            announce.missing(self.name, self._first.step, self._decider.missing_ranks)
        for sentence in self.baseline.schedule.buried():
            self.warn(sentence)
        if self.connection is None:
            self.board.samples = Samples(kept=False)
        if together is not None:
            together.open(replace(self._look(), cut=self._progress.cut))
        self.publish(stopwatch=Stopwatch(self._first.elapsed, time.monotonic()))

    def poll(self, step: int) -> bool:
        """Take in the news that holds from `step` on. True if the rates need a new plan."""
        cut = self._progress.cut
        changed = self._replay.catch_up(step, self._overrides)
        if (decision := self._decider.poll(step)) is not None:
            changed = self._obey(decision, step) or changed
        if self._decider.missing_ranks != self.standing.missing_ranks:
            self.publish(missing_ranks=self._decider.missing_ranks)
        return changed or cut != self._progress.cut

    def plan(self, step: int, beneath: list[float]) -> Plan:
        return self._overrides.advance(step, beneath, None if self._options.replay else self.standing.peak)

    def commit(self, previous: list[float]) -> None:
        """After an update with a new plan: put what changed on record, and tell the daemon."""
        (step, beneath, rates), overrides = self.board.last, self._overrides
        plan, before = overrides.plan, overrides.committed
        if (change := overrides.commit(step, self.standing.token)) is None:
            self.publish(plan=plan)
            return
        clamped = plan.steers and rates != plan.rates(step, beneath, clamp=False)
        change = replace(
            change, lrs=tuple(rates), previous_lrs=tuple(previous), clamped=clamped, time=time.time()
        )
        unsent = (*self._unsent(), change)[-_MAX_UNSENT:] if self.leads and not self._options.replay else ()
        held = tuple(overrides.committed.values())
        self.publish(plan=plan, committed=Committed(held, self._lines, change.id, unsent, change.revision))
        if self.connection is not None:
            self.connection.wake()
        if self.leads:
            announce.change(self.shown_name, change, before | overrides.committed)

    def rebase(self, base: float, ratios: list[float]) -> None:
        self._overrides.baseline = self._options.baseline(base, ratios, self._progress)

    def record_metric(self, value: float) -> None:
        self.counters = self.baseline.schedule.observe(self.counters, value, self.board.last[0] + 1)
        self._alert()

    def warn(self, problem: str) -> None:
        """Print it once, and have `lrctl status` show it."""
        if problem not in self.standing.problems:
            self.publish(problems=(*self.standing.problems, problem))
            if self.leads:
                log.warning("%s: %s", self.shown_name, problem)

    def state(self, counter: int | None) -> SavedState:
        """What a checkpoint holds. `counter` is the optimizer's own count of its updates."""
        standing, (step, beneath, rates) = self.standing, self.board.last
        return SavedState(
            version=VERSION,
            step=step + 1,
            name=self.name,
            lineage=standing.lineage,
            counter=counter,
            base=self.baseline.schedule.lr,
            ratios=tuple(self.baseline.ratios),
            peak=standing.peak,
            chain=self._first.chain,
            chain_lr=self._first.chain_lr,
            scheduled=finite(beneath),
            lrs=finite(rates),
            elapsed=standing.stopwatch.read(),
            cut=self._progress.cut,
            plateau=self.counters,
            overrides=standing.committed.held,
            lines=standing.committed.lines,
            head=standing.committed.head,
            unsent=self._unsent(),
        )

    def close(self, farewell: Farewell) -> None:
        if self._earlier is not None:
            self._earlier.close(farewell)
        if self.connection is not None:
            self.connection.close(farewell)

    @property
    def _snapshot(self) -> Snapshot | None:
        return self.connection.snapshot if self.connection else None

    def _take_over(self) -> bool:
        """End the earlier session. False if its daemon was silent, which must not hold up every load."""
        earlier, self._earlier = self._earlier, None
        if earlier is None:
            return True
        answered = earlier._snapshot is not None
        earlier.close(None if earlier.standing.lineage == self.standing.lineage else "finished")
        earlier._decider.leave()
        return answered

    def _connect(self, patience: float) -> str | None:
        """Wait briefly for a daemon that runs. Returns why none answered."""
        if self._options.replay:
            return None
        if isinstance(endpoint := self._options.endpoint, Refused):
            return str(endpoint)
        try:
            self.connection = connection = DaemonConnection(Reporter(self.board), endpoint, self._alert)
        except (OSError, RuntimeError) as error:
            return f"the connection to the daemon cannot start ({error})"
        connection.wait_for_answer(patience)
        return None if connection.snapshot else connection.absence or "the daemon has not answered yet"

    def _look(self) -> Decision:
        standing, replaying = self.standing, self._replay.covers(self.board.last[0] + 1)
        return Decision(
            lineage=standing.lineage or "",
            token=standing.token,
            elapsed=standing.stopwatch.read(),
            timed=self._overrides.timed,
            cut=self._progress.cut if replaying else self.counters.cut,
            snapshot=self._snapshot,
        )

    def _obey(self, decision: Decision, step: int) -> bool:
        """True if it brings a new list of overrides."""
        snapshot, standing = decision.snapshot, self.standing
        lineage = snapshot.lineage if snapshot else decision.lineage
        if (lineage, decision.token) != (standing.lineage, standing.token):
            self.publish(lineage=lineage, token=decision.token)
        self._progress.elapsed = decision.elapsed
        if not self._replay.covers(step):
            self._progress.cut = min(self._progress.cut, decision.cut)
        if snapshot is None:
            return False
        self.shown_name, self._lines = snapshot.name, snapshot.lines
        for warning in snapshot.warnings if self.leads else ():
            log.warning("%s", warning)
        self._overrides.adopt(snapshot.overrides, snapshot.revision, step)
        return True

    def _unsent(self) -> tuple[Change, ...]:
        return self.standing.committed.after(self.connection.saved if self.connection else None)
