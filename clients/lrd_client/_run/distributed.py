"""Deciding for several ranks at once."""

import dataclasses
import math
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec.json import decode, encode
from msgspec.structs import replace

from lrd._records.checkpoint import SavedState
from lrd._steering.plan import Baseline
from lrd._text import quoted
from lrd_client._ranks.agreement import UNEVEN, Agreement
from lrd_client._ranks.barrier import StoreGroup
from lrd_client._ranks.group import RankGroup
from lrd_client._run.deciders import Decision, GuardReference, LocalDecider, LocalView, RankRate
from lrd_client._run.options import Options

_OBSTACLE = "obstacle"
_NOTES_SECONDS = 1.0
_GATHER_SECONDS = 2.0  # a rank that has run out of input never answers
_GATHER_INTERVALS = 2


class DistributedDecider:
    """The decider of one rank among several. Rank 0 proposes, and all read the verdict once an interval.

    Where the ranks' rates differ, a change is preceded by a gather of them. If the store goes away, as when
    the rank that hosts it has finished, each rank trains on with what it holds. The training thread uses it.
    """

    def __init__(
        self,
        local_view: LocalView,
        measure: Callable[[], tuple[RankRate, list[float]]],
        warn: Callable[[str], None],
        ranks: RankGroup,
        step: int,
    ) -> None:
        """`measure` gives this rank's rate and its groups' ratios. This waits briefly for the other ranks."""
        self.next_poll: float = step
        self.rank_lr_ratio = 1.0
        self._own = LocalDecider(local_view)
        self._measure = measure
        self._warn = warn
        self._ranks = ranks
        self._in_force = local_view()
        self._rank_rate = measure()[0]  # the one that this rank gave in the last gather
        self._agreement = Agreement(ranks, step, encode(self._rank_rate))
        self._store_group = StoreGroup(self._agreement, ranks.rank, ranks.size)
        self._cut_off = False
        self._syncs_due = 0  # at the first update after a pause
        # Only rank 0 uses the rest.
        self._fastest: RankRate | None = None
        self._uneven = False
        self._gather = 0  # the number of the last one
        self._gather_began = 0, 0.0  # the intervals since then, and when
        self._gathering = False
        self._obstacle: tuple[str, str] | None = None
        self._notes_read = 0.0
        self._guarded(self._agreement.await_start)

    @property
    def missing_ranks(self) -> tuple[int, ...]:
        return tuple(range(1, self._ranks.size)) if self._cut_off else self._agreement.missing

    @property
    def store_group(self) -> StoreGroup | None:
        return None if self._agreement.is_destroyed else self._store_group

    def poll_soon(self, step: int) -> None:
        self.next_poll = step
        self._syncs_due = self._agreement.longest_delay
        self._guarded(lambda: self._propose(after_pause=True))

    def open(self, in_force: Decision, *, has_news: bool) -> None:
        """Rank 0's first proposal, which the others wait for. `in_force` is what all began with.

        `has_news` says that the daemon's overrides differ from the checkpoint's.
        """
        self._in_force = in_force
        if has_news:
            self._guarded(self._agreement.await_late_ranks)
        self._guarded(lambda: self._propose(first=True))

    def poll(self, step: int) -> Decision | None:
        """A new decision that holds from `step` on, if any. More may follow while `next_poll` is `step`."""
        if self._agreement.is_destroyed:
            self.next_poll = math.inf
            return self._own.poll(step)
        if self._cut_off:
            decision = replace(self._own.news(), override_set=None, calls=(), cut=self._in_force.cut)
            self.next_poll = step + 1 if decision.timed else math.inf
            return decision
        earlier = self._in_force
        self._guarded(lambda: self._sync(step))
        return None if self._in_force is earlier else self._in_force

    def leave(self) -> None:
        with suppress(RuntimeError):
            if not self._cut_off:
                self._agreement.leave()

    def _guarded(self, use_store: Callable[[], object]) -> None:
        try:
            if not self._cut_off:
                use_store()
        except RuntimeError as error:
            self._cut_off = True
            self._warn(
                f"torch.distributed's store is gone ({quoted(str(error))}), as it is once the rank that "
                "hosts it has finished. Training goes on with the overrides in force, and takes no more."
            )

    def _sync(self, step: int) -> None:
        agreement = self._agreement
        self._propose()
        if step < self.next_poll:
            return
        rank_rate = self._measure()[0]
        if (obstacle := self._own.news().obstacle) and self._ranks.rank != 0:
            agreement.tell(_OBSTACLE, encode([f"on rank {self._ranks.rank}, {obstacle[0]}", obstacle[1]]))
        if (data := agreement.sync(b"%.9g" % rank_rate.rate)) is not None:
            decision = self._in_force = decode(data, type=Decision)
            if decision.fastest is not None:
                self.rank_lr_ratio = _rank_lr_ratio(self._rank_rate, decision.fastest)
            if decision.gather is not None:
                self._rank_rate = rank_rate
                agreement.post_rate(decision.gather, encode(rank_rate))
        self._syncs_due = max(0, self._syncs_due - 1)
        self.next_poll = step if self._syncs_due else step + agreement.sync_interval
        self._gather_began = self._gather_began[0] + 1, self._gather_began[1]
        self._propose()

    def _propose(self, *, first: bool = False, after_pause: bool = False) -> None:
        agreement, in_force = self._agreement, self._in_force
        if not (agreement.may_propose or (after_pause and self._ranks.rank == 0)):
            return
        fastest = None
        if always := agreement.check_missing() or first:  # a rank that came late has yet to learn the lineage
            fastest = self._fastest_of(agreement.rank_rates)
        decision = self._own.news()
        if agreement.missing:  # a rank that never hears of a change must not be left behind
            decision = replace(
                decision, override_set=None, calls=(), timed=False, elapsed=in_force.elapsed, cut=in_force.cut
            )
        if decision.override_set or decision.calls or time.monotonic() > self._notes_read + _NOTES_SECONDS:
            self._read_notes()
        if (decision.override_set or decision.calls) and self._uneven and not always:
            decision = self._after_gather(decision)
        decision = replace(
            decision, fastest=decision.fastest or fastest, obstacle=decision.obstacle or self._obstacle
        )
        changes = decision.override_set or decision.calls or decision.asked
        news = changes or decision.gather or decision.obstacle != in_force.obstacle
        if always or news or decision.timed or decision.cut < in_force.cut or agreement.resizes:
            decision = replace(decision, guard_reference=self._guard_reference())
            agreement.propose(encode(self._own.pass_on(decision)))

    def _after_gather(self, decision: Decision) -> Decision:
        """`decision`, with its changes held back until the ranks have said how fast they are now."""
        if not self._gathering:
            self._gathering = True
            self._gather = self._gather + 1
            self._gather_began = (0, time.monotonic())
            return replace(decision, override_set=None, calls=(), gather=self._gather)
        intervals, asked = self._gather_began
        rank_rates = self._agreement.collect_rates(self._gather)
        is_early = intervals <= _GATHER_INTERVALS or time.monotonic() < asked + _GATHER_SECONDS
        if rank_rates is None and is_early:
            return replace(decision, override_set=None, calls=())
        self._gathering = False
        return replace(decision, fastest=None if rank_rates is None else self._fastest_of(rank_rates))

    def _fastest_of(self, others: list[bytes]) -> RankRate:
        rank_rates = {self._rank_rate, *(decode(rank_rate, type=RankRate) for rank_rate in others)}
        self._uneven = self._uneven or len(rank_rates) > 1
        self._fastest = RankRate(*map(max, zip(*map(msgspec.structs.astuple, rank_rates), strict=True)))
        return self._fastest

    def _read_notes(self) -> None:
        self._notes_read = time.monotonic()
        self._uneven = self._uneven or self._agreement.note(UNEVEN) is not None
        if self._obstacle is None and (note := self._agreement.note(_OBSTACLE)):
            self._obstacle = decode(note, type=tuple[str, str])

    def _guard_reference(self) -> GuardReference:
        rank_rate, ratios = self._measure()
        peak = max(rank_rate.peak, self._fastest.peak if self._fastest and self._uneven else 0.0)
        rank_lr_ratio = _rank_lr_ratio(self._rank_rate, self._fastest) if self._fastest else 1.0
        return GuardReference(
            peak, ratios if rank_lr_ratio == 1 else [*(r / max(ratios) * rank_lr_ratio for r in ratios), 1.0]
        )


def with_rank_lr_ratio(
    baseline: Baseline, rank_lr_ratio: float, fastest: RankRate, first: SavedState, options: Options
) -> Baseline:
    """For a rank at `rank_lr_ratio` of the `fastest` rank's rate. A resumed chain is scaled already."""
    if not baseline.chained or first.lineage is not None:
        return dataclasses.replace(baseline, rank_lr_ratio=rank_lr_ratio)
    ratios = [ratio / max(baseline.ratios) * rank_lr_ratio for ratio in baseline.ratios]
    schedule = options.baseline(first.chain_lr or fastest.base, ratios, baseline.schedule.progress).schedule
    return dataclasses.replace(baseline, rank_lr_ratio=rank_lr_ratio, schedule=schedule, ratios=ratios)


def _rank_lr_ratio(own: RankRate, fastest: RankRate) -> float:
    """Rounded, so that it is the same at every step of a schedule that all ranks follow in proportion."""
    part, whole = (own.rate, fastest.rate) if own.rate else (own.base, fastest.base)
    return min(1.0, float(f"{part / whole:.12g}")) if whole else 1.0
