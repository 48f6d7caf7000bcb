"""The hook's life cycle: attaching, saving, loading and closing."""

import json
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist
from msgspec.structs import replace

from lrd._errors import Refused
from lrd._net import exit_status
from lrd._net.exit_status import Cause
from lrd._records import checkpoint
from lrd._records.checkpoint import SavedState
from lrd.chain import Chain
from lrd.chain._internal import Progress
from lrd.protocol import Abilities
from lrd_client._actions.all_ranks import Functions
from lrd_client._actions.runner import ActionRunner
from lrd_client._callback import HookParts
from lrd_client._daemon.action_state import ActionState
from lrd_client._daemon.reporter import ExitState
from lrd_client._features import callbacks_for
from lrd_client._features.whereabouts import Whereabouts
from lrd_client._knobs.registry import KnobRegistry
from lrd_client._log import log
from lrd_client._ranks.group import RankGroup
from lrd_client._rescue.replay import ReplayedRescue
from lrd_client._rescue.settings import JOIN, unsupported
from lrd_client._run import ending, resume
from lrd_client._run.naming import DefaultName
from lrd_client._run.options import Options
from lrd_client._run.preamble import Preamble
from lrd_client._run.session import Session
from lrd_client._run.startup import Startup
from lrd_client._saved_hook import SavedHook
from lrd_client._steering import Steering
from lrd_client._step.attachment import Attachment
from lrd_client._step.stepper import Stepper
from lrd_client._torch import averaged, distributed_checkpoint
from lrd_client._torch.members import Members
from lrd_client._torch.optimizers import own_counter

_open: dict[int, "Hook"] = {}  # by the id of each optimizer


def hook_of(optimizer: Any) -> "Hook | None":
    return _open.get(id(optimizer))


def open_hooks() -> "list[Hook]":
    return list(dict.fromkeys(_open.values()))


class Hook(Steering):
    """Steers one run. `attach` makes it. It closes itself at exit, or with its optimizer.

    Call it from the thread that trains.
    """

    def __init__(
        self,
        members: Members,
        options: Options,
        functions: Functions,
        process_group: Any,
        earlier: "Hook | None",
        *,
        manual: bool,
    ) -> None:
        self._members = members
        self._options = options
        self._ranks = RankGroup(process_group, "hook")
        self._pid = os.getpid()
        self._closed = False  # it has let go of its optimizers
        self._is_over = False  # and its run has ended, or has passed to another hook
        self._awaits_heir: Callable[[], bool] | None = (
            None  # the launcher's: whether a new optimizer may come
        )
        self._is_handing_over = False
        self._handled_at_attach = id(sys.exc_info()[1])  # a script may train within an `except`
        self._if_left_open: Cause | None = None  # for a framework that closes it unless training raises
        self._preamble = Preamble()
        self._attachment = Attachment(members, manual=manual)
        notice_load = self._attachment.carriers[0].notice_load
        self._stepper = Stepper(members, options.default_ratio(members.first), notice_load)
        self._action_state = ActionState(Abilities(tuple(functions)), self._stepper.alert)
        self._callbacks = callbacks_for(options, members, self._ranks, functions, self._action_state, manual)
        self._listeners = [callback.on_record for callback in self._callbacks.defining("on_record")]
        self._actions = self._callbacks.find(ActionRunner)
        self._knobs = self._callbacks.find(KnobRegistry)
        self._parts = HookParts(
            members, self._ranks, self._stepper, self._callbacks, self._action_state, self._change
        )
        self._framework: tuple[str, Callable[[], int]] | None = None
        self._undo: list[Callable[[], object]] = []

        stored = (resume.read_saved(carrier.stored) for carrier in self._attachment.carriers)
        saved = earlier._present() if earlier else next(filter(None, stored), None)
        if carries_on := earlier is not None and earlier._is_handing_over:
            saved = resume.for_new_optimizers(saved)
        loaded = bool(getattr(members.first, "state", None))
        state, startup = resume.resume(options, members, None, saved, loaded)
        startup.carries_on = carries_on
        # These two may refuse, which they must do before an earlier hook is closed.
        options.baseline(state.base, list(state.ratios), Progress())
        ReplayedRescue(options.replay, state.step)
        if earlier is not None:
            earlier._let_go()
            earlier._is_over = True
        for member in members[1:]:
            if (other := hook_of(member.holder())) is not None:
                other.close()
        self._begin(state, startup, earlier._session if earlier else None)
        self._repeat_early_calls(saved)
        ending.forget_closed_runs()
        distributed_checkpoint.prepare()
        self._attachment.install(self._stepper, self._stamp, self._on_load)
        for optimizer in (member.holder() for member in members):
            _open[id(optimizer)] = self
            self._undo.append(weakref.finalize(optimizer, self._close_unasked).detach)
        # A forked multiprocessing worker runs no atexit handlers, only these.
        self._undo.append(multiprocessing.util.Finalize(None, self._close_unasked, exitpriority=0).cancel)

    def before_step(self) -> None:
        """Set the rates for an update that runs no step hooks, such as a CUDA graph's `replay()`."""
        if self._options.rescue is not None:
            raise unsupported("before_step(), since an update that runs no step hooks cannot be skipped")
        if not (self._closed or self._attachment.follows_an_engine):
            self._stepper.before_manual_step()

    def after_step(self) -> None:
        """Count the update that `before_step` began."""
        if not self._closed:
            self._stepper.after_manual_step()

    def state_dict(self) -> dict[str, Any]:
        """The hook's state as plain data. `optimizer.state_dict()` holds it too, unless `manual=True`."""
        state: dict[str, Any] = json.loads(checkpoint.encode(self._present()))
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._closed:
            raise Refused("this hook is closed", "Call attach() again, and load into the new hook.")
        try:
            text = json.dumps(dict(state))
        except (TypeError, ValueError) as error:
            raise Refused(f"this is not a hook's state ({error})", "Pass what state_dict() gave.") from None
        self._load(checkpoint.decode(text))

    def close(self) -> None:
        """Let go of the optimizer, and tell the daemon that the run has finished. Waits at most 0.2 s."""
        error = sys.exc_info()[1]  # as in a `finally`
        self._close("finished", None if id(error) == self._handled_at_attach else exit_status.cause_of(error))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._close("lost" if isinstance(error, Exception) else "finished", exit_status.cause_of(error))

    def __repr__(self) -> str:
        closed = ", closed" if self._closed else ""
        return f"<lrd Hook for run {self._name}, step {self.step_count}{closed}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a copy of a model that holds the hook is no second run

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedHook, (self.step_count, self.lrs, self.state_dict())

    # What makes a hook a member of torch's `Join([model, hook])`.

    def join_hook(self, **kwargs: Any) -> Any:
        if self._options.rescue is not None:
            raise unsupported(JOIN)
        self._actions.refuse_join()
        return _CatchUp(self)

    @property
    def join_device(self) -> torch.device:
        device: torch.device = self._members.param_groups[0]["params"][0].device
        return device

    @property
    def join_process_group(self) -> Any:
        return self._ranks.process_group or dist.group.WORLD

    # For lrd's own finder and callbacks.

    @property
    def _name(self) -> str:
        return self._session.name if self._options.named else DefaultName(self._session.name)

    @property
    def _chain(self) -> Chain | None:
        return self._options.chain

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Stand aside: write no rate, count no step, and ignore saves and loads."""
        stepper = self._stepper
        was_paused = stepper.paused
        stepper.paused = True
        stepper.planner.lift()
        stepper.alert()
        try:
            yield
        finally:
            stepper.paused = was_paused
            self._start_over()

    @contextmanager
    def _handing_over(self, optimizer: Any) -> Iterator[None]:
        """Inside, `attach` goes on with this run, if `optimizer` is the first that it gets."""
        self._is_handing_over = True
        was_ours = _open.get(id(optimizer)) is self
        _open[id(optimizer)] = self
        try:
            yield
        finally:
            if not was_ours and _open.get(id(optimizer)) is self:
                del _open[id(optimizer)]

    def _set_peak(self, lr: float) -> None:
        session = self._session
        session.rebase(float(lr), session.baseline.ratios)
        session.publish(peak=0.0)
        self._start_over()

    def _show_step_of(self, framework: str, read_step: Callable[[], int]) -> None:
        """Have `lrctl status` show a framework's own step. A background thread calls `read_step`."""
        self._framework = framework, read_step
        self._session.publish(framework=self._framework)

    def _start_over(self, *, rates_stay: bool = False) -> None:
        """Somebody else has been at the groups, so assume nothing about them at the next update."""
        planner = self._stepper.planner
        planner.count_groups()
        for table in planner.tables:
            table.start_over(table.known if rates_stay else ())
        self._stepper.alert()

    def _present(self) -> SavedState:
        counter = None
        if (optimizer := self._members.first) is not None:
            self._stepper.end_open_step()
            if self._stepper.planner.count_groups():
                self._stepper.alert()
            if not hasattr(optimizer, "consolidate_state_dict"):  # else each rank counts other parameters
                counter = own_counter(optimizer)
        slots = self._callbacks.states()  # first, since one may add to the record
        return self._session.state(counter).with_slots(slots)

    def _stamp(self, index: int, groups: list[dict[str, Any]]) -> None:
        """Put the state into copies of an optimizer's groups. Only the first optimizer carries it."""
        if groups and not self._stepper.paused:
            self._stepper.end_open_step()
            self._stepper.planner.without_override(index, groups)
            if index == 0:
                distributed_checkpoint.prepare()
                if self._awaits_a_template_load():
                    self._attachment.carriers[0].make_room()
                averaged.warn_if_applied(self._members.param_groups)
                groups[0][self._attachment.carriers[0].key] = checkpoint.encode(self._present())

    def _awaits_a_template_load(self) -> bool:
        """A distributed load begins by making up a state to save. Some then fill in only the live keys."""
        is_new = self._session.run_state.lineage is None and not self._session.run_state.origin.resumed
        has_state = bool(getattr(self._members.first, "state", None))
        return is_new and has_state and distributed_checkpoint.is_in_use()

    def _on_load(self, index: int, text: object) -> None:
        if self._stepper.paused:
            return
        saved = resume.read_saved(text)
        # Another optimizer has a state if the list's order has changed, or if it was a run of its own.
        if index == 0 or (saved is not None and self._session.run_state.lineage is None):
            self._load(saved)
        else:
            table = self._stepper.planner.tables[index]
            table.start_over(table.member.saved_groups)

    def _load(self, saved: SavedState | None) -> None:
        session = self._session
        # A state with no lrd record leaves the actions as they are.
        present = replace(session.state(None), action_queue=self._actions.state())
        state, startup = resume.resume(self._options, self._members, present, saved, loaded=True)
        here = (present.lineage, present.step, present.head)
        if saved is not None and saved.lineage and here == (saved.lineage, state.step, saved.head):
            # Frameworks save and reload to move the state between devices. That is no resume.
            session.counters = saved.plateau
            session.calls.go_back_to(saved.calls)
            self._start_over(rates_stay=True)
        else:
            self._begin(state, startup, session)
        self._repeat_early_calls(saved)

    def _repeat_early_calls(self, saved: SavedState | None) -> None:
        session = self._session
        older = saved is not None and saved.script is None and session.run_state.lineage is not None
        resumed = session.run_state.origin.resumed
        session.calls.begin(self._preamble, self.step_count, session.overrides, resumed=resumed, older=older)

    def _begin(self, state: SavedState, startup: Startup, earlier: Session | None) -> None:
        session = Session(self._options, self._parts, state, startup, earlier)
        session.publish(framework=self._framework)
        self._session = session
        self._recorder = session.recorder
        self._stepper.begin(session, self._callbacks)
        self._callbacks.start(session, state)
        for other in open_hooks():
            if other is not self and other._name == state.name and other._pid == self._pid:
                log.warning(
                    "the run name %s is used again, so the earlier optimizer is no longer steered or "
                    "scheduled, and its step and overrides pass on only through a checkpoint. "
                    "To steer both, pass them to one attach() as a list, or give each its own run=.",
                    state.name,
                )
                other.close()

    def _close_unasked(self) -> None:
        if self._awaits_heir is not None and self._awaits_heir():
            return self._let_go()
        crashed = (self._closed or self._members.first is not None) and isinstance(
            getattr(sys, "last_value", None), Exception
        )
        cause = exit_status.at_exit() or self._callbacks.find(Whereabouts).cell_cause or self._if_left_open
        return self._close("lost" if crashed and not hasattr(sys, "ps1") else "finished", cause)

    def _close(self, exit_state: ExitState, cause: Cause | None = None) -> None:
        if not self._is_over:
            self._is_over = True
            cause = cause or self._callbacks.find(Whereabouts).cell_cause
            if cause is None and exit_state == "lost":
                cause = Cause("failed", "it ended with an error")
            self._let_go()
            if self._pid == os.getpid():
                self._session.close(exit_state, cause)

    def _let_go(self) -> None:
        for key in [key for key, hook in _open.items() if hook is self]:
            del _open[key]
        if self._closed:
            return
        self._stepper.abandon()
        self._stepper.end_open_step()
        self._closed = self._stepper.paused = True
        for undo in self._undo:
            undo()
        self._attachment.remove(lambda: checkpoint.encode(self._present()))
        self._stepper.let_go()
        for callback in self._callbacks:
            callback.close()


class _CatchUp:
    """A `JoinHook`. A rank that ran out of input counts the updates that it missed, without making them."""

    def __init__(self, hook: Hook) -> None:
        self._hook = hook

    def main_hook(self) -> None:
        """A hook runs no collective in a step, so there is none to shadow."""

    def post_hook(self, is_last_joiner: bool) -> None:
        hook = self._hook
        furthest = torch.tensor([hook.step_count], device=hook.join_device)
        dist.all_reduce(furthest, op=dist.ReduceOp.MAX, group=hook.join_process_group)
        for _ in range(int(furthest.item()) - hook.step_count):
            hook.before_step()
            hook.after_step()
