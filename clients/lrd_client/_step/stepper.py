"""When: whether a call of `step()` is an update, and whether that update is routine.

A routine update costs one test and a call of the plan's writer. All others go through `_admit`.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch

from lrd._text import rate_text
from lrd_client._run.session import Session
from lrd_client._step.groups import GroupTable, rate_of
from lrd_client._step.writers import Writer, writer_for
from lrd_client._torch.compiler import uncompiled
from lrd_client._torch.optimizers import is_fake_step, step_depth
from lrd_client._torch.rates import Groups, TensorRates, checked_rates, give_own_tensors
from lrd_client._torch.readback import is_capturing

_ADDED_GROUP = (
    "a new group's base rate is {rate}, beside a peak of {peak}. If that was read from another group, it "
    "holds the schedule and any override for good. Give the new group an initial_lr to choose its base."
)
_SHARED_TENSOR = (
    "groups share one lr tensor, so a captured CUDA graph gives them all the first one's rate. "
    "Give each group its own tensor before the capture, or do without --group."
)

# What is under way. Plain integers, as an Enum's members are slow to look up.
_NOTHING = 0
_STEP = 1  # between the pre-hook and the post-hook
_NESTED_STEP = 2  # a subclass's step() has called super().step(), which runs the hooks again
_MANUAL_STEP = 3  # between before_step() and after_step(), where the optimizer's own hooks stand aside


class _Tripwire(dict[str, Any]):
    """The keywords of a swapped `step()`. A step that raises skips the post-hook, but it lets go of these,
    and a weak reference then takes the override out, before the user's next `scheduler.step()`."""

    __slots__ = ("__weakref__",)


class Stepper:
    """Counts one optimizer's updates, and gives each its rates.

    Only the training thread uses it, but for `alert`.
    """

    def __init__(self, stepped: Any, default_ratio: float | None) -> None:
        """`default_ratio` is for a group that is added with no rate, where the chain has its own peak."""
        self.paused = False
        self._table = GroupTable(stepped)
        self._default_ratio = default_ratio
        self._tripwire: object = None  # never read, but a weak reference only calls back while it lives
        self._tripped = uncompiled(self._after_failed_step)
        self._leave = uncompiled(self.lift)
        self._enter = uncompiled(self._write_again)
        self._under_way = _NOTHING

    def begin(self, session: Session, groups: Groups) -> None:
        if hasattr(self, "session"):
            self.lift()
        self.session, self._board = session, session.board
        self.step = session.board.last[0] + 1
        self._stretch_ends = 0
        self._plan = session.standing.plan
        self._writer: Writer = writer_for(self._plan, self._table, session)
        self._planned = False  # this update has a new plan, which goes on record once the update is made
        self._under_way = _MANUAL_STEP if self._under_way == _MANUAL_STEP else _NOTHING
        self._table.known = list(groups)
        self.start_over(groups)

    def start_over(self, groups: Groups = ()) -> None:
        """Assume nothing about the groups at the next update, but that the rates of `groups` stay."""
        self._group_count = -1
        self._last_group: object = None
        self._table.start_over(groups)
        self.alert()

    def alert(self) -> None:
        """Make the next update look for news. Any thread may call it."""
        self._alerted = True
        self._routine_until: float = 0  # before this step, only the rates beneath can change

    def pre_hook(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        groups = optimizer.param_groups
        if (
            self._under_way
            or self.step >= self._routine_until
            or len(groups) != self._group_count
            or groups[-1] is not self._last_group
            or not groups[0]["lr"]  # a checkpoint's fake step has this rate
        ) and not self._admit(optimizer):
            return None
        self._under_way = _STEP
        writer = self._writer
        if writer.writes:
            if writer.swaps:
                self._tripwire = weakref.ref(kwargs := _Tripwire(kwargs), self._tripped)
                writer.write(self.step, groups)
            else:
                writer.write(self.step, groups)
                if len(args) == 1 and not kwargs:
                    return None
        elif not self._planned:
            return None
        if len(args) > 1 and callable(args[1]):
            args = (args[0], self._around(args[1], optimizer), *args[2:])
        elif kwargs and callable(kwargs.get("closure")):
            kwargs["closure"] = self._around(kwargs["closure"], optimizer)
        return args, kwargs

    def post_hook(self, optimizer: Any, args: object = None, kwargs: object = None) -> None:
        if self._under_way != _STEP and (self._under_way != _NESTED_STEP or step_depth(optimizer) > 1):
            return
        writer = self._writer
        if writer.finishes:
            writer.finish(optimizer)
            self._tripwire = None
        self._under_way = _NOTHING
        board, step = self._board, self.step
        previous = board.last
        board.last = update = (step, writer.beneath, writer.rates)
        if step >= self._stretch_ends:
            self._stretch_ends = board.samples.end_stretch(update)
        self.step = step + 1
        if self._planned:
            self._planned = False
            self.session.commit(previous[2])

    def before_manual_step(self, optimizer: Any) -> None:
        if self._under_way == _MANUAL_STEP:
            self._under_way = _STEP  # the last one never got its after_step(), so it counts as failed
        if self._admit(optimizer):
            self._under_way = _MANUAL_STEP
            self._writer.write(self.step, optimizer.param_groups)
            if self._table.tensors.has_spares and optimizer.param_groups[0].get("capturable"):
                self.session.warn(_SHARED_TENSOR)

    def after_manual_step(self, optimizer: Any) -> None:
        if self._under_way == _MANUAL_STEP:
            self._under_way = _STEP
            self.post_hook(optimizer)

    def lift(self) -> None:
        """Put the user's own rates back, if an override is swapped in."""
        self._writer.lift()

    def let_go(self, groups: Groups) -> None:
        """Leave no override in the groups, and keep none of them alive."""
        self.lift()
        if (beneath := self._chains_own(groups)) is not None:
            TensorRates().overwrite(groups, beneath)
        self._table.known, self._last_group = [], None

    def without_override(self, groups: Groups, copies: Groups) -> None:
        """Put the rates beneath the overrides into `copies` of the groups, for a save."""
        self._writer.hide(groups, copies)
        for copy, rate in zip(copies, self._chains_own(groups) or (), strict=False):
            copy["lr"] = torch.full_like(copy["lr"], rate) if isinstance(copy["lr"], torch.Tensor) else rate

    def count_groups(self, groups: Groups) -> None:
        """Give each group that was added its ratio, from its own base rate."""
        baseline, had_groups = self.session.baseline, bool(self._table.known)
        found = self._table.match(groups, baseline.ratios)
        if had_groups and found != baseline.ratios:
            ratios = [self._ratio(g) if r is None else r for g, r in zip(groups, found, strict=True)]
            self.session.rebase(baseline.schedule.lr, ratios)
            self.start_over()

    def _ratio(self, added: dict[str, Any]) -> float:
        base, rate = self.session.baseline.schedule.lr, checked_rates([added], "initial_lr")[0]
        defaults = getattr(self._table.optimizer(), "defaults", {})
        if "initial_lr" not in added:
            if self._default_ratio is not None and added["lr"] is defaults.get("lr"):
                return self._default_ratio
            if self._plan.baseline.chained and self._writer.rates != self._plan.baseline.spread(base):
                self.session.warn(_ADDED_GROUP.format(rate=rate_text(rate), peak=rate_text(base)))
        return rate / base if base else 1.0

    def _chains_own(self, groups: Groups) -> list[float] | None:
        """A chain's own rates, if it has left overridden ones in the groups."""
        _, beneath, used = self._board.last
        overridden = self._plan.baseline.chained and self.session.started and beneath != used
        return beneath if overridden and len(used) == len(groups) else None

    def _after_failed_step(self, _: object) -> None:
        if (optimizer := self._table.optimizer()) is None or not step_depth(optimizer):
            self.lift()

    def _admit(self, optimizer: Any) -> bool:
        """Prepare an update that is not routine. False if this call of `step()` is no update of its own."""
        if self.paused or self._under_way == _MANUAL_STEP:
            return False
        if self._under_way:
            if step_depth(optimizer) > 1:
                self._under_way = _NESTED_STEP
                return False
            self.lift()  # the last step raised
            self._under_way = _NOTHING
        session, step, groups = self.session, self.step, optimizer.param_groups
        regrouped = len(groups) != self._group_count or groups[-1] is not self._last_group
        if (self._table.careful or regrouped) and is_capturing():
            return False
        if _is_zero(groups[0]["lr"]) and is_fake_step():
            return False
        self._alerted = False  # before looking, so that news arriving meanwhile is not missed
        if regrouped:
            self._survey(groups)
        if not session.started:
            session.start(self._beneath(groups))
        if session.poll(step) or regrouped or self._planned or step >= self._plan.until:
            self._make_plan(groups)
        self._routine_until = 0 if self._table.careful else min(self._plan.until, session.next_poll)
        if self._alerted:
            self._routine_until = 0
        return True

    def _survey(self, groups: Groups) -> None:
        self.count_groups(groups)
        self._table.survey()
        self._group_count, self._last_group = len(groups), groups[-1]
        baseline = self.session.baseline
        if baseline.chained:
            give_own_tensors(groups)
            highest = [baseline.schedule.peak * max(baseline.ratios)]
        else:
            planned = [group.get(key) for group in groups for key in ("initial_lr", "max_lr")]
            highest = [baseline.schedule.lr, *(float(rate) for rate in planned if hasattr(rate, "__float__"))]  # type: ignore[arg-type]
        self._raise_peak(highest)
        self.session.publish(group_names=tuple(self._table.names))

    def _raise_peak(self, rates: list[float]) -> None:
        self.session.publish(
            peak=max(rate for rate in (self.session.standing.peak, *rates) if rate < math.inf)
        )

    def _beneath(self, groups: Groups) -> list[float]:
        """The rates that this update would have with no override."""
        if (baseline := self.session.baseline).chained:
            return baseline.spread(baseline.schedule.rate(self.step))
        rates = self._table.floats(list(map(rate_of, groups)), groups, exact=True)
        self._raise_peak(rates)
        return rates

    def _make_plan(self, groups: Groups) -> None:
        self._plan, self._planned = self.session.plan(self.step, self._beneath(groups)), True
        self._writer = writer_for(self._plan, self._table, self.session)

    def _around(self, closure: Callable[..., Any], optimizer: Any) -> Callable[..., Any]:
        """The closure is the user's code, as Lightning's `training_step` is: it sees and sets their rates."""

        def steered_closure(*args: Any, **kwargs: Any) -> Any:
            self._leave()
            loss = closure(*args, **kwargs)
            self._enter(optimizer)
            return loss

        return steered_closure

    def _write_again(self, optimizer: Any) -> None:
        if self._under_way:
            groups = optimizer.param_groups
            if len(groups) != self._group_count:
                self._survey(groups)
                self._planned = True
            if self._planned:
                self._make_plan(groups)
            self._writer.write(self.step, groups)


def _is_zero(rate: Any) -> bool:
    return (not isinstance(rate, torch.Tensor) or rate.is_cpu) and not rate
