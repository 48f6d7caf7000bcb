"""A run from its start, or from a load, until the next load: its state, and every step that is not routine.

The training thread calls `prepare` before such an update and `finish` after it. It publishes what the
background thread may read as immutable values: `ledger`, `plan` and `last`.
"""

import itertools
import math
import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from lrd._errors import Refused
from lrd._net.process import this_process
from lrd._steering.held import HeldOverrides
from lrd._steering.plan import Plan
from lrd.chain._door import Progress
from lrd.protocol import Change, Facts, Hello, Override, Snapshot
from lrd_client._daemon.connection import DaemonConnection, Farewell
from lrd_client._daemon.samples import Samples, Update
from lrd_client._log import log
from lrd_client._ranks.agreement import Agreement, Proposal, RankGroup
from lrd_client._run import announce
from lrd_client._run.checkpoint import VERSION, SavedState, new_lineage
from lrd_client._run.options import Options

_FIRST_ANSWER_SECONDS = 2.0
_MAX_UNSENT = 1000
_hellos = itertools.count(1)


@dataclass(frozen=True, slots=True)
class Committed:
    """The overrides as of the last update made."""

    held: tuple[Override, ...]
    lines: dict[str, str]
    head: str | None
    unsent: tuple[Change, ...]
    revision: int = 0


class Session:
    def __init__(
        self,
        options: Options,
        team: RankGroup,
        state: SavedState,
        forked_from: str | None,
        interrupt: Callable[[], None],
    ) -> None:
        self.name, self.lineage = state.name, state.lineage
        self.shown_name = state.name  # with the daemon's suffix, if it got one
        self.peak, self.counters = state.peak, state.plateau
        self.progress = Progress(state.elapsed, state.cut)
        baseline = options.baseline(state.base, list(state.ratios), self.progress)
        self.steering = HeldOverrides(baseline, state.step, state.overrides, state.head)
        self.plan = self.steering.plan
        self.ledger = Committed(state.overrides, state.lines, state.head, state.unsent)
        self.last: Update = (state.step - 1, list(state.scheduled), list(state.lrs))
        self.samples = Samples()
        self.group_names: tuple[str | None, ...] = (None,) * len(state.ratios)
        self.framework: tuple[str, Callable[[], int]] | None = None
        self.problems: tuple[str, ...] = ()
        self.started = False
        self.earlier: Session | None = None  # it stays connected, and so steerable, until this one starts
        self.link: DaemonConnection | None = None
        self._options, self._team, self._interrupt = options, team, interrupt
        self._first, self._forked_from = state, forked_from
        self._token = os.urandom(8).hex()
        self._agreement: Agreement | None = None
        self._sync_at = state.step
        self._offered: Snapshot | None = None  # the last one taken from the link
        self._lines = state.lines
        self._began: float | None = None
        self._pace = (state.step, time.monotonic(), 0.0)
        self._replay = deque(options.replay.changes if options.replay else ())

    @property
    def leads(self) -> bool:
        return self._team.rank == 0

    @property
    def _latest(self) -> Snapshot | None:
        return self.link.snapshot if self.link else None

    @property
    def elapsed(self) -> float:
        return self._first.elapsed + (0.0 if self._began is None else time.monotonic() - self._began)

    @property
    def next_poll(self) -> float:
        """The next step at which `poll` must run, even if no news comes."""
        if self._agreement is not None:
            return self._sync_at
        if self.steering.timed:
            return 0
        return self._replay[0].step if self._replay else math.inf

    def start(self, own: list[float]) -> None:
        """At the first update, when it is known whether this is a fresh start or a resume."""
        self.lineage = self.lineage or new_lineage()
        self.last = (self.last[0], own, self.last[2])
        patient = True
        if (earlier := self.earlier) is not None:
            patient = earlier._latest is not None  # a silent daemon must not hold up every load
            earlier.close(None if earlier.lineage == self.lineage else "finished")
            if earlier._agreement is not None:
                earlier._agreement.leave()
            self.earlier = None
        self._agreement = self._team.agreement(self._first.step)
        self.started = True
        if self._agreement is not None:
            self._agreement.await_start()
        if self.leads:
            absence = self._connect(_FIRST_ANSWER_SECONDS * patient)
            announce.start(self.name, self._first.step, self._latest, absence, self._options)
            announce.missing(self.name, self._first.step, self._team.missing)
        for sentence in self.steering.baseline.schedule.buried():
            self.warn(sentence)
        if self.link is None:
            self.samples = Samples(kept=False)
        if self._agreement is not None and self.leads:
            self._propose(self._agreement, always=True)
        self._began = time.monotonic()
        self._pace = (self._first.step, self._began, 0.0)

    def poll(self, step: int) -> bool:
        """Take in news, rank 0's word, the clock and plateau cuts. True if the stack may change."""
        news, cut = self._replay_until(step), self.progress.cut
        if self._agreement is not None and self._team.disbanded:
            self._agreement = None
        if (agreement := self._agreement) is None:
            snapshot = self._latest
            if snapshot is not None and snapshot is not self._offered:
                self._offered, news = snapshot, self._adopt(snapshot, step)
            self._move_on(step, self.elapsed, self.counters.cut)
        else:
            if agreement.may_propose:
                self._propose(agreement)
            if step >= self._sync_at:
                proposal = agreement.sync()
                self._sync_at = step + agreement.window
                if proposal is not None:
                    self.lineage, self._token = proposal.lineage, proposal.session
                    self._move_on(step, proposal.elapsed, proposal.cut)
                    news = (proposal.snapshot is not None and self._adopt(proposal.snapshot, step)) or news
                if agreement.may_propose:
                    self._propose(agreement)
        return news or cut != self.progress.cut

    def advance(self, step: int, own: list[float]) -> Plan:
        return self.steering.advance(step, own, None if self._options.replay else self.peak)

    def finish(self, previous: list[float]) -> None:
        """After an update that `advance` planned: put what changed on record, and tell the daemon."""
        step, beneath, rates = self.last
        self.plan = plan = self.steering.plan
        before = self.steering.committed
        if (change := self.steering.commit(step, self._token)) is None:
            return
        clamped = plan.steers and rates != plan.rates(step, beneath, clamp=False)
        change = msgspec.structs.replace(
            change, lrs=tuple(rates), previous_lrs=tuple(previous), clamped=clamped, time=time.time()
        )
        unsent = (*self._unsent(), change)[-_MAX_UNSENT:] if self.leads and not self._options.replay else ()
        held = tuple(self.steering.committed.values())
        self.ledger = Committed(held, self._lines, change.id, unsent, change.revision)
        if self.link is not None:
            self.link.wake()
        if self.leads:
            announce.change(self.shown_name, change, before | self.steering.committed)

    def rebase(self, base: float, ratios: list[float]) -> None:
        self.steering.baseline = self._options.baseline(base, ratios, self.progress)

    def record_metric(self, value: float) -> None:
        self.counters = self.steering.baseline.schedule.observe(self.counters, value, self.last[0] + 1)

    def warn(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems = (*self.problems, problem)
            if self.leads:
                log.warning("%s: %s", self.shown_name, problem)

    def state(self, counter: int | None) -> SavedState:
        baseline, ledger, (step, scheduled, rates) = self.steering.baseline, self.ledger, self.last
        return SavedState(
            version=VERSION,
            step=step + 1,
            name=self.name,
            lineage=self.lineage,
            counter=counter,
            base=baseline.schedule.lr,
            ratios=tuple(baseline.ratios),
            peak=self.peak,
            chain=self._first.chain,
            chain_lr=self._first.chain_lr,
            scheduled=_finite(scheduled),
            lrs=_finite(rates),
            elapsed=self.elapsed,
            cut=self.progress.cut,
            plateau=self.counters,
            overrides=ledger.held,
            lines=ledger.lines,
            head=ledger.head,
            unsent=self._unsent(),
        )

    def follow_on(self, earlier: "Session | None") -> None:
        self.earlier = earlier if earlier is None or earlier.started else earlier.earlier

    def close(self, state: Farewell) -> None:
        if self.earlier is not None:
            self.earlier.close(state)
        if self.link is not None:
            self.link.close(state)

    # What the background thread calls.

    def hello(self) -> Hello:
        ledger, welcome = self.ledger, self._latest
        return Hello(
            name=self.name,
            lineage=welcome.lineage if welcome else self.lineage or "",
            session=self._token,
            serial=next(_hellos),
            process=this_process(),
            first_step=self._first.step,
            resumed=self._first.lineage is not None or self._first.step > 0,
            forked_from=self._forked_from,
            signal_file=self._options.signal_file,
            revision=ledger.revision,
            held=ledger.held,
            lines=ledger.lines,
            head=ledger.head,
            changes=ledger.unsent,
            facts=self.facts(),
        )

    def changes_after(self, change: str | None) -> tuple[Change, ...]:
        return _after(self.ledger.unsent, change)

    def facts(self) -> Facts:
        plan, (step, scheduled, rates), names = self.plan, self.last, self.group_names
        baseline, clock = plan.baseline, time.monotonic()
        if len(scheduled) != len(baseline.ratios):  # a group was just added
            scheduled = baseline.spread(baseline.schedule.lr)
        paced_step, paced_at, pace = self._pace
        if step >= paced_step and self._began is not None:
            self._pace = step + 1, clock, (pace := (clock - paced_at) / (step + 1 - paced_step))
        return Facts(
            step=step + 1,
            lrs=_finite(rates),
            scheduled=_finite(scheduled),
            ratios=tuple(baseline.ratios),
            groups=(*names, *[None] * len(baseline.ratios))[: len(baseline.ratios)],
            links=plan.explain(max(step, plan.first_step), list(_finite(scheduled))),
            base=baseline.schedule.lr if baseline.chained else self.peak,
            peak=self.peak,
            max_lr=baseline.max_lr,
            elapsed=self.elapsed,
            steps_per_epoch=baseline.schedule.units.steps_per_epoch,
            total_steps=baseline.schedule.units.total_steps,
            step_seconds=pace,
            ranks=self._team.size,
            missing_ranks=self._team.missing,
            framework=self.framework and self.framework[0],
            framework_step=self.framework and self.framework[1](),
            problems=self.problems,
        )

    def _connect(self, patience: float) -> str | None:
        """Wait briefly for a daemon that runs. Returns why none answered."""
        if self._options.replay:
            return None
        if isinstance(endpoint := self._options.endpoint, Refused):
            return str(endpoint)
        try:
            self.link = DaemonConnection(self, endpoint, lambda snapshot: self._interrupt())
        except (OSError, RuntimeError) as error:
            return f"the link to the daemon cannot start ({error})"
        self.link.wait_for_answer(patience)
        return None if self.link.snapshot else self.link.absence or "the daemon has not answered yet"

    def _propose(self, agreement: Agreement, *, always: bool = False) -> None:
        missing = self._team.missing
        self._team.call_roll()
        always = always or missing != self._team.missing  # a late rank has yet to learn the lineage
        snapshot = self._latest
        elapsed, cut, window = self.elapsed, self.counters.cut, agreement.fitting_window
        if snapshot is self._offered:
            snapshot = None
        if self._team.missing:  # a rank that never hears of a change must not be left behind
            snapshot, elapsed, cut, window = None, self.progress.elapsed, self.progress.cut, agreement.window
        timed = self.steering.timed and not self._team.missing
        cuts = cut < self.progress.cut and not self._replaying(self.last[0] + 1)
        if always or snapshot or timed or cuts or window != agreement.window:
            self._offered = snapshot or self._offered
            agreement.propose(Proposal(self.lineage or "", self._token, window, elapsed, cut, snapshot))

    def _adopt(self, snapshot: Snapshot, step: int) -> bool:
        self.lineage, self.shown_name, self._lines = snapshot.lineage, snapshot.name, snapshot.lines
        if self.leads:
            for warning in snapshot.warnings:
                log.warning("%s", warning)
        self.steering.adopt(snapshot.overrides, snapshot.revision, step)
        return True

    def _move_on(self, step: int, elapsed: float, cut: float) -> None:
        self.progress.elapsed = elapsed
        if not self._replaying(step):
            self.progress.cut = min(self.progress.cut, cut)

    def _replaying(self, step: int) -> bool:
        return self._options.replay is not None and step < self._options.replay.steps

    def _replay_until(self, step: int) -> bool:
        due = bool(self._replay) and self._replay[0].step <= step
        while self._replay and self._replay[0].step <= step:
            change = self._replay.popleft()
            self.steering.replay(change.put, change.drop)
            if change.cut is not None:
                self.progress.cut = change.cut
        return due

    def _unsent(self) -> tuple[Change, ...]:
        return _after(self.ledger.unsent, self.link.saved if self.link else None)


def _after(changes: tuple[Change, ...], last: str | None) -> tuple[Change, ...]:
    return changes[next((index + 1 for index, change in enumerate(changes) if change.id == last), 0) :]


def _finite(rates: list[float]) -> tuple[float, ...]:
    """JSON has no NaN, and a user's scheduler may produce one."""
    return tuple(rate if math.isfinite(rate) else 0.0 for rate in rates)
