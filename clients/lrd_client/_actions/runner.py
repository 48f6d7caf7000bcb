"""The callback that keeps a hook's queue of actions up to date, and what `hook.run_actions()` does."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from lrd._errors import Refused
from lrd._steering import action_queue
from lrd._text import span
from lrd.protocol import Action, ActionQueue, ActionReport, Override, OverrideSet, derived
from lrd_client._actions.all_ranks import Functions
from lrd_client._actions.executor import Executor, amend
from lrd_client._actions.rounds import ActionNews, SkippedUpdates, await_news
from lrd_client._actions.saving import Rewinder
from lrd_client._actions.triggers import Triggers
from lrd_client._callback import Callback, RunContext
from lrd_client._daemon.action_state import ActionState
from lrd_client._log import log
from lrd_client._torch.damage import DamageCheck

DAEMON_GONE_SECONDS = 60.0
_JOIN = (
    "the script uses Join, under which a rank that has run out of input runs no action",
    "Give every rank the same number of batches, and do without Join.",
)


class ActionRunner(Callback):
    """An action comes from the daemon or from the trainer itself. Either way it enters with rank 0's news,
    so that all ranks hold the same queue. It runs between updates, so this seldom asks for one.
    """

    name = "action_queue"

    def __init__(
        self, functions: Functions, state: ActionState, check: DamageCheck | None, stop_on: tuple[int, ...]
    ) -> None:
        self.busy = False  # inside `run_due`
        self.executor = Executor(functions, state, check)
        self._state = state
        self._stop_on = stop_on
        self.triggers = Triggers(state)
        # The session that has made the latest update. After a load it serves until the next one.
        self._active: RunContext | None = None
        self._started = False  # the latest session has made an update
        self._saved: ActionQueue | None = None
        self._announced: tuple[Action, ...] | None = None  # None until a session's first plan
        self._skipped = SkippedUpdates()
        self._passed_on: OverrideSet | None = None  # the last one passed on between updates
        self._is_registered = False

    def show(self, **abilities: Any) -> None:
        """Let the daemon know what the script has proved able to do."""
        self._state.abilities = replace(self._state.abilities, **abilities)
        if self._active is not None:
            self._active.wake_connection()

    def note_save(self, path: str) -> None:
        """A framework has just written a checkpoint of its own."""
        if self.executor.saves.own_damage() is None:
            self.executor.saves.note(self.run.step, path)
            self.run.shared_state.health_monitor.circumstances.note_save(self.run.step, path)
            self.show(own_save=(self.run.step, path))

    def offer_rewinds(self, rewinder: Rewinder | None) -> None:
        self.executor.saves.rewinder = rewinder
        self.show(rewinds=rewinder is not None, rescues=rewinder is not None and rewinder.automatic)

    def run_rewinds(self) -> bool:
        """As an update ends, when no gradient is half accumulated. True if one was due."""
        if self._active is None or not self._state.action_queue.ahead or self.busy:
            return False
        return self.executor.run_due(self._active, others=False)

    def look_again(self) -> None:
        """Have the next `run_actions()` call `before_actions`, even with no news."""
        self._state.due = 0

    def hear_news_with_no_update(self) -> None:
        """A GradScaler has left an update out. A rewind must arrive even if it leaves all out from now on."""
        if (run := self._active) is None or self.busy:
            return
        if run.store_group is None:
            self._take(self._local_news(run), run.step, run.step)
        else:
            self.called_again(run.step)

    def new_stage(self, reason: str) -> None:
        """At once on this rank, since the next loss may show it. Then on all, and on record, as an action."""
        self.run.begin_stage(reason)
        if self.run.is_rank_zero:
            self._state.ask(Action("", "new_stage", "new-stage", reason=reason))

    def refuse_join(self) -> None:
        if self._stop_on:
            raise Refused(f"stop_on= cannot work: {_JOIN[0]}", f"Leave stop_on out. Or: {_JOIN[1]}")
        self.show(obstacle=_JOIN)

    # As a callback.

    def start(self, run: RunContext, saved: ActionQueue | None) -> None:
        self._saved = saved
        self._started = False
        self.triggers.listen(self._stop_on)

    def before_first_update(self) -> None:
        merged = self._after_load(None if self.run.replays else self._saved)
        self._active = self.run
        self._started = True
        self._passed_on = self._announced = None
        self._is_registered = False
        self._skipped = SkippedUpdates()
        self._state.due = 0
        self._state.amend(lambda _: merged)
        self.triggers.start()
        self.executor.start()

    def next_step(self) -> float:
        """A new stage needs nothing of the script, so it does not wait for `run_actions()`."""
        ahead = self._state.action_queue.ahead
        return 0 if ahead and any(action.name == "new_stage" for action in ahead) else math.inf

    def after_update(self, step: int) -> None:
        if self._active is not None:
            self.executor.begin_stages(self._active)

    def state(self) -> ActionQueue | None:
        queue = self._state.action_queue if self._started else self._after_load(self._saved)
        return action_queue.for_checkpoint(queue)

    def close(self) -> None:
        self._active = None
        self.executor.close()
        self.triggers.close()

    def before_poll(self, step: int) -> None:
        if self._active is not None and (self._stop_on or self._state.action_queue.ahead):
            self.triggers.check(self._active)

    def on_news(self, override_set: OverrideSet | None, asked: tuple[Action, ...], step: int) -> None:
        if override_set is not None and (override_set.actions or asked or self._state.action_queue.serial):
            self._take(ActionNews(list(override_set.actions), override_set.revision, asked), step, step + 1)
        elif asked:
            self._take(ActionNews(asked=asked), step, step + 1)

    def after_plan(self, step: int) -> None:
        """Move or cancel each `--then` with its override, and name what is coming."""
        if (run := self._active) is None:
            return
        held = {override.id: override for override in run.overrides if not override.ending}
        if self._announced is None:
            self._announced = ()
            self._stop_again(run, held, step)
        if self._state.action_queue.ahead:
            follow = partial(action_queue.follow_overrides, held=held, is_outranked=run.is_outranked)
            amend(run, partial(follow, step=step))
        if not run.is_rank_zero:
            return
        coming = tuple(a for a in self._state.action_queue.ahead if (a.at is None) != (a.time is None))
        for action in coming:
            if action not in self._announced and (action.at is None or action.at > step):
                _announce_due(run.shown_name, action)
        self._announced = coming

    def _stop_again(self, run: RunContext, held: Mapping[str, Override], step: int) -> None:
        """A cooldown that was to end the run still does, or the run would train on at its last rate."""
        for key in action_queue.stopped_before(self._state.action_queue, held):
            if not run.is_outranked(held[key], step):
                same_on_all_ranks = derived(run.run_state.token, key)[:8]
                stop = action_queue.stop_again(same_on_all_ranks, held[key], step, run.shown_name)
                amend(run, partial(action_queue.add, action=stop, step=step, earliest=step))
        for action in self._state.action_queue.ahead:
            change = held.get(action.after or "")
            if action.name != "stop" or change is None or change.is_waiting:
                continue
            if (action_queue.end_of(change) or 0) > step:
                continue
            if run.is_outranked(change, step):  # somebody has given it a rate to go on at
                amend(run, partial(action_queue.record, report=ActionReport(action, "cancelled", step)))
            elif action.reason and not action.save:
                run.warn(action.reason)

    def _after_load(self, saved: ActionQueue | None) -> ActionQueue:
        present = self._state.action_queue if self.run.continues_lineage else ActionQueue()
        return action_queue.after_load(present, saved)

    # Inside `hook.run_actions()`.

    def called_again(self, step: int) -> None:
        """No update was made since the last call. Among ranks, news comes with updates, or else here."""
        first_step = self._active.run_state.origin.step if self._active else step
        if self.busy or not self._skipped.count(step, first_step):
            return
        self.run.stepper.start_early()
        if (run := self._active) is None or (group := run.store_group) is None:
            return
        self.triggers.check(run)
        with suppress(RuntimeError):
            if news := self._skipped.exchange(group, partial(self._news, run)):
                self._take(news, run.step, run.step)

    def run_due(self) -> None:
        if self.busy:  # a function has called `run_actions()`
            return
        self._state.due = math.inf  # before looking, so that news arriving meanwhile is not missed
        if not self._state.abilities.runs_actions:
            self.show(runs_actions=True)
        if (run := self._active) is None:
            return
        self.busy = True
        try:
            if not self._is_registered and (group := run.store_group) is not None:
                self._is_registered = True
                with suppress(RuntimeError):
                    group.register_caller()
            self.triggers.check(run)
            run.before_actions()
            if run.store_group is None:
                self._take(self._local_news(run), run.step, run.step)
            self.executor.run_due(run)
            while self._state.pause_ends is not None and self._active is not None:
                if (news := self._await_news(run)).dead_rank is not None:
                    self._leave_pause(run, news.dead_rank)
                    break
                self._take(news, run.step, run.step)
                self.executor.run_due(run)
        finally:
            self.busy = False
            self.executor.set_pause(run, None)
            self._state.note_due()

    def _await_news(self, run: RunContext) -> ActionNews:
        """Paused: wait until rank 0 has news for all."""
        alone = 0.0
        heard = run.connection and run.connection.heard

        def look(napped: float) -> ActionNews | None:
            nonlocal alone, heard
            self.triggers.check(run)
            if not run.is_rank_zero:
                return None
            before = heard
            heard = run.connection and run.connection.heard
            alone = alone + napped if heard == before else 0.0
            news = self._local_news(run, alone)
            return news if news.offered is not None or news.asked else None

        try:
            return await_news(run.store_group, look)
        except RuntimeError:
            self._state.ask(Action("", "unpause", "unpause", reason="the ranks cannot reach each other"))
            return ActionNews(asked=self._state.asked)

    def _leave_pause(self, run: RunContext, dead_rank: int) -> None:
        """With no barrier, which would wait for that rank. The job then ends as it would without lrd."""
        trouble = f"rank {dead_rank} has died or frozen during the pause"
        remedy = "The other ranks go on. Look at that rank's output."
        action = Action(derived(run.run_state.token, time.time())[:8], "pause", "pause")
        self.executor.set_pause(run, None)
        self.executor.report(run, ActionReport(action, "failed", run.step, trouble=trouble, remedy=remedy))
        self.executor.await_journal(run)

    def _local_news(self, run: RunContext, alone: float = 0.0) -> ActionNews:
        """What this process knows that the action queue does not. `alone`: seconds without the daemon."""
        if time.monotonic() >= (self._state.pause_ends or math.inf):
            self._state.ask(Action("", "unpause", "unpause", reason="its time is up"))
        elif alone >= DAEMON_GONE_SECONDS:
            log.warning("%s: the daemon has been gone for %s, so the pause ends", run.shown_name, span(alone))
            self._state.ask(Action("", "unpause", "unpause", reason="the daemon was gone"))
        override_set = run.connection.override_set if run.connection else None
        if override_set is None or override_set is self._passed_on:
            return ActionNews(asked=self._state.asked)
        self._passed_on = override_set
        held = self._state.action_queue
        # A `--then` must come with its override, or it would seem to have lost it.
        offered = [a for a in override_set.actions if a.after is None or action_queue.state_of(held, a.id)]
        return ActionNews(offered, override_set.revision, self._state.asked)

    def _news(self, run: RunContext) -> ActionNews | None:
        """On rank 0, news that would change the action queue. It is offered again until all have taken it."""
        if not run.is_rank_zero:
            return None
        self._passed_on = None
        step = run.step
        held = self._state.action_queue
        news = self._local_news(run)
        taken = _with_news(held, news, step, step)
        return news if (taken.ahead, taken.reports) != (held.ahead, held.reports) else None

    def _take(self, news: ActionNews, step: int, earliest: int) -> None:
        run = self._active or self.run
        self._state.asked = tuple(action for action in self._state.asked if action not in news.asked)
        amend(run, partial(_with_news, news=news, step=step, earliest=earliest))
        if self._active is not None:
            self.triggers.check_time(run)


def _with_news(held: ActionQueue, news: ActionNews, step: int, earliest: int) -> ActionQueue:
    if news.offered is not None:
        held = action_queue.adopt(held, news.offered, news.revision, step, earliest)
    for action in news.asked:
        held = action_queue.add(held, action, step, earliest)
    return held


def _announce_due(run: str, action: Action) -> None:
    when = time.ctime(action.time) if action.at is None else f"step {action.at:,}"
    log.info("%s: %s is due at %s (action %s)", run, action.text, when, action.id)
