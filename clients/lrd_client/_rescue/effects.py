"""Carrying out the policy's orders, and putting each on record."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import assert_never

from msgspec.structs import replace

from lrd._errors import LrdError
from lrd._health.detector import Alarm, Detector
from lrd._steering import stack
from lrd.protocol import Action, Call, Evidence, Override, RescueEvent
from lrd_client._actions.runner import ActionRunner
from lrd_client._callback import RunContext
from lrd_client._log import log
from lrd_client._rescue import orders
from lrd_client._rescue.checker import Checker
from lrd_client._rescue.cuts import Hidden
from lrd_client._rescue.snapshots import Snapshots

_STOP_UPDATES = 1000  # for which a run that has given up waits for its script to stop
_QUIET_UPDATES = 100  # after a buffer was put back, before that is said again


class Effects:
    """One session's. Every rank gets the same orders after the same update. The training thread uses it."""

    def __init__(
        self,
        run: RunContext,
        snapshots: Snapshots,
        checker: Checker,
        actions: ActionRunner,
        rewound: Callable[[], None],
    ) -> None:
        self.cut_at: int | None = None  # the step from which the latest `Scale` holds
        self.rewound_at: int | None = None
        self._run, self._snapshots, self._actions, self._rewound = run, snapshots, actions, rewound
        self._checker = checker
        self._late: set[int] = set()
        self._unrecorded: list[RescueEvent] = []
        self._withheld = 0
        self._quiet_until = 0
        self._stood_down: orders.StandDown | None = None  # it is told after the trial that led to it
        self._gave_up: tuple[str, int] | None = None  # why, and the step from which to raise

    @property
    def holds_cut(self) -> bool:
        return any(override.maker == "rescue" for override in self._run.overrides)

    def hidden_cut(self, step: int) -> Hidden:
        """At the update just made, which all ranks know alike."""
        baseline = self._run.held.baseline
        acting = stack.in_force(self._run.overrides, step - 1, baseline.live_links)
        cuts = [index for index, override in enumerate(acting) if override.maker == "rescue"]
        if not cuts:
            return None
        above = [override for override in acting[cuts[-1] :] if override.kind != "scale"]
        answering = baseline.schedule.answering(step - 1)
        if any(o.group is None for o in above) or stack.hidden_by(acting[cuts[-1]], (), answering, 1):
            return "wholly"
        return "partly" if above else None

    def take(self, step: int, keep: Sequence[int] | set[int], *, late: bool = False) -> None:
        """`late` says that the next forward pass has been made, as it has when a session starts."""
        self._snapshots.retain([other for other in keep if other != step])
        self._checker.before_snapshot()
        self._snapshots.take(step)
        self._late = self._late | {step} if late else self._late - {step}

    def carry_out(self, given: Sequence[orders.Order], keep: Sequence[int], step: int, passes: int) -> None:
        """`step` updates are made, and a GradScaler has left out `passes` since."""
        for order in given:
            match order:
                case orders.Keep():
                    self.take(step, keep)
                case orders.Rewind():
                    self.rewind(step, passes, order)
                case orders.Resume():
                    updates = self._withheld
                    self._withheld = 0
                    words = f"{updates} updates were withheld to judge the rewind: {order.why}"
                    evidence = Evidence(numbers={"withheld_updates": updates})
                    if order.loss is not None:
                        evidence.numbers["restored_loss"] = order.loss
                    self.note(RescueEvent("judged", max(step - 1, 0), message=words, evidence=evidence))
                case orders.NewLevel():
                    self.expect_another_loss()
                case orders.AcceptLeap():
                    self._checker.watch.accept_leap()
                    self._checker.outdate_findings()
                case orders.StandDown():
                    self._stood_down = order
                case orders.Scale():
                    self.scale(step, *order)
                case orders.NonFinite():
                    self._run.shared_state.health_monitor.tell(Alarm(step, "non_finite", order.why, step))
                case orders.GiveUp():
                    self._give_up(step, order.why)
                case _:
                    assert_never(order)

    def rewind(self, step: int, passes: int, order: orders.Rewind) -> None:
        to_step, why, evidence, only = order
        if only is not None and self._snapshots.has_same_shapes(to_step):
            why += (
                ". The script has changed the model since, so that tensor goes back alone, but for its zeros"
            )
        elif only is not None:
            why, only = why + orders.CHANGE_UNDONE, None
        self._restore(step, to_step, only)
        if evidence is not None:
            numbers = {**evidence.numbers, "rewound_updates": step - to_step if only is None else 0}
            evidence = replace(
                evidence, numbers={k: v for k, v in numbers.items() if v is None or math.isfinite(v)}
            )
        event = RescueEvent("rewound", step, to_step, passes, to_step in self._late, None, why, evidence)
        self.note(replace(event, in_actions=self._actions.busy, only=only))

    def replay(self, event: RescueEvent, step: int, *, again: bool = False) -> None:
        self._restore(step, event.to_step, event.only)
        if not again:
            self.note(replace(event, evidence=None))

    def expect_another_loss(self) -> None:
        """The loss has risen for a known reason, which health must not take for a divergence."""
        self._run.shared_state.health_monitor.restore(Detector())

    def scale(self, step: int, factor: float, why: str) -> None:
        """All ranks know of it already, so it need not wait for a decision."""
        digest = hashlib.blake2b(f"{self._run.run_state.token} {step}".encode(), digest_size=4)
        key = f"rescue-{digest.hexdigest()}"
        lines = stack.lines_over_socket(self._run.overrides, step, self._run.held.baseline.live_links)
        # Forced, since half of a rate that somebody else forced may still be above the guard's limit.
        cut = Override(
            key, "socket", "scale", factor, 0, f"scale {factor:g}", force=True, reason=why, above=lines
        )
        clear = Call(key, None, ends="")
        self._run.obey_at_once([clear, Call(key, cut)] if factor < 1 else [clear], step)
        self.cut_at = step

    def note(self, event: RescueEvent) -> None:
        self._unrecorded.append(event)
        self._withheld += event.kind == "withheld"

    def record(self) -> None:
        """Between two calls of `step()`, so that nothing is printed ahead of the run's first line."""
        run, steps = self._run, self._snapshots.steps
        if steps != run.run_state.snapshots:
            run.shared_state.publish(snapshots=steps)
        if (step := self._checker.mended_at) is not None:
            self._checker.mended_at = None
            self._tell_of_mending(step)
        while self._unrecorded:
            run.put_on_record(event := self._unrecorded.pop(0))
            if event.event and run.is_rank_zero:
                log.warning(
                    "%s: %s at step %s: %s", run.shown_name, event.event, f"{event.step:,}", event.text
                )
        if (order := self._stood_down) is not None:
            self._stood_down = None
            self._tell_of_standing_down(*order)

    def raise_if_over(self, step: int) -> None:
        if self._gave_up is not None and step >= self._gave_up[1]:
            raise LrdError(self._gave_up[0])

    def try_again(self) -> None:
        self._gave_up = self._run.shared_state.action_state.gave_up = None
        self._withheld = 0

    def _restore(self, step: int, to_step: int, only: int | None) -> None:
        self._snapshots.restore(to_step, only)
        self._checker.after_rewind()
        if only is not None:
            self._checker.watch.changed_at = step
        self._rewound()
        self.rewound_at = step

    def _tell_of_mending(self, step: int) -> None:
        if step >= self._quiet_until:
            self._quiet_until = step + _QUIET_UPDATES
            text = f"the batch of step {step:,} made a buffer, such as BatchNorm's variance, NaN or infinite"
            self._run.report("spike", f"{text}. Rescue put it back. The gradients were finite.")

    def _tell_of_standing_down(self, why: str, evidence: Evidence) -> None:
        text = f"{why}. No weight is damaged, so training goes on from the better weights, at its own rate"
        self._run.report("stood_down", f"{text}. Look at the data, and at `lrctl why`.", evidence)

    def _give_up(self, step: int, why: str) -> None:
        action_state = self._run.shared_state.action_state
        abilities = action_state.abilities
        text = (
            f"rescue has given up on {self._run.shown_name} at step {step:,}: {why}. The model and the "
            "optimizer are back at the last good snapshot. `lrctl history` lists what was tried."
        )
        action_state.gave_up = f"rescue has given up: {why}"
        self._gave_up = text, step + _STOP_UPDATES if abilities.reads_should_stop else step
        if abilities.reads_should_stop and not abilities.runs_actions:
            self._actions.executor.should_stop = True
        elif abilities.reads_should_stop and self._run.is_rank_zero:
            saves = "save" in abilities.functions
            stop = Action("", "stop", "stop", save=saves, regardless=True, reason="rescue has given up")
            action_state.ask(stop)
