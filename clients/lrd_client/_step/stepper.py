"""When: whether a call of `step()` is an update, and whether that update is routine.

A routine update costs one test, a call of the plan's writer, and calls of any callback that takes every
update. Any other goes through `_admit`, which makes a new plan if need be, and asks which callbacks want it.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from lrd_client._callback import Callback, Callbacks, StepCall
from lrd_client._run.session import Session
from lrd_client._step.planner import Planner
from lrd_client._step.tracker import StepTracker
from lrd_client._torch.compiler import uncompiled
from lrd_client._torch.members import Members
from lrd_client._torch.optimizers import is_fake_step, step_depth
from lrd_client._torch.readback import is_capturing

# What is under way. Plain integers, as an Enum's members are slow to look up.
_NOTHING = 0
_ROUTINE = 1  # a call of step() that is a whole update, with nothing to note
_CALL = 2  # any other call of step()
_MANUAL = 3  # between before_step() and after_step(), where the optimizers' own hooks stand aside


class _Tripwire(dict[str, Any]):
    """The keywords of a swapped `step()`. A step that raises skips the post-hook, but it lets go of these,
    and a weak reference then takes the override out, before the user's next `scheduler.step()`."""

    __slots__ = ("__weakref__",)


class Stepper:
    """Counts a run's updates, and gives each its rates. Only the training thread uses it, but for `alert`."""

    # Without slots, CPython reads attributes more slowly once an object has about 30.
    __slots__ = (
        "_alerted", "_asking", "_awaits_gradients", "_by_parameter", "_call", "_callbacks", "_callbacks_from",
        "_called", "_due", "_enter", "_group_count", "_in_closure", "_indices", "_last_group", "_leave",
        "_manual_calls", "_members", "_nested", "_notice_load", "_plan_until", "_routine_until", "_session",
        "_shared_state", "_steady", "_stretch_ends", "_tripped", "_tripwire", "_under_way",
        "_update_has_begun", "_writer", "paused", "planner", "step", "tracker",
    )  # fmt: skip

    def __init__(
        self, members: Members, default_ratio: float | None, notice_load: Callable[[], None]
    ) -> None:
        """`notice_load` looks for a load that ran no hook. It may call `begin`."""
        self.paused = False
        self.planner = Planner(members, default_ratio)
        self._members, self._notice_load = members, notice_load
        self._indices = {id(member.stepped()): index for index, member in enumerate(members)}
        self.tracker = StepTracker(members)
        self._due: list[Callback] = []  # those that take part in the open step
        self._under_way = _NOTHING
        self._call = StepCall(0, 0)  # the one under way, if any callback is due
        self._awaits_gradients = self._update_has_begun = False
        self._nested = self._in_closure = self._called = self._by_parameter = False
        self._tripwire: object = None  # never read, but a weak reference only calls back while it lives
        self._tripped = uncompiled(self._after_failed_step)
        self._leave = uncompiled(self._before_closure)
        self._enter = uncompiled(self._after_closure)

    def begin(self, session: Session, callbacks: Callbacks) -> None:
        self._session = session
        self._shared_state = session.shared_state
        self._callbacks = callbacks
        self._asking = callbacks.defining("next_step")
        self._callbacks_from: float = 0  # the first step that any of them has asked for
        self._steady: list[Callback] = []  # they take every update
        self._due = []
        self.step = session.shared_state.last[0] + 1
        self._stretch_ends = 0
        self._under_way = _NOTHING
        self.tracker.end()
        self.planner.begin(session)
        self._writer = self.planner.writers[0]
        self._group_count = -1
        self._last_group: object = None
        self.alert()

    @property
    def is_in_step(self) -> bool:
        """Whether a call of `step()` that is part of an update is under way."""
        return self._under_way in (_ROUTINE, _CALL)

    def alert(self) -> None:
        """Make the next update look for news. Any thread may call it."""
        self._alerted = True
        self._plan_until: float = 0  # before this step, only the rates beneath can change
        self._routine_until: float = 0  # and before this one, only the `_steady` callbacks are due

    def pre_hook(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        groups = optimizer.param_groups
        if (
            self._under_way
            or self.step >= self._routine_until
            or len(groups) != self._group_count
            or groups[-1] is not self._last_group
            or not groups[0]["lr"]  # a checkpoint's fake step has this rate
            or (self._steady and is_capturing())
        ):
            return self._before_call(optimizer, args, kwargs) if self._admit(optimizer, args) else None
        self._under_way = _ROUTINE
        if self._steady:
            self._call = StepCall(self.step, 0)
            self._due = self._steady
            self._update_has_begun = False
            return self._before_call(optimizer, args, kwargs)
        if not (writer := self._writer).writes:
            return None
        if writer.swaps:
            self._tripwire = weakref.ref(kwargs := _Tripwire(kwargs), self._tripped)
            writer.write(self.step, groups)
        else:
            writer.write(self.step, groups)
            if len(args) == 1 and not kwargs:
                return None
        if len(args) > 1 and callable(args[1]):
            args = (args[0], self._around(args[1]), *args[2:])
        elif kwargs and callable(kwargs.get("closure")):
            kwargs["closure"] = self._around(kwargs["closure"])
        return args, kwargs

    def post_hook(self, optimizer: Any, args: object = None, kwargs: object = None) -> None:
        if self._under_way != _ROUTINE or self._nested:
            return self._after_call(optimizer)
        writer, step = self._writer, self.step
        if writer.finishes:
            writer.finish(optimizer)
            self._tripwire = None
        # `_count`, written out: a call would add a tenth to the hook's cost.
        self._under_way = _NOTHING
        self._shared_state.last = update = (step, writer.beneath, writer.rates)
        if step >= self._stretch_ends:
            self._stretch_ends = self._shared_state.samples.end_stretch(update)
        self.step = step + 1
        if self._due:
            self._after_routine_update()
        return None

    def before_manual_step(self) -> None:
        self.abandon()
        self.end_open_step()
        if self.paused or (self.planner.careful and is_capturing()):
            return
        self._open_step()
        if self.planner.is_new:
            self.planner.refuse_what_a_graph_cannot_take(self.step)
        self._under_way = _MANUAL
        self._called = False
        self._manual_calls = [StepCall(self.step, index) for index in range(len(self._members))]
        for call, writer in zip(self._manual_calls, self.planner.writers, strict=True):
            for callback in self._due:
                callback.before_call(call)
            writer.write(self.step, self._members[call.index].stepped_groups)
            self._on_gradients(call)

    def after_manual_step(self) -> None:
        if self._under_way == _MANUAL:
            self._manual_calls[-1].ends_update = True
            for call in self._manual_calls:
                self._finish_call(call)
                if not self._called and self._due and _replays_a_graph(self._members):
                    self._on_capture(call.index)
            self._under_way = _NOTHING
            self._count()

    def start_early(self) -> None:
        """Every update so far was skipped. The run must still be seen by the daemon, and stop on command."""
        if not (self._session.started or self._under_way or self.paused):
            self._open_step()
            self.alert()

    def end_open_step(self) -> None:
        """End a step in which some optimizer has not stepped. It costs one test if there is none."""
        if self.tracker.is_open and not self._under_way:
            self._count()

    def abandon(self, error: BaseException | None = None) -> None:
        """The call under way made no update: it was skipped, or it raised."""
        if self._under_way:
            self.planner.lift()
            for callback in self._due:
                callback.on_failure(self.step, None if self._in_closure else error)
            self._under_way = _NOTHING
            self._nested = self._in_closure = self._awaits_gradients = False
            self.alert()

    def let_go(self) -> None:
        self.abandon()
        self.planner.let_go()
        self._last_group = None
        self._call = StepCall(0, 0)

    def _before_call(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The rest of `pre_hook`, with the callbacks that are due."""
        for callback in self._due:
            callback.before_call(self._call)
        if self._writer.swaps:
            self._tripwire = weakref.ref(kwargs := _Tripwire(kwargs), self._tripped)
        self._writer.write(self.step, optimizer.param_groups)
        self._awaits_gradients = True
        if len(args) > 1 and callable(args[1]):
            args = (args[0], self._around(args[1]), *args[2:])
        elif callable(kwargs.get("closure")):
            kwargs["closure"] = self._around(kwargs["closure"])
        else:
            self._on_gradients(self._call)
        return args, kwargs

    def _admit(self, optimizer: Any, args: tuple[Any, ...]) -> bool:
        """Prepare a call that is not routine. False if it is no update, nor part of one."""
        index = self._indices[id(optimizer)]
        groups = optimizer.param_groups
        self._called = True
        if self.paused or self._under_way == _MANUAL:
            return False
        own_frames = 1 if index == self._call.index else 0  # any more are those of the call under way
        if self._under_way and step_depth(self._members[self._call.index].stepped()) > own_frames:
            self._nested = True  # a subclass's step() has called super().step(), which runs the hooks again
            return False
        self.abandon()  # the last call raised, if one is still under way
        table = self.planner.tables[index]
        regrouped = table.regrouped
        if (table.careful or regrouped or self.step >= self._callbacks_from) and is_capturing():
            self._on_capture(index)
            return False
        if _is_zero(groups[0]["lr"]) and is_fake_step():
            return False
        if regrouped:
            for callback in self._callbacks:
                callback.on_new_groups(index, table.known)
        # Some optimizers are stepped as `step(parameter)` for each parameter, and then as `step()`.
        parameter: Any = args[1] if len(args) > 1 and isinstance(args[1], torch.nn.Parameter) else None
        self._by_parameter = self._by_parameter or parameter is not None
        if self.tracker.starts_next_step(index, parameter):
            self._count()
        if not self.tracker.is_open:
            self._open_step()
        elif regrouped:
            self.planner.revise(self.step)
        self._under_way = _CALL
        self._call = StepCall(self.step, index, parameter)
        self._writer = self.planner.writers[index]
        self._group_count = len(groups)
        self._last_group = groups[-1]
        return True

    def _open_step(self) -> None:
        regrouped = self.planner.tables[0].regrouped
        if regrouped or not self._session.started:
            self._notice_load()
        if regrouped or self.step >= self._plan_until:
            self._alerted = False  # before looking, so that news arriving meanwhile is not missed
            self._plan_until = 0
            self.planner.prepare(self.step)
        self._due = [callback for callback in self._asking if callback.next_step() <= self.step]
        self._update_has_begun = False
        self._routine_until = 0

    def _on_gradients(self, call: StepCall) -> None:
        self._awaits_gradients = False
        if not self._update_has_begun:
            self._update_has_begun = True
            for callback in self._due:
                callback.before_update(call.step)
        for callback in self._due:
            callback.on_gradients(call)

    def _on_capture(self, index: int) -> None:
        self._members[index].is_captured = True
        for callback in self._callbacks:
            callback.on_capture(index)

    def _after_call(self, optimizer: Any) -> None:
        call = self._call
        if self._under_way in (_NOTHING, _MANUAL) or self._indices[id(optimizer)] != call.index:
            return
        if self._nested and step_depth(optimizer) > 1:
            return
        self._under_way = _NOTHING
        self._nested = self._awaits_gradients = False
        call.loss = None  # it may hold a graph
        call.ends_update = self._due is self._steady or self.tracker.take(call.index, call.parameter)
        self._finish_call(call)
        if call.ends_update:
            self._count()

    def _after_routine_update(self) -> None:
        call, due, writer = self._call, self._due, self._writer
        self._due = []
        self._awaits_gradients = False
        call.loss = None
        call.beneath, call.rates, call.ends_update = writer.beneath, writer.rates, True
        for callback in due:
            callback.after_call(call)
        for callback in due:
            callback.after_update(call.step)

    def _finish_call(self, call: StepCall) -> None:
        writer = self.planner.writers[call.index]
        writer.finish(self._members[call.index].stepped())
        writer.used_at = self.step
        self._tripwire = None
        call.beneath = writer.beneath
        call.rates = writer.rates
        for callback in self._due:
            callback.after_call(call)

    def _count(self) -> None:
        """The step is over: put it in the shared state, and on record if its plan was new."""
        shared_state, step, planner, session = self._shared_state, self.step, self.planner, self._session
        previous = shared_state.last[2]
        self.tracker.end()
        shared_state.last = update = (step, *planner.gathered(step))
        if step >= self._stretch_ends:
            self._stretch_ends = shared_state.samples.end_stretch(update)
        self.step = step + 1
        due = self._due
        self._due = []
        for callback in due:
            callback.before_commit(step)
        if planner.is_new or session.is_stale:
            planner.is_new = False
            self._plan_until = self._routine_until = 0
            session.commit(previous)
            planner.advise_on_logging()
        self._writer = planner.writers[0]
        if not (self._plan_until or self._alerted or self._by_parameter or session.is_stale):
            self._plan_until = planner.next_check(self.step)
        for callback in due:
            callback.after_update(step)
        self._steady = [callback for callback in self._asking if callback.takes_every_update]
        asked = min([one.next_step() for one in self._asking if not one.takes_every_update])
        self._callbacks_from = 0 if self._steady else asked
        self._routine_until = min(self._plan_until, asked)
        if self._alerted:  # last, since another thread may have called `alert` at any line above
            self._plan_until = self._routine_until = 0

    def _after_failed_step(self, _: object) -> None:
        if (optimizer := self._members[self._call.index].stepped()) is None or not step_depth(optimizer):
            self.planner.lift()

    def _around(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """The closure is the user's code, as Lightning's `training_step` is: it sees and sets their rates."""

        def steered_closure(*args: Any, **kwargs: Any) -> Any:
            self._leave()
            loss = closure(*args, **kwargs)
            self._enter(loss)
            return loss

        return steered_closure

    def _before_closure(self) -> None:
        self._in_closure = True
        self._writer.lift()
        for callback in self._due:
            callback.before_closure(self._call)

    def _after_closure(self, loss: Any) -> None:
        self._in_closure = False
        if not self._under_way:
            return
        call = self._call
        for callback in self._due:
            callback.after_closure(call)
        self.planner.revise(self.step)
        if self.planner.is_new:
            self._under_way = _CALL
            self._writer = self.planner.writers[call.index]
        self._writer.write(self.step, self._members[call.index].stepped_groups)
        if self._awaits_gradients:  # by a second run, as in L-BFGS, the weights have moved
            call.loss = loss
            self._on_gradients(call)


def _is_zero(rate: Any) -> bool:
    return (not isinstance(rate, torch.Tensor) or rate.is_cpu) and not rate


def _replays_a_graph(members: Members) -> bool:
    """Whether an update that ran no Python of the optimizer's can only have been a CUDA graph's."""
    groups = members.param_groups
    return torch.cuda.is_initialized() and all(group.get("capturable") for group in groups)  # type: ignore[no-untyped-call]
