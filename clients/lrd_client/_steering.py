"""What a script reads and asks for in its loop: rates, knobs, actions and its own changes."""

from collections.abc import Mapping
from typing import Any, SupportsFloat, Unpack

from lrd import protocol
from lrd._errors import Refused
from lrd._text import plain
from lrd.control import (
    Knobs,
    Ramp,
    Timing,
    id_argument,
    rate_argument,
    scalar_argument,
    scale_request,
    set_request,
)
from lrd.protocol import KnobOwner, KnobValue, Reply
from lrd_client._actions.runner import ActionRunner
from lrd_client._daemon.action_state import ActionState
from lrd_client._knobs.declared import Knob, Value, checked
from lrd_client._knobs.registry import KnobRegistry
from lrd_client._recorder import Recording, scalar
from lrd_client._run.calls import OwnCommand
from lrd_client._run.session import Session
from lrd_client._step import own_changes
from lrd_client._step.stepper import Stepper
from lrd_client._torch.compiler import uncompiled
from lrd_client._torch.members import Members
from lrd_client._torch.rates import checked_rates

_LONGEST_REASON = 200


class Steering(Recording):
    """The part of a `Hook` that the loop calls. Like `Recording`, a base class spares each call a hop."""

    _members: Members
    _stepper: Stepper
    _session: Session
    _action_state: ActionState
    _actions: ActionRunner
    _knobs: KnobRegistry

    @property
    def step_count(self) -> int:
        """How many updates the run has made, which is also the step of the next one."""
        return self._stepper.step

    @property
    def lr(self) -> float:
        """The rate of the fastest group in the last update."""
        return max(self.lrs, default=0.0)

    @property
    def lrs(self) -> list[float]:
        """Each group's rate in the last update. Before the first, its un-overridden rate."""
        session = self._session
        if session.shared_state.last[2] or self._members.first is None:
            return list(session.shared_state.last[2])
        baseline = session.baseline
        if baseline.chained:
            return baseline.chain_rates(self.step_count)
        return checked_rates(self._members.param_groups)

    @property
    def knobs(self) -> dict[str, KnobValue]:
        """Every knob's value in the last update, to log beside `lr`. Where groups differ, the largest."""
        return self._knobs.last_values(self.step_count)

    def knob(
        self, name: str, default: Value, *, min: float | None = None, max: float | None = None
    ) -> Knob[Value]:
        """Declare a value that `lrctl set NAME=VALUE` can change. Read it as `.value`, wherever it is used.

        `default` gives its type: float, int or bool. A value outside `min` and `max` is refused.
        """
        return self._declare(name, default, min, max, "script")

    def run_actions(self) -> None:
        """Carry out the actions that are due, and wait here during a pause.

        Call it on every rank, where a checkpoint would be right: after `scheduler.step()`.
        """
        stepper = self._stepper
        if stepper.tracker.is_open:  # tested here, since the call would cost as much as all the rest
            stepper.end_open_step()
        state = self._action_state
        step = stepper.step
        if step == state.called_at and not stepper.paused:
            self._actions.called_again(step)
        state.called_at = step
        if step >= state.due and not stepper.paused:
            self._actions.run_due()

    @property
    def should_stop(self) -> bool:
        """Whether a stop has been carried out, so that the script is to leave its loop."""
        if not self._action_state.abilities.reads_should_stop:
            self._actions.show(reads_should_stop=True)
        return self._actions.executor.should_stop

    def new_stage(self, reason: str) -> None:
        """Say that the loss changes on purpose from here on, as with harder data. It ends a `diverged`."""
        if not isinstance(reason, str) or not reason.strip():
            raise Refused("a new stage needs a reason", 'Give one: hook.new_stage("the second data mix").')
        if not self._stepper.paused:
            self._actions.new_stage(plain(reason[:_LONGEST_REASON]))

    def record_metric(self, value: SupportsFloat) -> None:
        """Feed the chain's plateau link. A cut that follows applies from the next update."""
        metric = scalar(value, "metric")
        if not self._stepper.paused:
            self._session.record_metric(metric)

    # The script's own changes take `lrd.Control`'s arguments. They need no daemon, never wait, and raise only
    # for a bad argument. They hold from the next update, and of several ranks only rank 0's calls count.

    def set(self, lr: float | str | None = None, *, knobs: Knobs = None, **options: Unpack[Timing]) -> Reply:
        """Use the rate `lr`, and these `knobs` by name. The reply's `id` is for `clear`."""
        return self._change(set_request(lr, knobs), options)

    def scale(
        self, factor: float | str | None = None, *, knobs: Knobs = None, **options: Unpack[Timing]
    ) -> Reply:
        """Multiply whatever rate lies beneath by `factor`, and each of `knobs` by its own factor."""
        return self._change(scale_request(factor, knobs), options)

    def cooldown(self, length: int | str, to: float | str = 0.0, **options: Unpack[Timing]) -> Reply:
        """Ramp to the rate `to` over `length`, and hold it. The run does not stop."""
        command = protocol.Cooldown(length=scalar_argument(length, "length"), to=rate_argument(to))
        return self._change(command, options)

    def clear(self, id: str | None = None, **options: Unpack[Ramp]) -> Reply:
        """End the script's override `id`, its overrides of that knob, or all of them. An operator's stay."""
        return self._change(protocol.Clear(override=id_argument(id)), options)

    @uncompiled
    def _change(
        self, command: OwnCommand, options: Mapping[str, Any] | None = None, maker: protocol.Maker = "script"
    ) -> Reply:
        command = own_changes.checked(command, options or {})
        return own_changes.ask(self._stepper, self._session, command, maker)

    def _declare(
        self, name: str, default: Value, low: float | None, high: float | None, owner: KnobOwner
    ) -> Knob[Value]:
        return self._knobs.declare(checked(name, default, low, high, owner), self.step_count)
