"""When a rescue looks and acts. It is a callback that asks for every update.

before a call   the update's verdict is made, and the call is skipped if that is bad, or during a trial
after the last  the policy decides, and the snapshots are taken or put back
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from lrd._errors import Refused
from lrd._records.export import Export
from lrd.protocol import Action, Evidence, RescueEvent
from lrd_client._actions.runner import ActionRunner
from lrd_client._actions.saving import FindDamage
from lrd_client._callback import Callback, RunContext, StepCall
from lrd_client._log import log
from lrd_client._ranks.group import RankGroup
from lrd_client._rescue import scaler
from lrd_client._rescue.backlog import Backlog
from lrd_client._rescue.by_hand import ByHand
from lrd_client._rescue.checker import Checker
from lrd_client._rescue.cuts import Memory
from lrd_client._rescue.effects import Effects
from lrd_client._rescue.finite import beside
from lrd_client._rescue.for_actions import ActionRewinds
from lrd_client._rescue.memory import Room, size_text
from lrd_client._rescue.orders import Order, Reading, Resume, Rewind, Scale
from lrd_client._rescue.policy import Policy
from lrd_client._rescue.replay import ReplayedRescue
from lrd_client._rescue.settings import Rescue, check_ranks, check_set_up, refuse_deepspeed, unsupported
from lrd_client._rescue.sharing import Sharing
from lrd_client._rescue.skip import Skipper, takes_a_flag
from lrd_client._rescue.snapshots import Snapshots
from lrd_client._torch import averaged, deepspeed
from lrd_client._torch.compiler import uncompiled
from lrd_client._torch.members import Members
from lrd_client._torch.rates import Groups

_LOSS_DUE = 100  # readings
_HOPELESS_WITH_ROLLOUTS = 5000  # updates. One NaN reward spoils all that its rollout is used for


class _Saved(msgspec.Struct):
    memory: Memory
    cut_waits: bool = False  # no update has used the latest cut, so the checkpoint's overrides lack it
    rates_are_sums: bool = True  # over the ranks, as in version 2 of the checkpoint state


class Rescuer(Callback):
    """One hook's rescue. Making it may refuse, and changes nothing. Only the training thread uses it."""

    name = "rescue"
    takes_every_update = True
    has_met_ranks = False  # whoever holds it has called `check_ranks`

    def __init__(
        self, given: Rescue, replay: Export | None, members: Members, ranks: RankGroup, actions: ActionRunner
    ) -> None:
        check_set_up(given, members, ranks)
        self._given, self._replay, self._members, self._ranks = given, replay, members, ranks
        self.automatic = given.automatic
        self._actions = actions
        sharing = Sharing(ranks, members, automatic=given.automatic)
        self._snapshots = Snapshots(given.model, members, given.also, sharing)
        self._checker = Checker(given.model, members, ranks)
        self._room = Room(given.snapshots, least=1 + given.automatic)
        self._snapshots.guess(ranks.size)
        self._room.check(self._snapshots.size)
        self._skippers: list[Skipper] = []
        self._undo: list[Callable[[], object]] = []
        self._resting: list[averaged.Average] = []
        self._scaled = False  # inside a GradScaler's `step`
        self._calls = 0
        self._left_out: set[int] = set()  # the optimizers that a GradScaler has skipped, since the last call

    def _install(self) -> None:
        self._skippers = [Skipper(member.stepped(), self._snapshots.written) for member in self._members]
        self._undo += [skipper.remove for skipper in self._skippers]
        self._undo.append(scaler.listen(uncompiled(self._scaler_steps)))
        self._undo.append(deepspeed.await_engine(self._meet_engine))
        self._snapshots.averages.listen(self._snapshots.keep_new_average)
        self._undo.append(self._snapshots.averages.close)
        self._actions.offer_rewinds(self)

    def _meet_engine(self, engine: Any) -> None:
        """One that is built after `attach`."""
        for member in self._members:
            member.join(engine)
        refuse_deepspeed(self._members)

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._wake_averages()
        self._snapshots.clear()
        self._checker.watch.forget()

    def start(self, run: RunContext, saved: dict[str, Any] | None) -> None:
        """Snapshots from before a load are of other weights."""
        if not self._skippers:
            self._install()
        step, replay = run.step, self._replay
        self._replayed = ReplayedRescue(replay, step)
        self._snapshots.clear()
        self._checker.forget()
        self._wake_averages()
        try:
            state = msgspec.convert(saved, _Saved) if saved and replay is None else _Saved(Memory())
        except msgspec.ValidationError as error:
            log.warning("the checkpoint's rescue state cannot be read (%s), so it starts anew", error)
            state = _Saved(Memory())
        if state.rates_are_sums:
            state.memory.divide_rates(self._ranks.size)
        run.describe_features.append(self._describe)
        run.shared_state.health_monitor.rescued = self.automatic
        self._policy = Policy(self._given.snapshots, self._given.every, state.memory)
        self._backlog = Backlog(self._policy)
        self._by_hand = ByHand(run, self._checker.watch, self._snapshots, self._policy.kept)
        self._effects = Effects(run, self._snapshots, self._checker, self._actions, self._rest_averages)
        self._for_actions = ActionRewinds(
            run, self._policy, self._backlog, self._checker, self._snapshots, self._effects, self._by_hand
        )
        self._started = self._is_checked = self._skipping = self._has_just_ended = False
        self._open: int | None = None  # the step whose update has begun
        self._passes = 0  # that a GradScaler has left out since the last update
        if state.cut_waits:
            self._effects.scale(step, state.memory.factor, "as decided before the checkpoint")

    def _describe(self) -> str:
        """For the run's first line."""
        count = self._given.snapshots
        each = self._snapshots.size
        name = "rescue" if self.automatic else "rescue by command"
        kept = f"{count} snapshots" if count > 1 else "1 snapshot"
        text = f"{name} keeps {kept} in {size_text(count * each)} of host memory"
        return f"{text} a rank" if self._ranks.size > 1 else text

    def state(self) -> dict[str, Any]:
        """For a checkpoint. First it puts on record a skip that a GPU has made and the host has not seen."""
        if self._started and not self.run.stepper.is_in_step:
            self._checker.wait()
            self._effects.record()
        self._backlog.catch_up()
        waits = self._effects.cut_at == self.run.step
        saved: dict[str, Any] = msgspec.to_builtins(_Saved(self._policy.memory, waits, rates_are_sums=False))
        return saved

    def rewind(self, action: Action, find_damage: FindDamage) -> int:
        return self._for_actions.by_command(action, find_damage, self._passes)

    def rewind_before_save(self, damage: str | None, find_damage: FindDamage) -> int | None:
        if not self._started or self._replayed.covers(self.run.step):
            return None
        return self._for_actions.before_save(damage, find_damage, self._passes)

    def on_record(self, values: Mapping[str, Any]) -> None:
        if self.automatic:
            if (loss := values.get("loss")) is not None and self.run.shared_state.health_monitor.judges_loss:
                self._checker.loss.add(loss)
            if (norm := values.get("grad_norm")) is not None:
                self._checker.norm.add(norm)

    def on_new_stage(self, reason: str = "") -> None:
        """One rank is enough, since the next verdict tells the others."""
        self._checker.new_stage = self.automatic

    def on_new_groups(self, index: int, earlier: Groups) -> None:
        if self._snapshots.steps:
            self._snapshots.keep_new_weights()

    def before_actions(self) -> None:
        if self._started and self._replayed.in_actions:
            self._actions.look_again()
            for event, again in self._replayed.rewinds_in_actions(self.run.step, self._passes):
                self._effects.replay(event, self.run.step, again=again)
                self._effects.record()

    def next_step(self) -> float:
        return 0

    def on_gradients(self, call: StepCall) -> None:
        step, index, checker = call.step, call.index, self._checker
        self._snapshots.before_write()
        checker.watch.before_call(step)
        if self._replay is not None:
            recorded = self._replayed.skip(step)
            if recorded and not self._skipping and recorded.optimizer in (None, index):
                self._skipping = True
                self._effects.note(recorded)
        if self.automatic and not self._is_checked:
            self._is_checked = True
            rate = max(self.run.shared_state.last[2] or [0.0])
            if self._skipping or self._scaled or not checker.is_routine(step, rate):
                self._check_update(step, index, rate)
        elif self.automatic and not self._skipping:
            self._check_later_call(step, index)
        if self._skipping:
            self._rest_averages()
            self._skippers[index].skip(call.loss)

    def before_call(self, call: StepCall) -> None:
        if (skipper := self._skippers[call.index]).is_skipping:  # the last call raised
            skipper.undo()
        self._calls += 1
        self._left_out.clear()
        if self._open != call.step:
            self._open_update(call.step)
        if not skipper.is_torchs:  # it may write its state before it runs a closure
            self._snapshots.join()
        if call.parameter is not None:
            raise unsupported("an optimizer that is stepped once for each parameter")

    def after_call(self, call: StepCall) -> None:
        if self._open is None:
            return
        if (skipper := self._skippers[call.index]).is_skipping:
            skipper.undo()
        self._snapshots.seal()  # if it never ran its closure
        if len(self._members) > 1:
            self._checker.spend(call.index)
        self._checker.watch.after_call()
        self._has_just_ended = call.ends_update
        if not call.ends_update:
            self._effects.record()
            self._effects.raise_if_over(call.step)

    def before_commit(self, step: int) -> None:
        if self._room.checked is None:  # only now is the optimizer's state there to be measured
            self._snapshots.measure()

    def lack_of_room(self) -> str | None:
        """After the first `before_commit`: why the snapshots do not fit, if they do not."""
        try:
            self._room.follow(self._snapshots.size, self._snapshots.sharing.ranks_here)
        except Refused as refusal:
            return refusal.cause
        return None

    def after_update(self, step: int) -> None:
        """An update that ends late may do so inside a save. It is closed when the next one opens."""
        if self._has_just_ended:
            self._has_just_ended = False
            self._close_update(step + 1)
            self._actions.run_rewinds()
            self._effects.record()
            self._effects.raise_if_over(step + 1)

    def _open_update(self, step: int) -> None:
        acted = False
        if not self._started:
            self._start(step)
        elif self._open is not None:  # some optimizer sat the last update out, so its end shows only now
            acted = self._close_update(step) | self._actions.run_rewinds()
        elif self._replay is not None and self._replayed.needs(step, late=True):
            self._effects.take(step, self._replayed.needed(), late=True)
        if self._resting:
            self._wake_averages()
        self._open = step
        self._passes = 0
        self._is_checked = False
        # After a rewind just now, these gradients are of the old weights.
        self._skipping = acted or self._policy.withholds
        if self._skipping and not self._replayed.covers(step + 1):
            self._effects.note(RescueEvent("withheld", step))

    def _start(self, step: int) -> None:
        check_set_up(self._given, self._members, self._ranks)
        if not self.has_met_ranks:
            check_ranks(self._given, self.run.store_group, step)
        self._snapshots.sharing.begin(self.run.store_group)
        self._checker.start()
        self._started = True
        if step in self._replayed.needed() or (
            not self._replayed.covers(step + 1) and self._policy.keep(step)
        ):
            self._effects.take(step, (), late=True)

    def _check_update(self, step: int, index: int, rate: float) -> None:
        optimizer = self._members[index].stepped()
        flagged = (
            len(self._members) == 1
            and not self._skipping
            and takes_a_flag(optimizer)
            and not averaged.of(self._given.model)  # an EMA counts its updates on the host
        )
        skipped = None if self._skipping else self._skipped
        verdict = self._checker.begin(step, rate, index, self._scaled, skipped)
        if flagged:
            self._skippers[index].skip_if(beside(verdict.flag, getattr(optimizer, "found_inf", None)))
        else:
            self._checker.wait()
            self._skipping = self._skipping or verdict.reading.bad

    def _check_later_call(self, step: int, index: int) -> None:
        if not hasattr(self._members[index].stepped(), "found_inf") and self._checker.is_bad_by_now(index):
            self._skipping = True
            message = "a gradient was not finite"
            self._effects.note(RescueEvent("skipped", step, optimizer=index, message=message))

    def _skipped(self, reading: Reading) -> None:
        loss = "" if reading.loss is None else f"; the last loss recorded was {reading.loss:.4g}"
        message = f"a gradient was not finite{loss}"
        evidence = Evidence(numbers={"last_loss": reading.loss})  # a NaN spreads, so no tensor is named
        self._effects.note(RescueEvent("skipped", reading.step, message=message, evidence=evidence))

    def _close_update(self, step: int) -> bool:
        """`step` updates are made. True if it has changed the weights or the rate."""
        self._open = None
        readings = self._checker.readings(self.run.store_group, may_rewind=self._policy.suspects)
        if len(readings) == 1 and self._backlog.takes(step, readings[0]):
            self._checker.watch.after_update(step, is_asked=False)
            return False
        size = self._snapshots.size
        if size != self._room.checked and (
            problem := self._room.follow(size, self._snapshots.sharing.ranks_here)
        ):
            self.run.warn(problem)
        return self._decide(step, readings)

    def _decide(self, step: int, readings: list[Reading]) -> bool:
        self._backlog.catch_up()
        policy, effects, replayed, passes = self._policy, self._effects, self._replayed, self._passes
        if not self.run.shared_state.health_monitor.judges_loss:
            policy.hopeless = _HOPELESS_WITH_ROLLOUTS
        if self._replay is not None and replayed.covers(step):
            if not passes and replayed.needs(step, late=False):
                effects.take(step, replayed.needed())
            for rescue_event in (due := replayed.rewinds(step, passes)):
                effects.replay(rescue_event, step)
            self._checker.watch.after_update(step, is_asked=False)
            return bool(due)
        if policy.memory.factor < 1 and not self.run.replays and not effects.holds_cut:
            policy.cuts.lose()
        policy.cuts.hidden = effects.hidden_cut(step) if policy.memory.factor < 1 else None
        kept = len(policy.kept)
        is_wanted = not kept or (not self.automatic and self._by_hand.wants_snapshot(step))
        orders: list[Order] = policy.keep(step) if is_wanted else []
        for reading in readings:
            orders += policy.decide(step, reading, moved=not passes)
        if policy.memory.clock == _LOSS_DUE and not (policy.memory.baseline.count or self._knows_of_a_loss()):
            self.run.warn("rescue has seen no finite loss, and so no rise of it. Call hook.record(loss=loss)")
        if orders:
            effects.carry_out(orders, policy.kept.steps, step, passes)
        if orders or len(policy.kept) < kept:
            self._snapshots.retain(policy.kept.steps)
        self._checker.watch.after_update(step, is_asked=policy.take_wish_to_look())
        self._backlog.open()
        return bool(orders) and any(isinstance(order, Rewind | Resume | Scale) for order in orders)

    def _knows_of_a_loss(self) -> bool:
        """A new stage may just have begun, or the launcher has said why there is none."""
        return bool(self.run.run_state.no_loss) or math.isfinite(self.run.recorded().get("loss", math.nan))

    def _scaler_steps(self, grad_scaler: Any, optimizer: Any, call: Callable[[], Any]) -> Any:
        first = next(iter(getattr(optimizer, "param_groups", ())), None)
        index = next((i for i, m in enumerate(self._members) if m.stepped_groups[0] is first), None)
        if index is None or self.run.stepper.paused:
            return call()
        self._snapshots.scaler = grad_scaler
        self._scaled = True
        calls = self._calls
        try:
            with self._skippers[index].wrapping():
                result = call()
        finally:
            self._scaled = False
        if calls == self._calls:
            self._left_out.add(index)
        if len(self._left_out) == len(self._members):
            self._left_out = set()
            self._count_pass()
        return result

    def _count_pass(self) -> None:
        """A GradScaler has left a whole update out. Before a run's first update that is normal."""
        if not self._started:
            return
        self.run.stepper.end_open_step()
        step = self.run.step
        if self._open is not None:
            self._close_update(step)
        self._passes += 1
        self._checker.watch.before_call(step)
        if self.automatic:
            self._checker.begin(step, max(self.run.shared_state.last[2], default=0.0), None, True, None)
            self._checker.wait()
        self._decide(step, self._checker.readings(self.run.store_group))
        self._actions.hear_news_with_no_update()
        self._actions.run_rewinds()
        self._effects.record()
        self._effects.raise_if_over(step + self._passes)

    def _rest_averages(self) -> None:
        """Until the next update, so that it does not matter when the script calls `ema.update()`."""
        self._resting = averaged.of(self._given.model)
        for average in self._resting:
            average._resting = True

    def _wake_averages(self) -> None:
        while self._resting:
            self._resting.pop()._resting = False
