"""What happens around each update. A routine one costs a few comparisons and a pass over the groups.

With a chain, lrd owns the rates and leaves them visible. With none, it swaps an override in for the update
and the user's rates back after it, since most schedulers compute the next rate from the last one.
"""

import math
import weakref
from collections.abc import Callable
from itertools import repeat
from operator import itemgetter
from typing import Any

import torch

from lrd._steering.plan import Plan
from lrd._text import rate_text
from lrd_client._run.session import Session
from lrd_client._torch.optimizers import is_fake_step, step_depth, uncompiled
from lrd_client._torch.rates import FOREIGN_WRITER, Groups, Swap, TensorRates, checked_rates, give_own_tensors
from lrd_client._torch.readback import is_capturing

_rate_of = itemgetter("lr")
_WRITTEN_MID_STEP = (
    "something wrote the optimizer's lr while an override was swapped in. The update may not have used the "
    "override, and your own rate may now derive from it. Write the rate between calls of step()."
)
_ADDED_GROUP = (
    "a new group's base rate is {rate}, beside a peak of {peak}. If that was read from another group, it "
    "holds the schedule and any override for good. Give the new group an initial_lr to choose its base."
)
_SHARED_TENSOR = (
    "groups share one lr tensor, so a captured CUDA graph gives them all the first one's rate. "
    "Give each group its own tensor before the capture, or do without --group."
)


class _Tripwire(dict[str, Any]):
    """The keywords of a swapped `step()`. A step that raises skips the post-hook, but it lets go of these,
    and a weak reference then takes the override out, before the user's next `scheduler.step()`."""

    __slots__ = ("__weakref__",)


class Stepper:
    def __init__(self, stepped: Any, default_ratio: float | None) -> None:
        """`default_ratio` is for a group that is added with no rate, where the chain has its own peak."""
        self.paused = False
        self._tripwire: object = None  # never read, but a weak reference only calls back while it lives
        self._tripped = uncompiled(self._after_failed_step)
        self._optimizer = weakref.ref(stepped)
        self._default_ratio = default_ratio
        self._manual = False
        self._tensors = TensorRates()
        self._swap: Swap = []
        self._leave = uncompiled(self.swap_out)
        self._enter = uncompiled(self._apply_again)

    def begin(self, session: Session, groups: Groups) -> None:
        self.swap_out()
        self.session, self.step = session, session.last[0] + 1
        self._stretch_ends = 0
        self._plan: Plan = session.plan
        self._chained = self._plan.baseline.chained
        self._known = list(groups)
        self._armed = False  # between the pre-hook and the post-hook
        self._nested = False  # a subclass's step() called super().step()
        self._planned = False  # this update has a new plan, which the post-hook puts on record
        self._careful = False  # tensor rates or graph capture: no fast path
        self._lone = False  # one group, the common case, which needs no loop
        self._beneath: list[float] = []
        self._rates: list[float] = []
        self.start_over(groups)

    def start_over(self, groups: Groups = ()) -> None:
        """Assume nothing about the groups at the next update, but that the rates of `groups` stay."""
        self._groups = -1
        self._rate = math.nan
        rates = list(map(_rate_of, groups))
        self._written = rates if rates and all(type(rate) is float for rate in rates) else None
        self._calm_until: float = 0  # before this step, only the rates beneath can change
        self._tensors.forget()
        self.alert()

    def alert(self) -> None:
        """Make the next update look for news. Any thread may call it."""
        self._alerted = True

    def pre_hook(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        groups = optimizer.param_groups
        if (
            self._alerted
            or self._armed
            or self.step >= self._calm_until
            or len(groups) != self._groups
            or groups[-1] is not self._known[-1]
            or not groups[0]["lr"]
        ) and not self._admit(optimizer):
            return None
        self._armed = True
        if self._chained:
            self._overwrite(groups)
            if len(args) == 1 and not kwargs:
                return None
        elif self._plan.steers:
            self._tripwire = weakref.ref(kwargs := _Tripwire(kwargs), self._tripped)
            self._swap_in(groups)
        elif not self._planned:
            return None
        if len(args) > 1 and callable(args[1]):
            args = (args[0], self._around(args[1], optimizer), *args[2:])
        elif kwargs and callable(kwargs.get("closure")):
            kwargs["closure"] = self._around(kwargs["closure"], optimizer)
        return args, kwargs

    def post_hook(self, optimizer: Any, args: object = None, kwargs: object = None) -> None:
        if not self._armed or self._manual or (self._nested and step_depth(optimizer) > 1):
            return
        if self._swap:
            self.swap_out()
            self._tripwire = None
        elif not self._chained and not self._plan.steers:
            groups = optimizer.param_groups
            own = [groups[0]["lr"]] if len(groups) == 1 else list(map(_rate_of, groups))
            if self._careful or own != self._beneath:
                self._rates = self._beneath = self._as_floats(own, groups, exact=False)
        self._armed = self._nested = False
        session, step = self.session, self.step
        previous = session.last
        session.last = update = (step, self._beneath, self._rates)
        if step >= self._stretch_ends:
            self._stretch_ends = session.samples.end_stretch(update)
        self.step = step + 1
        if self._planned:
            self._planned = False
            session.finish(previous[2])

    def before_manual_step(self, optimizer: Any) -> None:
        """Until `after_manual_step`, the optimizer's own hooks stand aside."""
        self._manual = False
        if self._admit(optimizer):
            self._armed = self._manual = True
            self._apply(optimizer.param_groups)
            if self._tensors.has_spares and optimizer.param_groups[0].get("capturable"):
                self.session.warn(_SHARED_TENSOR)

    def after_manual_step(self, optimizer: Any) -> None:
        if self._manual:
            self._manual = False
            self.post_hook(optimizer)

    def swap_out(self) -> None:
        """A signal handler may save, or raise, at any line. So the record of a swap outlives the swap."""
        for group, theirs, written, fill in self._swap:
            if fill is not None:
                self._tensors.undo(theirs, fill)
            elif group["lr"] is written:
                group["lr"] = theirs
            elif group["lr"] is not theirs:
                self.session.warn(_WRITTEN_MID_STEP)
        self._swap = []

    def let_go(self, groups: Groups) -> None:
        """Leave no override in the groups, and keep none of them alive."""
        self.swap_out()
        if (scheduled := self._scheduled(groups)) is not None:
            TensorRates().overwrite(groups, scheduled)
        self._known = []

    def without_override(self, groups: Groups, copies: Groups) -> None:
        """Put the rates beneath the overrides into `copies` of the groups, for a save."""
        swapped = {id(group): (theirs, fill) for group, theirs, _, fill in self._swap}
        for group, copy in zip(groups, copies, strict=False):
            if id(group) in swapped:
                theirs, fill = swapped[id(group)]
                copy["lr"] = theirs if fill is None else torch.full_like(theirs, fill.own)
        for copy, rate in zip(copies, self._scheduled(groups) or (), strict=False):
            copy["lr"] = torch.full_like(copy["lr"], rate) if isinstance(copy["lr"], torch.Tensor) else rate

    def count_groups(self, groups: Groups) -> None:
        """Give each group that was added its ratio, from its own base rate."""
        baseline, known = self.session.steering.baseline, {}
        for group, ratio in zip(self._known, baseline.ratios, strict=False):
            known.update(dict.fromkeys(_marks(group), ratio))
        found = [next((known[mark] for mark in _marks(group) if mark in known), None) for group in groups]
        self._known = list(groups)
        if known and found != baseline.ratios:
            ratios = [self._ratio(g) if r is None else r for g, r in zip(groups, found, strict=True)]
            self.session.rebase(baseline.schedule.lr, ratios)
            self.start_over()

    def _ratio(self, added: dict[str, Any]) -> float:
        base, rate = self.session.steering.baseline.schedule.lr, checked_rates([added], "initial_lr")[0]
        defaults = getattr(self._optimizer(), "defaults", {})
        if (
            self._default_ratio is not None
            and "initial_lr" not in added
            and added["lr"] is defaults.get("lr")
        ):
            return self._default_ratio
        if self._chained and "initial_lr" not in added and self._rates != self._plan.baseline.spread(base):
            self.session.warn(_ADDED_GROUP.format(rate=rate_text(rate), peak=rate_text(base)))
        return rate / base if base else 1.0

    def _scheduled(self, groups: Groups) -> list[float] | None:
        """A chain's own rates, if it has left overridden ones in the groups."""
        _, scheduled, used = self.session.last
        overridden = self._chained and self.session.started and scheduled != used
        return scheduled if overridden and len(used) == len(groups) else None

    def _after_failed_step(self, _: object) -> None:
        if (optimizer := self._optimizer()) is None or not step_depth(optimizer):
            self.swap_out()

    def _admit(self, optimizer: Any) -> bool:
        """The slow path. False if this call of `step()` is not an update of its own."""
        if self.paused or self._manual:
            return False
        if self._armed:
            if step_depth(optimizer) > 1:
                self._nested = True
                return False
            self.swap_out()  # the last step raised
            self._armed = self._nested = False
        session, step, groups = self.session, self.step, optimizer.param_groups
        regrouped = len(groups) != self._groups or groups[-1] is not self._known[-1]
        if ((self._careful or regrouped) and is_capturing()) or (
            _is_zero(groups[0]["lr"]) and is_fake_step()
        ):
            return False
        self._alerted = False  # before looking, so that news arriving meanwhile is not missed
        if regrouped:
            self._survey(groups)
        if not session.started:
            session.start(self._own(groups))
        if session.poll(step) or regrouped or self._planned or step >= self._plan.until:
            self._make_plan(groups)
        self._calm_until = 0 if self._careful else min(self._plan.until, session.next_poll)
        return True

    def _survey(self, groups: Groups) -> None:
        self.count_groups(groups)
        session, self._groups = self.session, len(groups)
        self._careful = any(
            isinstance(group["lr"], torch.Tensor) or group.get("capturable") for group in groups
        )
        session.group_names = tuple(None if g.get("name") is None else str(g["name"])[:200] for g in groups)
        baseline = session.steering.baseline
        self._lone = baseline.ratios == [1.0]
        if self._chained:
            give_own_tensors(groups)
            highest = [baseline.schedule.peak * max(baseline.ratios)]
        else:
            planned = [group.get(key) for group in groups for key in ("initial_lr", "max_lr")]
            highest = [baseline.schedule.lr, *(float(rate) for rate in planned if hasattr(rate, "__float__"))]  # type: ignore[arg-type]
        session.peak = max(rate for rate in (session.peak, *highest) if rate < math.inf)

    def _own(self, groups: Groups) -> list[float]:
        if self._chained:
            baseline = self.session.steering.baseline
            return baseline.spread(baseline.schedule.rate(self.step))
        return self._as_floats([group["lr"] for group in groups], groups, exact=True)

    def _make_plan(self, groups: Groups) -> None:
        self._plan, self._planned = self.session.advance(self.step, self._own(groups)), True
        self._rate, self._beneath = math.nan, []

    def _as_floats(self, own: list[Any], groups: Groups, *, exact: bool) -> list[float]:
        """The user's rates, which also count towards the run's peak."""
        if self._lone and type(rate := own[0]) is float and rate <= self.session.peak:
            return own
        if self._careful:
            own = self._tensors.read(groups, exact=exact)
        elif type(sum(own)) is not float:
            if any(isinstance(rate, torch.Tensor) for rate in own):
                self._careful, self._calm_until = True, 0
            own = self._tensors.read(groups, exact=True)
        if self.session.peak < (fastest := max(own)) < math.inf:
            self.session.peak = fastest
        return own

    def _overwrite(self, groups: Groups) -> None:
        plan, written = self._plan, self._written
        rate = plan.rule(self.step)
        if rate != self._rate or plan.moves:
            self._rate = rate
            self._beneath = beneath = [rate] if self._lone else plan.baseline.spread(rate)
            self._rates = plan.rates(self.step, beneath) if plan.steers else beneath
        self._written = rates = self._rates
        if self._careful:
            foreign = self._tensors.overwrite(groups, rates)
        elif self._lone:
            foreign = [groups[0]["lr"]] != written
            groups[0]["lr"] = rates[0]
        elif (foreign := list(map(_rate_of, groups)) != written) or rates is not written:
            for group, rate in zip(groups, rates):  # noqa: B905 (equal by construction; strict is slower)
                group["lr"] = rate
        if foreign and written is not None:
            self.session.warn(FOREIGN_WRITER)

    def _swap_in(self, groups: Groups) -> None:
        theirs = [groups[0]["lr"]] if self._lone else list(map(_rate_of, groups))
        if self._careful or self._plan.moves or theirs != self._beneath:
            self._beneath = self._as_floats(theirs, groups, exact=True)
            self._rates = self._plan.rates(self.step, self._beneath)
        if self._careful:
            self._swap = self._tensors.swap_in(groups, self._beneath, self._rates)
        elif self._lone:
            self._swap = [(groups[0], theirs[0], rate := self._rates[0], None)]
            groups[0]["lr"] = rate
        else:
            self._swap = list(zip(groups, theirs, self._rates, repeat(None)))
            for group, _, rate, _ in self._swap:
                group["lr"] = rate

    def _apply(self, groups: Groups) -> None:
        if self._chained:
            self._overwrite(groups)
        elif self._plan.steers:
            self._swap_in(groups)

    def _around(self, closure: Callable[..., Any], optimizer: Any) -> Callable[..., Any]:
        """The closure is the user's code, as Lightning's `training_step` is: it sees and sets their rates."""

        def steered_closure(*args: Any, **kwargs: Any) -> Any:
            self._leave()
            loss = closure(*args, **kwargs)
            self._enter(optimizer)
            return loss

        return steered_closure

    def _apply_again(self, optimizer: Any) -> None:
        if self._armed:
            groups = optimizer.param_groups
            if len(groups) != self._groups:
                self._survey(groups)
                self._planned = True
            if self._planned:
                self._make_plan(groups)
            self._apply(groups)


def _marks(group: dict[str, Any]) -> list[int]:
    """A group is the same if its dict is, or its first parameter: frameworks replace one or the other."""
    return [id(group), *map(id, group["params"][:1])]


def _is_zero(rate: Any) -> bool:
    return (not isinstance(rate, torch.Tensor) or rate.is_cpu) and not rate
