"""The rewinds that an action calls for, and not a reading: by command, and before a save."""

from dataclasses import dataclass

from lrd.protocol import Action
from lrd_client._actions.saving import FindDamage
from lrd_client._callback import RunContext
from lrd_client._rescue.backlog import Backlog
from lrd_client._rescue.by_hand import ByHand
from lrd_client._rescue.checker import Checker
from lrd_client._rescue.effects import Effects
from lrd_client._rescue.orders import Rewind
from lrd_client._rescue.policy import Policy
from lrd_client._rescue.snapshots import Snapshots


@dataclass
class ActionRewinds:
    """One session's. `passes` counts those that a GradScaler has left out since the last update."""

    _run: RunContext
    _policy: Policy
    _backlog: Backlog
    _checker: Checker
    _snapshots: Snapshots
    _effects: Effects
    _by_hand: ByHand

    def by_command(self, action: Action, find_damage: FindDamage, passes: int) -> int:
        to_step = self._by_hand.choose(action, find_damage)
        self._effects.try_again()
        self._go_back(to_step, "by command", passes)
        # After other health, the losses must show that the trouble is over.
        if self._run.shared_state.health_monitor.detector().health == "ok":
            self._effects.expect_another_loss()
        return to_step

    def before_save(self, damage: str | None, find_damage: FindDamage, passes: int) -> int | None:
        """A checkpoint outlives the snapshots, so it must not hold what a rescue would soon take back."""
        step = self._run.step
        self._backlog.catch_up()
        doubt = self._policy.doubt(latest := self._checker.latest(step, self._run.store_group))
        why = damage or (None if self._effects.rewound_at == step else doubt)
        if why is not None and damage is None and (order := self._policy.rewind_one_now(step, latest)):
            return self._rewind(order._replace(why=f"before a save, as {why}"), passes)
        if why is None or (to_step := self._first_sound(self._policy.trusted(), find_damage)) is None:
            return None
        was_over = self._policy.is_over
        undone = self._policy.what_else_is_undone(to_step, latest.changed)
        self._go_back(to_step, f"before a save, as {why}{undone}", passes)
        self._policy.is_over = was_over
        return to_step

    def _go_back(self, to_step: int, why: str, passes: int) -> int:
        self._backlog.catch_up()
        self._policy.go_back_to(to_step)
        return self._rewind(Rewind(to_step, why), passes)

    def _rewind(self, order: Rewind, passes: int) -> int:
        self._effects.rewind(self._run.step, passes, order)
        self._snapshots.retain(self._policy.kept.steps)
        self._effects.record()
        return order.to_step

    def _first_sound(self, steps: list[int], find_damage: FindDamage) -> int | None:
        return next((step for step in steps if find_damage(self._snapshots.copies(step)) is None), None)
