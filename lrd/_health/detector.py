"""The detector: points go in one at a time, and now and then an alarm comes out.

A point is only compared with two ready limits and added to a block. When a block is full, its medians join
the run's past, and the rules of `past.py` are asked. So a point is cheap, and memory is constant.
"""

import math
from copy import deepcopy
from operator import sub
from typing import Literal, NamedTuple, Self

from msgspec import Struct

from lrd._health.past import Level, Noise, loss_limit, norm_runaway, thin
from lrd.protocol import Health, HealthEvent

_HUGE = 1e100  # larger values are cut to this, so that no sum overflows and JSON can hold the state
_BLOCK_STEPS, _BLOCK_POINTS, _SPARSE_STEPS = 25, 3, 100
_MOST_POINTS, _MOST_LEVELS = 256, 48
_HELD = 3  # blocks in a row that make a divergence, or its end
_HEALING = 12  # blocks that a loss may take to come down from a jump, if it keeps falling fast
_QUIET_STEPS = 50  # after a spike, more jumps are part of it


class Alarm(NamedTuple):
    step: int
    event: HealthEvent
    text: str  # what was seen, with its numbers
    since: int  # a step from before the trouble
    ends: Health | None = None  # what a `recovered` is the end of


class _Trouble(Struct):
    """A divergence, suspected or announced, and what would end it."""

    kind: Literal["loss", "norm"]
    usual: Level
    since: int
    limit: float
    blocks: int = 0  # while suspected, those above the limit; once announced, those beneath it
    announced: bool = False


class Detector(Struct, omit_defaults=True):
    """Watches one run. It is its own state: msgspec stores it, and `copy` keeps it. For one thread.

    >>> detector = Detector()
    >>> losses = [2 + 100 / (step + 20) for step in range(1000)] + [7.9] * 200
    >>> [alarm[:2] for step, loss in enumerate(losses) for alarm in detector.observe(step, loss)]
    [(1000, 'spike'), (1075, 'diverged')]
    """

    first: int | None = None  # the first step seen
    step: int = -1  # the last one
    start: float | None = None  # the loss before training
    # The block that is filling
    due: int = 0
    losses: list[float] = []
    norms: list[float] = []
    # Earlier blocks
    recent: list[Level] = []  # the last few blocks' own medians
    past: list[Level] = []  # medians of three blocks, ever sparser towards the start
    noise: Noise = Noise()
    last_loss: float | None = None
    last_norm: float | None = None
    trouble: _Trouble | None = None
    # Spikes
    loss_jump: float = _HUGE
    norm_jump: float = _HUGE
    wariness: float = 1.0  # each spike raises it, so that a run of many is not reported line by line
    quiet_until: int = -1
    # NaN and infinity
    non_finite: bool = False
    streak: int = 0  # points in a row that speak against `non_finite`
    streak_from: int = 0

    @property
    def health(self) -> Health:
        if self.non_finite:
            return "non_finite"
        return "diverged" if self.trouble and self.trouble.announced else "ok"

    def copy(self) -> Self:
        return deepcopy(self)

    def observe(self, step: int, loss: float | None, norm: float | None = None) -> tuple[Alarm, ...]:
        """Take one point. Several may share a step, and a step that goes back is a rollback."""
        alarms: tuple[Alarm, ...] = ()
        if step < self.step or self.first is None:
            self._go_back(step)
        self.step = step
        if norm is not None:
            if 0 < norm < self.norm_jump:
                self.norms.append(norm)
            elif 0 < norm < math.inf:
                self.norms.append(min(norm, _HUGE))
                if loss is None or loss < self.loss_jump:
                    alarms = self._spike(
                        "the gradient norm", norm, self.recent[-1].norm if self.recent else 0
                    )
            elif loss == 0 and norm != 0:  # transformers logs a NaN loss as 0, and the norm gives it away
                loss = math.nan
        if loss is None:
            del self.norms[:-_MOST_POINTS]
            return alarms
        if -_HUGE < loss < self.loss_jump and not (self.streak or self.non_finite):
            self.losses.append(loss)
        else:
            alarms += self._odd_loss(loss)
        if step >= self.due or len(self.losses) > _MOST_POINTS:
            alarms += self._end_block()
        return alarms

    def _go_back(self, step: int) -> None:
        """Forget what came after `step`. Trouble that was announced stays, until its end is."""
        if self.first is None or step <= self.first:
            self.first, self.start, self.past = step, None, []
        self.past = [level for level in self.past if self.first + level.age <= step]
        self.losses, self.norms, self.recent = [], [], []
        self.last_loss = self.last_norm = None
        self.loss_jump = self.norm_jump = _HUGE
        self.due, self.quiet_until, self.streak = step + _BLOCK_STEPS, -1, 0
        if self.trouble and not self.trouble.announced:
            self.trouble = None

    def _odd_loss(self, loss: float) -> tuple[Alarm, ...]:
        alarms: tuple[Alarm, ...] = ()
        if finite := math.isfinite(loss):
            self.losses.append(max(-_HUGE, min(loss, _HUGE)))
            if loss >= self.loss_jump and self.recent:
                alarms = self._spike("the loss", loss, self.recent[-1].loss)
        if finite != self.non_finite:
            if self.streak and finite:
                alarms += self._note(self.streak_from, "the loss was NaN or infinite for a moment")
            self.streak = 0
            return alarms
        if not self.streak:
            self.streak_from = self.step
        self.streak += 1
        steps = self.step - self.streak_from + 1
        # A GradScaler that skips every update holds the step still, so points alone can do it too.
        if not ((self.streak >= 3 and steps >= 10) or steps > _SPARSE_STEPS or self.streak >= 100):
            return alarms
        self.non_finite, self.streak, since = not finite, 0, self.streak_from
        if finite:
            text = f"the loss is finite again, at {loss:.4g}"
            return (Alarm(self.step, "recovered", text, since, "non_finite"),)
        text = f"the loss has been NaN or infinite since step {since:,}"
        text += f"; it was {self.past[-1].loss:.4g} before" if self.past else ""
        calm = (
            self._before(self.past[-1]) if self.past else self.first or 0
        )  # a loss blows up before it overflows
        return (Alarm(self.step, "non_finite", text, self.trouble.since if self.trouble else calm),)

    def _spike(self, what: str, value: float, usual: float) -> tuple[Alarm, ...]:
        return self._note(self.step, f"{what} jumped to {value:.4g}, from about {usual:.4g}")

    def _note(self, step: int, text: str) -> tuple[Alarm, ...]:
        quiet = step <= self.quiet_until or self.trouble or self.non_finite
        self.quiet_until = step + _QUIET_STEPS
        if quiet:
            return ()
        self.wariness = min(self.wariness * 1.3, 100)
        return (Alarm(step, "spike", text, step),)

    def _end_block(self) -> tuple[Alarm, ...]:
        losses, norms = self.losses, self.norms
        del norms[:-_MOST_POINTS]
        if self.start is None and losses:
            self.start = losses[0]
        if self.step < self.due:  # many micro-batches to a step: half of them tell as much
            del losses[::2], norms[::2]
            return ()
        if len(losses) < (_BLOCK_POINTS if self.step < self.due + _SPARSE_STEPS - _BLOCK_STEPS else 1):
            return ()
        assert self.first is not None
        assert self.start is not None
        block = Level(self.step - self.first, _median(losses), _median(norms) if norms else 0.0)
        if not self.past:
            self.start = min(self.start, block.loss)  # whether the first loss was unlucky or then exploded
        self.recent = [*self.recent[1 - _HELD :], block]
        alarms = self._judge(block, self.start)
        self.last_loss, self.last_norm = losses[-1], norms[-1] if norms else None
        self.losses, self.norms, self.due = [], [], self.step + _BLOCK_STEPS
        return alarms

    def _judge(self, block: Level, start: float) -> tuple[Alarm, ...]:
        if self.trouble and self.trouble.announced:
            return self._look_for_end(self.trouble, block)
        if self.trouble is None and self.past:
            self.trouble = self._suspect_loss(block, start)
        if (trouble := self.trouble) and block.loss > trouble.limit:
            return self._confirm(trouble, block)  # the past takes in nothing suspect
        self.trouble = None
        self._remember(block)
        now = self.past[-1]
        if now.norm and (low := norm_runaway(self.past, start, self.noise)):
            since = self._before(next(old for old in reversed(self.past) if 0 < old.norm <= 1.5 * low.norm))
            self.trouble = _Trouble("norm", now, since, max(now.norm / 2, 2 * low.norm), announced=True)
            text = (
                f"the loss has stalled at {now.loss:.4g}, while the gradient norm grew "
                f"{now.norm / low.norm:.1f} times, from {low.norm:.3g} at step {self._step_of(low):,} "
                f"to {now.norm:.3g}"
            )
            return (Alarm(self.step, "diverged", text, since),)
        return ()

    def _suspect_loss(self, block: Level, start: float) -> _Trouble | None:
        best = min([level.loss for level in self.past])
        if len(self.past) >= 8 and min(best, block.loss) > 30 * start > 3 and block.loss >= best:
            return _Trouble(
                "loss", Level(0, start, 0), self.first or 0, 10 * start
            )  # it never trained at all
        margin = self.noise.margin(best)
        if block.loss <= best + margin:
            return None
        limit = loss_limit(self.past, start, self.noise)
        if limit is None or block.loss <= limit.loss:
            return None
        calm = next(old for old in reversed(self.past) if old.loss <= limit.usual.loss + margin / 2)
        return _Trouble("loss", limit.usual, self._before(calm), limit.loss)

    def _confirm(self, trouble: _Trouble, block: Level) -> tuple[Alarm, ...]:
        trouble.blocks += 1
        usual = trouble.usual.loss
        healing = block.loss - usual < 0.7 * (self.recent[0].loss - usual) and block.loss < 5 * abs(usual)
        if trouble.blocks < (_HEALING if healing else _HELD):
            return ()
        trouble.announced, trouble.blocks = True, 0
        trouble.limit = min(trouble.limit, max(usual + self.noise.margin(usual), (usual + trouble.limit) / 2))
        text = (
            f"the loss stays at {block.loss:.4g}; it was {usual:.4g} at step {self._step_of(trouble.usual):,}"
        )
        return (Alarm(self.step, "diverged", text, trouble.since),)

    def _look_for_end(self, trouble: _Trouble, block: Level) -> tuple[Alarm, ...]:
        usual = trouble.usual.loss
        if trouble.kind == "loss":
            well = block.loss <= trouble.limit
        else:  # the norm is down with no harm done, or the loss falls again whatever the norm does
            margin = self.noise.margin(usual)
            well = block.loss < usual + (margin / 2 if block.norm <= trouble.limit else -margin / 2)
        trouble.blocks = trouble.blocks + 1 if well else 0
        if trouble.blocks < _HELD:
            return ()
        self.trouble = None
        if trouble.kind == "norm":  # or the same growth would be announced again
            self.past = [Level(level.age, level.loss, 0.0) for level in self.past]
        self._remember(block)
        text = f"the loss is at {block.loss:.4g}" + f", and the gradient norm at {block.norm:.3g}" * bool(
            block.norm
        )
        return (Alarm(self.step, "recovered", text, trouble.since, "diverged"),)

    def _remember(self, block: Level) -> None:
        """Add a calm block to the past, and set the limits for spikes from it."""
        past, now = self.past, block
        if len(self.recent) == _HELD:
            one, two, _ = self.recent
            now = Level(
                block.age,
                sorted((one.loss, two.loss, block.loss))[1],
                sorted((one.norm, two.norm, block.norm))[1],
            )
        past.append(now)
        if len(past) > _MOST_LEVELS:
            thin(past)
        noise = self.noise = self._new_noise()
        self.wariness = 1 + (self.wariness - 1) * 0.97
        if len(past) >= _HELD:
            size = max(abs(now.loss), abs(self.start or 0) / 5)
            self.loss_jump = min(now.loss + max(7 * noise.loss, size / 10) * self.wariness, _HUGE)
            peak = max([level.norm for level in past]) / 10  # a norm near 0 jumps tenfold at any hard batch
            jump = max(now.norm, peak) * max(5, math.exp(min(6 * noise.norm, 10))) * self.wariness
            self.norm_jump = min(jump, _HUGE) if now.norm else _HUGE

    def _new_noise(self) -> Noise:
        """Early blocks count for more, and one wild block can at most triple the estimate that it joins."""
        old, weight = self.noise, max(0.1, 2 / (len(self.past) + 1))
        loss, norm = _stride(self.last_loss, self.losses), old.norm
        loss = min(loss, 5 * old.loss) if old.loss else loss
        if self.norms:
            logs = list(map(math.log, self.norms))
            norm = _stride(math.log(self.last_norm) if self.last_norm else None, logs)
        return Noise(
            old.loss + weight * (loss - old.loss), old.norm + weight * (norm - old.norm), len(self.losses)
        )

    def _before(self, level: Level) -> int:
        """Where its block began: a calm median may hide the first steps of trouble."""
        return (self.first or 0) + max(level.age - _BLOCK_STEPS, 0)

    def _step_of(self, level: Level) -> int:
        return (self.first or 0) + level.age


def _median(values: list[float]) -> float:
    return sorted(values)[(len(values) - 1) // 2]


def _stride(before: float | None, values: list[float]) -> float:
    """The mean distance from one value to the next."""
    total = sum(map(abs, map(sub, values, values[1:])))
    return (total + (0 if before is None else abs(values[0] - before))) / len(values)
