"""What: the groups of all of a run's optimizers, their rates beneath the overrides, and a writer for each."""

import math
from typing import Any

import torch

from lrd._steering.aims import Layout
from lrd._steering.plan import Plan
from lrd._text import rate_text
from lrd_client._run.session import Session
from lrd_client._step.groups import GroupTable, rate_of
from lrd_client._step.peak import WarmDown, planned_peak
from lrd_client._step.shares import Share, SharedPlan
from lrd_client._step.writers import Writer, writer_for
from lrd_client._torch.members import Members
from lrd_client._torch.rates import Groups, base_rates, checked_rates, give_own_tensors, highest_rate
from lrd_client._torch.tensor_rates import TensorRates

_ADDED_GROUP = (
    "a new group's base rate is {rate}, beside a peak of {peak}. If that was read from another group, it "
    "holds the schedule and any override for good. Give the new group an initial_lr to choose its base."
)


class Planner:
    """Prepares the updates that are not routine. Only the training thread uses it."""

    def __init__(self, members: Members, default_ratio: float | None) -> None:
        """`default_ratio` is for a group that is added with no rate, where the chain has its own peak."""
        self.tables = [GroupTable(member) for member in members]
        self.writers: list[Writer] = []
        self.shared: SharedPlan | None = None  # only for several optimizers
        self._members, self._default_ratio = members, default_ratio

    def begin(self, session: Session) -> None:
        self.lift()
        self._session, self._warm_down = session, WarmDown()
        self.is_new = False  # the plan has yet to go on record
        for table in self.tables:
            table.known = list(table.member.saved_groups)
            table.start_over(table.known)
        self._place_tables()
        self._use(session.standing.plan)

    @property
    def careful(self) -> bool:
        return any(table.careful for table in self.tables)

    @property
    def layout(self) -> Layout:
        names = tuple(name for table in self.tables for name in table.names)
        return Layout(
            names, tuple(name for table in self.tables if (name := table.member.name) for _ in table.known)
        )

    def prepare(self, step: int) -> None:
        """Bring the plan and the writers up to `step`."""
        session, regrouped = self._session, any(table.regrouped for table in self.tables)
        if regrouped:
            self._survey()
        if not session.started:
            beneath = self._beneath(step)
            self._warm_down.begin(beneath, self._stepped_groups, session)
            session.start(beneath, max(base_rates(self._stepped_groups)))
        self._warm_down.check(self._stepped_groups, session)
        if session.poll(step) or regrouped or self.is_new or step >= self.plan.until:
            self._replan(step)
        if self.shared is not None:
            self.shared.open(self._shared_beneath(step))

    def next_look(self, step: int) -> float:
        """The first step that cannot be routine, unless news comes sooner."""
        if self.shared is not None or self.tables[0].careful or self._session.knobs.turns_each_update:
            return 0
        return min(self.plan.until, self._session.next_poll, self._warm_down.next_look(step))

    def revise(self, step: int) -> None:
        """In the middle of a step, the script may have changed rates or groups."""
        regrouped = any(table.regrouped for table in self.tables)
        if regrouped:
            self._survey()
        if regrouped or (self.is_new and self.shared is None):
            self._replan(step)
            if self.shared is not None:
                self.shared.open(self._shared_beneath(step))

    def gathered(self, step: int) -> tuple[list[float], list[float]]:
        """The rates beneath and the rates used, in the step that has just ended."""
        if self.shared is None:
            return self.writers[0].beneath, self.writers[0].rates
        beneath, rates = list(self.shared.beneath), list(self.shared.rates(step))
        for table, writer in zip(self.tables, self.writers, strict=True):
            if writer.used_at == step:  # else it was skipped
                beneath[table.place], rates[table.place] = writer.beneath, writer.rates
        return beneath, rates

    def lift(self) -> None:
        for writer in self.writers:
            writer.lift()

    def let_go(self) -> None:
        """Leave no override in the groups, and keep none of them alive."""
        self.lift()
        self._session.knobs.let_go()
        for table in self.tables:
            if (beneath := self._chains_own(table)) is not None:
                TensorRates().overwrite(table.member.saved_groups, beneath)
            table.known = []

    def without_override(self, index: int, copies: Groups) -> None:
        """Put the rates beneath the overrides into `copies` of one optimizer's groups, for a save."""
        self.writers[index].hide(self.tables[index].member.saved_groups, copies)
        for copy, rate in zip(copies, self._chains_own(self.tables[index]) or (), strict=False):
            copy["lr"] = torch.full_like(copy["lr"], rate) if isinstance(copy["lr"], torch.Tensor) else rate

    def count_groups(self, *, stepping: bool = False) -> bool:
        """Give each group that was added its ratio, from its own base rate. True if the ratios changed."""
        baseline, ratios = self._session.baseline, []
        if not all(
            table.known and table.member.saved_groups for table in self.tables
        ):  # closed, or collected
            return False
        for table in self.tables:
            groups = table.member.stepped_groups if stepping else table.member.saved_groups
            found = table.match(groups, baseline.ratios[table.place])
            ratios += [self._ratio(table, g) if r is None else r for g, r in zip(groups, found, strict=True)]
        self._place_tables()
        if changed := ratios != baseline.ratios:
            self._session.rebase(baseline.schedule.lr, ratios)
            for table in self.tables:
                table.start_over()
        return changed

    @property
    def _stepped_groups(self) -> Groups:
        return [group for table in self.tables for group in table.known]

    def _place_tables(self) -> None:
        first = 0
        for table in self.tables:
            table.place = slice(first, first := first + len(table.known))

    def _ratio(self, table: GroupTable, added: dict[str, Any]) -> float:
        baseline, rate = self._session.baseline, checked_rates([added], "initial_lr")[0]
        base, defaults = baseline.schedule.lr, getattr(table.member.stepped(), "defaults", {})
        if "initial_lr" not in added:
            if self._default_ratio is not None and added["lr"] is defaults.get("lr"):
                return self._default_ratio
            used = self._session.board.last[2] if self._session.started else []
            if baseline.chained and used != baseline.spread(base):
                self._session.warn(_ADDED_GROUP.format(rate=rate_text(rate), peak=rate_text(base)))
        return rate / base if base else 1.0

    def _chains_own(self, table: GroupTable) -> list[float] | None:
        """A chain's own rates, if it has left overridden ones in the groups."""
        _, beneath, used = self._session.board.last
        overridden = self.plan.baseline.chained and self._session.started and beneath != used
        fits = len(used) == len(self._members.param_groups) == self.tables[-1].place.stop
        return beneath[table.place] if overridden and fits else None

    def _survey(self) -> None:
        self.count_groups(stepping=True)
        session, groups = self._session, self._stepped_groups
        for table in self.tables:
            table.survey()
        session.knobs.in_groups.survey()
        if session.baseline.chained:
            give_own_tensors(groups)
        session.raise_peak(planned_peak(session.baseline, groups))
        session.describe(self.layout, highest_rate(groups))

    def _beneath(self, step: int, *, exact: bool = True) -> list[float]:
        """The rates that this update would have with no override."""
        if (baseline := self._session.baseline).chained:
            return baseline.chain_rates(step)
        rates: list[float] = []
        for table in self.tables:
            rates += table.floats(list(map(rate_of, table.known)), table.known, exact=exact)
        if self._session.standing.peak < (fastest := max(rates)) < math.inf:
            self._session.raise_peak(fastest)
        return rates

    def _shared_beneath(self, step: int) -> list[float]:
        plan = self.plan
        if plan.baseline.chained:
            return plan.spread(step, plan.rule(step))
        return self._beneath(step, exact=plan.steers and not (self.careful and plan.factors(step)))

    def _replan(self, step: int) -> None:
        self._use(self._session.plan(step, self._beneath(step)))
        self.is_new = True

    def _use(self, plan: Plan) -> None:
        self.plan, self.shared = plan, SharedPlan(plan) if len(self.tables) > 1 else None
        self.writers = [
            writer_for(Share(self.shared, table.place) if self.shared else plan, table, self._session)
            for table in self.tables
        ]
