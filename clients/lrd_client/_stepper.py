"""What happens around each update. A routine one costs a few comparisons and a pass over the groups.

With a chain, lrd owns the rates and leaves them visible. With none, it swaps an override in for the update
and the user's rates back after it, since most schedulers compute the next rate from the last one.
"""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch

from lrd.chain._steering_plan import Plan
from lrd_client._optimizer import is_fake_step, step_depth, uncompiled
from lrd_client._rates import Groups, Swap, TensorRates, checked_rates, give_own_tensors
from lrd_client._readback import is_capturing
from lrd_client._session import Session

_rate_of = itemgetter("lr")
_FOREIGN_WRITER = (
    "something else writes the optimizer's lr, and the chain overrules it. "
    "Remove that scheduler, or call attach() without a chain to keep it."
)
_SHARED_TENSOR = (
    "groups share one lr tensor, so a captured CUDA graph gives them all the first one's rate. "
    "Give each group its own tensor before the capture, or do without --group."
)


class _Tripwire(dict[str, Any]):
    """The keywords of a swapped `step()`. A step that raises skips the post-hook, but it lets go of these,
    in time to keep the override from the user's next `scheduler.step()`."""

    __slots__ = ("optimizer", "stepper")
    optimizer: Any
    stepper: "Stepper"

    def __del__(self) -> None:
        if self.stepper.tripwire == id(self) and not step_depth(self.optimizer):
            self.stepper.swap_out()


class Stepper:
    def __init__(self) -> None:
        self.paused = False
        self.tripwire = 0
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
        self._chained = self._plan.ground.chained
        self._group_ids = [id(group) for group in groups]
        self._armed = False  # between the pre-hook and the post-hook
        self._nested = False  # a subclass's step() called super().step()
        self._planned = False  # this update has a new plan, which the post-hook puts on record
        self._careful = False  # tensor rates or graph capture: no fast path
        self._lone = False  # one group, the common case, which needs no loop
        self._beneath: list[float] = []
        self._rates: list[float] = []
        self.start_over()

    def start_over(self) -> None:
        """Assume nothing about the groups at the next update."""
        self._groups = -1
        self._rate = math.nan
        self._written: list[float] | None = None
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
            or not groups[0]["lr"]
        ) and not self._admit(optimizer):
            return None
        self._armed = True
        if self._chained:
            self._overwrite(groups)
            if len(args) == 1 and not kwargs:
                return None
        elif self._plan.steers:
            self._swap_in(groups)
            kwargs = tripwire = _Tripwire(kwargs)
            tripwire.stepper, tripwire.optimizer, self.tripwire = self, optimizer, id(tripwire)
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
        self._armed = self._nested = False
        if self._swap:
            self.tripwire = 0
            self.swap_out()
        elif not self._chained and not self._plan.steers:
            groups = optimizer.param_groups
            own = [groups[0]["lr"]] if len(groups) == 1 else list(map(_rate_of, groups))
            if self._careful or own != self._beneath:
                self._rates = self._beneath = self._as_floats(own, groups, exact=False)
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
        swap, self._swap = self._swap, []
        for group, theirs, written, fill in swap:
            if fill is not None:
                self._tensors.undo(theirs, fill)
            elif group["lr"] is written:  # else the user has written a rate since
                group["lr"] = theirs

    def without_swap(self, groups: Groups, copies: Groups) -> None:
        """Put the user's rates into `copies` of the groups, for a save in the middle of a step."""
        swapped = {id(group): (theirs, fill) for group, theirs, _, fill in self._swap}
        for group, copy in zip(groups, copies, strict=False):
            if id(group) in swapped:
                theirs, fill = swapped[id(group)]
                copy["lr"] = theirs if fill is None else torch.full_like(theirs, fill.own)

    def count_groups(self, groups: Groups) -> None:
        """Give each group that was added its ratio, from its own base rate."""
        ground = self.session.steering.ground
        if len(groups) != len(ground.ratios):
            known, base = dict(zip(self._group_ids, ground.ratios, strict=False)), ground.schedule.lr
            ratios = [
                known[id(group)]
                if id(group) in known
                else (checked_rates([group], "initial_lr")[0] / base if base else 1.0)
                for group in groups
            ]
            self.session.rebase(base, ratios)
            self.start_over()
        self._group_ids = [id(group) for group in groups]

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
        regrouped = len(groups) != self._groups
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
        self._calm_until = 0 if self._careful else min(self._plan.until, session.next_errand)
        return True

    def _survey(self, groups: Groups) -> None:
        self.count_groups(groups)
        session, self._groups = self.session, len(groups)
        self._careful = any(
            isinstance(group["lr"], torch.Tensor) or group.get("capturable") for group in groups
        )
        session.group_names = tuple(None if g.get("name") is None else str(g["name"])[:200] for g in groups)
        ground = session.steering.ground
        self._lone = ground.ratios == [1.0]
        if self._chained:
            give_own_tensors(groups)
            highest = [ground.schedule.peak * max(ground.ratios)]
        else:
            planned = [group.get(key) for group in groups for key in ("initial_lr", "max_lr")]
            highest = [ground.schedule.lr, *(float(rate) for rate in planned if hasattr(rate, "__float__"))]  # type: ignore[arg-type]
        session.peak = max(rate for rate in (session.peak, *highest) if rate < math.inf)

    def _own(self, groups: Groups) -> list[float]:
        if self._chained:
            ground = self.session.steering.ground
            return ground.spread(ground.schedule.rate(self.step))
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
            self._beneath = beneath = [rate] if self._lone else plan.ground.spread(rate)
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
            self.session.warn(_FOREIGN_WRITER)

    def _swap_in(self, groups: Groups) -> None:
        theirs = [groups[0]["lr"]] if self._lone else list(map(_rate_of, groups))
        if self._careful or self._plan.moves or theirs != self._beneath:
            self._beneath = self._as_floats(theirs, groups, exact=True)
            self._rates = self._plan.rates(self.step, self._beneath)
        if self._careful:
            self._swap = self._tensors.swap_in(groups, self._beneath, self._rates)
        elif self._lone:
            groups[0]["lr"] = rate = self._rates[0]
            self._swap = [(groups[0], theirs[0], rate, None)]
        else:
            swap = self._swap = []
            for group, own, rate in zip(groups, theirs, self._rates):  # noqa: B905
                group["lr"] = rate
                swap.append((group, own, rate, None))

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


def _is_zero(rate: Any) -> bool:
    return (not isinstance(rate, torch.Tensor) or rate.is_cpu) and not rate
