"""Every decision of a rescue. No torch, no I/O and no clock, so ranks that feed it alike act alike.

After each update `Policy.decide` takes a `Reading`, and returns orders.

    training ──trouble: rewind──────────────► trial
    trial ────the restored weights do well──► training, at a lower rate if the rate may be the cause
    trial ────they do badly too: new data───► training, with whichever weights did better
    trial ────an opinion keeps coming back──► training, at the run's own rate: rescue stands down
    any ──────proof keeps coming back───────► over: rescue gives up

Proof is a damaged tensor, or gradients that stay NaN. A high loss is an opinion. During a trial, updates are
withheld: a rate that is too high would spoil the restored weights at once, and would look like new data.

Time is counted in readings, because the step stands still while a GradScaler skips.
"""

import math
from statistics import fmean, median

from msgspec.structs import replace

from lrd._health.baseline import LossBaseline
from lrd._health.detector import Detector
from lrd.protocol import Evidence
from lrd_client._rescue.cuts import HIGH, MOST_REWINDS, SOON, Cuts, Memory
from lrd_client._rescue.opinion import SELDOM, Opinion
from lrd_client._rescue.orders import (
    CHANGE_UNDONE,
    AcceptLeap,
    Damage,
    GiveUp,
    Keep,
    NewLevel,
    NonFinite,
    Order,
    Reading,
    Resume,
    Rewind,
    Scale,
    StandDown,
)
from lrd_client._rescue.snapshot_index import SnapshotIndex, SnapshotInfo
from lrd_client._rescue.trial import JUDGED, Trial
from lrd_client._rescue.weight_leaps import WeightLeaps

NON_FINITE, HOPELESS = 10, 100  # updates in a row
_MOST_HIGH = 40  # losses in a row
_PROBATION = 100  # updates in which a leap of the rate may show its harm
_STALE = 2  # readings that may still be about the old weights: one is read late, and one recorded late
_AFTER_CHANGE = 3  # losses that may show what the script's change has done
_CREEP = 0.4  # of the usual margin: under a cut, a slow rise this high is trouble too
_FIRST_LOOK = 10  # updates
_STOOD_DOWN = 1000  # readings


class Policy:
    """`kept` lists the snapshots that must exist once the orders are carried out."""

    def __init__(self, snapshots: int, every: int, memory: Memory | None = None) -> None:
        self.kept = SnapshotIndex(snapshots, every)
        self.memory = memory or Memory()
        self.is_over = False
        self.hopeless = HOPELESS
        self.cuts = Cuts(self.memory)
        self._opinion = Opinion(self.memory, self.cuts, self._rate_has_risen)
        self._leaps = WeightLeaps(self.memory)
        self._trial: Trial | None = None
        self._stale = 0
        self._calm = 0  # the last step with a loss near the usual
        self._sound = 0  # the last step at which a look found no damage
        self._wants_look = False
        self._changed_at: int | None = None  # the step of the first snapshot with the script's latest change
        self._after_change = 0
        self._was_high = False  # the loss, just before that change
        self._non_finite = 0  # in a row
        self._unfelt: Damage | None = None  # beside a change. The next loss must show that it does no harm

    @property
    def withholds(self) -> bool:
        return self._trial is not None or self.is_over

    @property
    def is_quiet(self) -> bool:
        """No trouble, cut or change is being followed."""
        is_busy = (
            self._opinion.high or self._non_finite or self._stale or self._after_change or self.withholds
        )
        return not (is_busy or self.cuts.leap) and self._changed_at is None and self.memory.factor == 1

    @property
    def suspects(self) -> bool:
        return bool(self._opinion.high)

    def take_wish_to_look(self) -> bool:
        wish, self._wants_look = self._wants_look, False
        return wish

    def keep(self, step: int) -> list[Order]:
        """Take a snapshot if one is due, however the run is doing."""
        return self._keep(step) if self.kept.is_due(step) else []

    def decide(self, step: int, reading: Reading, *, moved: bool = True) -> list[Order]:
        """`step` updates are made. `moved` is False if a GradScaler has just left one out."""
        memory = self.memory
        memory.clock += 1
        self._wants_look |= memory.clock == _FIRST_LOOK  # to see the optimizers' state while it is sound
        self._opinion.follow(reading)
        if self.is_over:
            return []
        orders = self._begin_stage(step) if reading.new_stage else []
        if (damage := reading.damage or self._unfelt) is not None:
            return [*orders, *self._face_damage(step, reading, damage)]
        if reading.looked is not None:
            self._note_sound(reading.looked)
        if reading.changed:
            orders += self._follow_change(step if moved else step + 1)
        if moved and self._changed_at is not None and self.kept[-1].step < self._changed_at <= step:
            return [*orders, *self._keep(step)]
        if self._stale:
            self._stale -= 1
            return orders
        return [*orders, *self._go_on(step, reading, moved)]

    def trusted(self) -> list[int]:
        """The snapshots that calm updates have followed, newest first."""
        return self._from(self._trusted()) if self.kept else []

    def doubt(self, latest: Reading) -> str | None:
        """Why the present weights may be ruined, though `decide` would want more readings to be sure."""
        damage, in_trial = latest.damage, self._trial is not None
        if damage is not None and not self._leaps.is_learning(latest, damage, in_trial=in_trial):
            return damage.text
        if self.withholds or latest.changed or latest.new_stage:
            return None
        if self._after_change or self._changed_at is not None:
            return None
        loss = self._opinion.high[-1].loss if latest.loss is None and self._opinion.high else latest.loss
        if loss is not None and self._opinion.is_high(loss):
            return self._rise_to(loss)
        return None

    def rewind_one_now(self, step: int, latest: Reading) -> Rewind | None:
        """For a save, which cannot wait for another loss."""
        if self.kept and latest.damage is not None and self._may_go_back_alone(latest, latest.damage):
            return self._rewind_one(step, latest.damage)
        return None

    def what_else_is_undone(self, to_step: int, has_just_changed: bool = False) -> str:
        """For the end of a rewind's message."""
        return CHANGE_UNDONE if has_just_changed or self._lacks_change(to_step) else ""

    def go_back_to(self, step: int) -> None:
        """A rewind that the policy has not ordered."""
        self._trial, self.is_over, self._non_finite = None, False, 0
        self._go_back(self.kept.at_or_before(step))

    def _go_on(self, step: int, reading: Reading, moved: bool) -> list[Order]:
        memory, loss = self.memory, reading.loss
        self.cuts.follow(reading.step, reading.rate)
        if reading.bad:
            self._non_finite += 1
        elif moved or loss is not None:
            self._non_finite = 0
        self._wants_look |= self._non_finite == 2
        if self._trial is not None:
            return self._judge(self._trial, step, math.nan if reading.bad else loss)
        if self._non_finite:
            return self._face_non_finite(step)
        if not moved:
            return []
        if self.cuts.leap and reading.step >= self.cuts.leap.step + _PROBATION:
            self.cuts.leap = None
        if loss is None:
            self._calm = self._calm if memory.baseline.count and not self._opinion.is_seldom else reading.step
        elif orders := self._watch(step, reading, loss):
            return orders
        if memory.factor == 1:
            return [] if self._opinion.high else self.keep(step)
        baseline = memory.baseline
        creeps = self.cuts.is_wary and baseline.smooth > baseline.level + 2 * baseline.noise
        if self._opinion.high or creeps:
            return self.cuts.end_if_needless()
        return [*(self.cuts.end_if_needless() or self.cuts.ease()), *self.keep(step)]

    # Snapshots

    def _keep(self, step: int) -> list[Order]:
        self.kept.add(self._info(step), self._trusted() if self.kept and self._calm else None)
        self._wants_look |= len(self.kept) > 1
        return [Keep()]

    def _info(self, step: int) -> SnapshotInfo:
        return SnapshotInfo(step, self.memory.baseline, self.memory.detector.copy())

    def _trusted(self) -> SnapshotInfo:
        leap = self.cuts.leap
        return self.kept.trusted(self._calm, min(self._sound, leap.step) if leap else self._sound)

    def _from(self, snapshot: SnapshotInfo) -> list[int]:
        return [step for step in reversed(self.kept.steps) if step <= snapshot.step]

    def _go_back(self, snapshot: SnapshotInfo) -> None:
        self.kept.drop_after(snapshot.step)
        self.memory.baseline, self.memory.detector = snapshot.baseline, snapshot.detector.copy()
        self._stale, self._opinion.high = _STALE, []
        self._changed_at = self._unfelt = None
        self._was_high = False

    # What the script does on purpose

    def _follow_change(self, step: int) -> list[Order]:
        self._was_high |= bool(self._opinion.high)
        self._changed_at, self._after_change, self._opinion.high = step, _AFTER_CHANGE, []
        if (trial := self._trial) is None:
            return []
        self._trial = None
        self.kept.drop_after(trial.restored.step)
        return [Resume("the script has changed the restored weights, so training goes on from them")]

    def _begin_stage(self, step: int) -> list[Order]:
        """No earlier loss judges a later one. Proof still counts, so the snapshots stay."""
        memory, trial = self.memory, self._trial
        memory.baseline = LossBaseline()
        memory.detector = Detector()
        memory.new_data = ()
        memory.stood_down_until = 0
        memory.sound_loss = 0.0
        self.cuts.leap = None
        self.kept[:] = [self._info(snapshot.step) for snapshot in self.kept]
        self._opinion.high = []
        self._stale = _STALE
        self._leaps.young_from = step
        if trial is None:
            return []
        self._trial = None
        orders: list[Order] = [Resume("a new stage has begun, so the earlier loss judges nothing")]
        if trial.aside is not None:
            orders.append(Rewind(trial.aside, "a new stage has begun, so the higher loss was meant"))
        return orders

    def _note_sound(self, step: int) -> None:
        """The snapshots from before a change go only now, as the first one after it might hold damage."""
        self._sound = step
        if self._changed_at is not None and self._changed_at <= min(step, self.kept[-1].step):
            self.kept.drop_before(self._changed_at)
            self._changed_at, self._was_high = None, False

    def _take_as_usual(self, step: int, baseline: LossBaseline, loss: float, noise: float) -> list[Order]:
        memory = self.memory
        self._leaps.young_from = step
        memory.baseline = replace(baseline, smooth=loss, level=loss, noise=max(baseline.noise, noise))
        memory.detector = Detector()
        self.cuts.leap = None
        self.kept[-1] = self._info(self.kept[-1].step)  # from now on, this is how those weights do
        return [NewLevel()]

    # Proof

    def _face_damage(self, step: int, reading: Reading, damage: Damage) -> list[Order]:
        has_waited, self._unfelt = self._unfelt is not None, None
        if self._leaps.is_meant(reading, damage, in_trial=self._trial is not None):
            return [AcceptLeap(), *(self._follow_change(step + 1) if reading.changed else ())]
        self.cuts.follow(reading.step, reading.rate)
        if reading.changed:
            self._changed_at = step + 1
        is_alone = self._may_go_back_alone(reading, damage)
        if is_alone and not has_waited:
            self._unfelt = damage
            return []
        self._leaps.undone = damage.evidence.tensor if damage.is_written else None
        if is_alone:
            return [self._rewind_one(step, damage)]
        self._non_finite = 0
        why = damage.text
        if reading.loss is not None and self._opinion.is_high(reading.loss):
            self._opinion.high.append(reading)
        if self._opinion.high:
            why = f"{self._rise_to(self._opinion.high_loss())}, and {why}"
        blames_rate = self._opinion.may_be_the_rate(damage)
        snapshot = self._trusted() if blames_rate else self.kept.at_or_before(self._sound)
        if damage.is_written and not blames_rate:
            why += ". The script has written it; if that was meant, write it with load_state_dict"
        loss = self._opinion.high_loss() if self._opinion.high else reading.loss
        evidence = self._evidence(snapshot, loss, damage.evidence)
        return self._rewind_on_proof(snapshot, why, evidence, blames_rate=blames_rate)

    def _lacks_change(self, snapshot_step: int) -> bool:
        return self._changed_at is not None and snapshot_step < self._changed_at

    def _may_go_back_alone(self, reading: Reading, damage: Damage) -> bool:
        """A whole rewind would undo a change, and nothing says that the damage has spread from its tensor."""
        if not (reading.changed or self._lacks_change(self.kept.at_or_before(self._sound).step)):
            return False
        if damage.weight is None or reading.bad or self._non_finite or self._opinion.high or self.withholds:
            return False
        if self._was_high or self._rate_has_risen(2) or self.memory.is_last_proof:
            return False
        return reading.loss is None or not self.memory.baseline.is_ruin(reading.loss)

    def _rewind_one(self, step: int, damage: Damage) -> Rewind:
        """It needs no trial: the change may raise the loss, so the loss could not judge it."""
        memory, snapshot = self.memory, self.kept.at_or_before(self._sound)
        self.cuts.begin_trouble(snapshot.baseline)
        memory.proofs += 1
        memory.expect_trouble_soon()
        self.kept.drop_after(snapshot.step)
        self._leaps.judged_at, self._unfelt = step, None
        self._follow_change(step + 1)
        evidence = self._evidence(snapshot, None, damage.evidence)
        return Rewind(snapshot.step, damage.text, evidence, damage.weight)

    def _face_non_finite(self, step: int) -> list[Order]:
        if NON_FINITE != self._non_finite < self.hopeless:
            return []
        why = f"a gradient was NaN or infinite {self._non_finite} times in a row"
        snapshot = self._trusted()
        evidence = self._evidence(snapshot, None, Evidence(numbers={"skipped": self._non_finite}))
        if self._non_finite >= self.hopeless:
            return self._give_up(snapshot, why, evidence)
        return [NonFinite(why), *self._rewind_on_proof(snapshot, why, evidence, blames_rate=True)]

    def _rewind_on_proof(
        self, snapshot: SnapshotInfo, why: str, evidence: Evidence, *, blames_rate: bool
    ) -> list[Order]:
        memory = self.memory
        self.cuts.begin_trouble(snapshot.baseline)
        why += self.what_else_is_undone(snapshot.step)
        if memory.is_last_proof:
            return self._give_up(snapshot, f"{why}, after {memory.proofs} rewinds in a row", evidence)
        memory.proofs += 1
        memory.expect_trouble_soon()
        self._go_back(snapshot)
        self._trial = Trial(snapshot, why, evidence, memory.clock, is_proven=True, blames_rate=blames_rate)
        return [Rewind(snapshot.step, why, evidence)]

    def _give_up(self, snapshot: SnapshotInfo, why: str, evidence: Evidence) -> list[Order]:
        self._go_back(snapshot)
        self._trial = None
        self.is_over = True
        self.memory.strikes = self.memory.proofs = 0  # a resume is a person's decision to try again
        return [Rewind(snapshot.step, f"{why}. Nothing helps, so rescue gives up", evidence), GiveUp(why)]

    def _evidence(self, snapshot: SnapshotInfo, loss: float | None, seen: Evidence) -> Evidence:
        """What was `seen`, with the loss and the rate as they are now, and as they were at `snapshot`."""
        then, rate = snapshot.baseline, self.cuts.rate
        numbers = {**seen.numbers, "lr": rate}
        if then.count:
            numbers |= {"usual_loss": then.level, "usual_lr": then.rate}
        if loss is not None:
            numbers["loss"] = loss
        has_risen = 0 < 1.2 * then.peak_rate < rate
        before = f"the rate rose from {then.rate:.3g} to {rate:.3g}" if has_risen else None
        return replace(seen, numbers=numbers, before=before)

    # Opinion

    def _rate_has_risen(self, times: float) -> bool:
        """Beyond any that the run had borne before the trouble."""
        return bool(self.kept) and 0 < times * self._trusted().baseline.peak_rate < self.cuts.rate

    def _rise_to(self, loss: float) -> str:
        return f"the loss rose from {self.memory.baseline.level:.4g} to {loss:.4g}"

    def _watch(self, step: int, reading: Reading, loss: float) -> list[Order]:
        memory, is_wary = self.memory, self.cuts.is_wary
        baseline = memory.baseline = memory.baseline if is_wary else memory.baseline.at_rate(reading.rate)
        # No margin is less than this much noise, which is quicker to ask.
        is_above = loss > baseline.level + 5 * baseline.noise and loss > baseline.level + baseline.margin
        if self._after_change:
            self._after_change -= 1
            if is_above and not self._rate_has_risen(2):
                return self._take_as_usual(step, baseline, loss, (loss - baseline.level) / 5)
        if is_above and self._opinion.is_high(loss):
            self._opinion.add_high(reading)
            self._wants_look |= len(self._opinion.high) == 2
            if len(self._opinion.high) < self._opinion.patience() or self._changed_at is not None:
                return []
            if not self._opinion.is_healing():
                high = self._opinion.high_loss()
                return self._rewind_on_opinion(step, self._trusted(), self._rise_to(high), high)
            self._opinion.high.pop()  # it is taken in below, with the others
        if is_above and memory.clock < memory.stood_down_until:
            memory.stood_down_until = memory.clock + _STOOD_DOWN
        for seen in (reading,) if is_wary else (*self._opinion.high, reading):
            after = memory.baseline.warily_after if is_wary else memory.baseline.after
            memory.baseline = after(seen.loss or 0.0, seen.rate)
        self._opinion.high, smooth = [], memory.baseline.smooth
        # A cut lowers the loss, and easing it gives that back. Only a loss above the old one shows harm.
        creeps = is_wary and smooth > max(baseline.level, memory.sound_loss) + _CREEP * baseline.margin
        if (creeps or self.cuts.leap_has_harmed(smooth)) and self._changed_at is None:
            why = f"the loss crept up from {baseline.level:.4g} to {smooth:.4g}"
            return self._rewind_on_opinion(step, self._trusted(), why, smooth)
        if max(loss, smooth) <= baseline.level + 2 * baseline.noise or not baseline.count:
            self._calm = reading.step
        for alarm in memory.detector.observe(max(reading.step, memory.detector.step), loss, reading.norm):
            if alarm.event == "diverged" and self._changed_at is None:
                # A slow rise may be the task's own. Only a rising rate makes a long rewind worth trying.
                snapshot = self.kept.at_or_before(min(alarm.since, self._sound))
                if 0 < 1.2 * snapshot.baseline.rate < self.cuts.rate > snapshot.baseline.peak_rate:
                    return self._rewind_on_opinion(step, snapshot, alarm.text, smooth)
        return []

    def _rewind_on_opinion(self, step: int, snapshot: SnapshotInfo, why: str, loss: float) -> list[Order]:
        memory = self.memory
        self.cuts.begin_trouble(snapshot.baseline)
        if self.cuts.rate <= 1.5 * memory.sound_rate:
            # A few hard batches that end as the trial begins look like damage. If they come round again, as
            # in each epoch, they must pass.
            memory.patience = min(memory.patience + HIGH, _MOST_HIGH)
        newer = self._info(step)
        self._go_back(snapshot)
        evidence = self._evidence(snapshot, loss, Evidence())
        start = newer.baseline.start
        self._trial = Trial(
            snapshot, why, evidence, memory.clock, is_proven=False, blames_rate=True, before=loss, start=start
        )
        if step == snapshot.step:
            return [Rewind(snapshot.step, why, evidence)]
        self._trial.aside = step
        self.kept.add(newer, snapshot)
        return [Keep(), Rewind(snapshot.step, why, evidence)]

    # Trials

    def _judge(self, trial: Trial, step: int, loss: float | None) -> list[Order]:
        if loss is not None:
            trial.losses.append(loss)
        is_suspect, finite = self.cuts.rate_is_suspect, trial.finite
        is_plain = not is_suspect and trial.is_plainly_bad()
        longest = _STALE + JUDGED * (1 if self._opinion.is_seldom else SELDOM)
        if not is_plain and len(trial.losses) < JUDGED and self.memory.clock < trial.began + longest:
            return []
        self._trial = None
        self._leaps.judged_at = step
        self._wants_look |= trial.is_proven
        if not (trial.does_well(mostly=bool(self.cuts.leap)) or (is_suspect and finite == trial.losses)):
            return self._accept_data(trial, step, finite)
        self.kept.drop_after(trial.restored.step)
        self._non_finite = 0
        restored = median(finite) if finite else None
        well = "give finite gradients" if restored is None else f"give a loss of {restored:.4g}"
        resume = Resume(f"the restored weights {well}, so training goes on from them", restored)
        return [resume, *self._strike(trial, step - trial.restored.step)] if trial.blames_rate else [resume]

    def _accept_data(self, trial: Trial, step: int, finite: list[float]) -> list[Order]:
        memory, baseline = self.memory, trial.restored.baseline
        loss = fmean(finite) if len(finite) > len(trial.losses) / 2 else math.nan
        badly = "give NaN or infinity too" if math.isnan(loss) else f"do badly too, at a loss of {loss:.4g}"
        why = f"the restored weights {badly}, so the data has changed. The rate stays as it is"
        if math.isnan(loss):
            self.kept.drop_after(trial.restored.step)
            return [Resume(why)]
        spread = fmean(abs(one - loss) for one in finite)
        orders: list[Order] = [Resume(why, loss)]
        # Only a change on purpose takes away the snapshots from before a leap.
        if (leap := self.cuts.leap) and leap.step <= trial.restored.step:
            why = "the script changed the model as the rate leapt, and no rewind goes back beyond that"
            resume = Resume(f"the restored weights {badly}: {why}", loss)
            orders = [resume, StandDown(f"{trial.why}, but {why}", trial.evidence)]
        chance = max(2 * baseline.noise, 2 * spread, (loss - baseline.level) / 3)
        if trial.aside is not None and trial.before <= loss + chance:
            self._stale = _STALE
            undone = f"that undoes the last rewind, as the newer weights were no worse, at {trial.before:.4g}"
            orders.append(Rewind(trial.aside, undone))
        else:
            self.kept.drop_after(trial.restored.step)
        memory.new_data = (*memory.new_data[-1:], (memory.clock, loss))
        return [*orders, *self._take_as_usual(step, baseline, loss, spread)]

    def _strike(self, trial: Trial, lost: int) -> list[Order]:
        """The weights were to blame, and the rate may be. `lost` updates lie between them and now."""
        memory = self.memory
        memory.strikes += 1
        memory.soon_until = memory.clock + max(SOON, 3 * lost)
        if not trial.is_proven and (self.cuts.have_failed or memory.strikes >= MOST_REWINDS):
            return self._stand_down(trial)
        return self.cuts.cut()

    def _stand_down(self, trial: Trial) -> list[Order]:
        """The trial has left the better weights in place."""
        memory, factor = self.memory, self.memory.factor
        why = f"{trial.why}, and {memory.strikes} rewinds in a row have not helped"
        evidence = replace(trial.evidence, numbers={**trial.evidence.numbers, "rewinds": memory.strikes})
        # The run's own rate must not count as a new trouble.
        rate = max(self.cuts.rate / factor, memory.baseline.peak_rate)
        memory.baseline = replace(memory.baseline, rate=rate, peak_rate=rate)
        self.kept[:] = [
            snapshot._replace(baseline=replace(snapshot.baseline, rate=rate, peak_rate=rate))
            for snapshot in self.kept
        ]
        memory.strikes = memory.soon_until = 0
        memory.stood_down_until = memory.clock + _STOOD_DOWN
        self.cuts.lose()
        stand_down = StandDown(why, evidence)
        return [Scale(1.0, "rescue stands down"), stand_down] if factor < 1 else [stand_down]
