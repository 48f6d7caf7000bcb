"""Looking at each update's gradients, loss and buffers, with as little waiting for a GPU as there can be."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace
from torch import Tensor, nn

from lrd_client._ranks.barrier import StoreGroup
from lrd_client._ranks.group import RankGroup
from lrd_client._rescue.finite import Buffers, HostCheck, RunningStatistics, beside, magnitude
from lrd_client._rescue.orders import Damage, Reading
from lrd_client._rescue.skip import gradients_of
from lrd_client._rescue.verdict import Losses, RunningSum, Signs, Verdict
from lrd_client._rescue.watch import NO_FINDINGS, Findings, Watch
from lrd_client._torch.members import Members
from lrd_client._torch.readback import local

_RANKS_NAMED = 8
_BUFFERS_EVERY = 100  # updates between looks for buffers that are new

_OnSkip = Callable[[Reading], None]
_Fingerprint = list[tuple["weakref.ref[Tensor]", int]]  # tells whether gradients have been written since


@dataclass
class _Pending:
    verdict: Verdict
    buffers: Any  # their copies
    skipped: _OnSkip | None  # hears of a bad verdict, if the host has not looked yet
    findings: Findings | None  # this rank's. None once a rewind has outdated it


class Checker:
    """Makes each update's verdict, and keeps it until the policy may have it. The training thread uses it.

    The policy gets a reading one update late on every device, since only by then has a GPU surely sent it.
    """

    def __init__(self, model: nn.Module, members: Members, ranks: RankGroup) -> None:
        self.loss = Losses()
        self.norm = RunningSum()
        self.watch = Watch(model, members)
        self.new_stage = False  # one has begun, and the next verdict is to tell every rank
        self.mended_at: int | None = None  # an update that was made, though its batch had spoilt a buffer
        self._was_bad = False  # a later optimizer of the last update
        self._members = members
        self._ranks = ranks
        self._others: RankGroup | None = ranks  # None once the run is known to have no other rank
        self._buffers = Buffers(model)
        self._statistics = RunningStatistics(model)
        self._pending = deque[_Pending | Reading]()  # a routine update's verdict is only its reading
        self._unseen = deque[_Pending]()  # those of them that the host has not waited for
        self._buffers_due = 0
        self._host_check = HostCheck()
        self._checked: dict[int, _Fingerprint] = {}
        self._spent: dict[int, _Fingerprint] = {}

    def forget(self) -> None:
        self.loss = Losses()
        self.norm = RunningSum()
        self._pending.clear()
        self._unseen.clear()
        self._buffers_due = 0
        self._statistics.remember()
        self.watch.forget()

    def start(self) -> None:
        """At a session's first update."""
        self._others = self._ranks if self._ranks.are_several() else None

    def before_snapshot(self) -> None:
        """A GPU has mended BatchNorm by itself, but any other buffer needs the host."""
        if self._buffers.places:
            self.wait()

    def after_rewind(self) -> None:
        self._statistics.remember()
        self.watch.after_rewind()
        self.outdate_findings()

    def outdate_findings(self) -> None:
        """What the looks have found, and the policy has not heard yet, is dealt with."""
        for pending in self._pending:
            if isinstance(pending, _Pending):
                pending.findings = None
            else:
                pending.looked = None

    def is_routine(self, step: int, rate: float) -> bool:
        """A short way to the verdict, if all is well with one rank on the CPU. Else `begin` must follow."""
        loss, norm = self.loss, self.norm
        if self._others or self._unseen or self._statistics.places or step >= self._buffers_due:
            return False
        looked, damage, changed, grown = self.watch.found
        if self._was_bad or self.new_stage or damage or changed or grown:
            return False
        if loss.has_left_the_host or norm.has_left_the_host or not self._host_check.passes(self._members):
            return False
        if self._buffers.places and not self._buffers.keep_if_finite():
            return False
        self.watch.found = NO_FINDINGS
        self._pending.append(Reading(step, loss.take_mean(), norm.take_mean(), rate, False, looked))
        return True

    def begin(
        self, step: int, rate: float, index: int | None, scaled: bool, skipped: _OnSkip | None
    ) -> Verdict:
        """At an update's first call, which is the optimizer's at `index`. None: a GradScaler left it out.

        It covers all optimizers whose gradients are new, so that one NaN holds them all back. But under a
        GradScaler the others' are still `scaled`, and an overflow there is the scaler's own business.
        """
        if step >= self._buffers_due:
            self._buffers_due = step + _BUFFERS_EVERY
            self._buffers.look()
            self._statistics.look()
        bad: Any = 0.0
        if index is not None and not self._host_check.passes(self._members):
            size = magnitude(self._gradients(index, scaled))
            bad = (
                size.isfinite().logical_not().float() if isinstance(size, Tensor) else float(math.isnan(size))
            )
        overflows: Any = index is None
        found = (
            getattr(self._members[index].stepped(), "found_inf", None)
            if scaled and index is not None
            else None
        )
        if isinstance(found, Tensor):
            overflows = beside(local(found).reshape(()), bad) != 0
            bad = bad * ~overflows
        # An overflow is the scaler's business only while the loss is finite.
        lost = self._was_bad or (
            overflows is not False and overflows & beside(self.loss.has_no_finite(), overflows)
        )
        self._was_bad = False
        copies = self._buffers.copies()
        findings = self.watch.take()
        is_damaged, mended = findings.damage is not None, self._statistics.mend()
        signs = Signs(lost, is_damaged, findings.changed, findings.grown, mended, self.new_stage)
        self.new_stage = False
        buffers = magnitude(copies.values()) if copies else 0.0
        verdict = Verdict(step, bad, buffers, self.loss, self.norm, rate, signs, self._others, self._members)
        self._pending.append(pending := _Pending(verdict, copies, skipped, findings))
        self._unseen.append(pending)
        return verdict

    def is_bad_by_now(self, index: int) -> bool:
        """At a later call of the update, if a backward pass came in between, as in a GAN.

        The ranks' calls may differ, so no collective is safe here. DDP has made their gradients equal.
        """
        gradients = gradients_of(self._members[index].stepped())
        if _is_same(self._checked.get(index), gradients):
            return False
        if any(local(gradient) is not gradient for gradient in gradients):
            return False
        self._was_bad = not math.isfinite(magnitude(gradients))  # the next verdict tells every rank
        return self._was_bad

    def spend(self, index: int) -> None:
        """One of several optimizers has had its call. Its gradients may stay, NaN and all, until the next."""
        self._spent[index] = _fingerprint(gradients_of(self._members[index].stepped()))

    def wait(self, *, but_newest: bool = False) -> None:
        """Wait for the verdicts, report the skips that a GPU made by itself, and repair the buffers."""
        while len(self._unseen) > but_newest:
            verdict = (pending := self._unseen.popleft()).verdict
            verdict.wait()
            reading, signs = verdict.reading, verdict.signs
            is_spoilt, mended = reading.bad or signs.lost, signs.mended
            if verdict.spoilt_buffers:
                mended |= self._buffers.repair(spoilt=is_spoilt)
            else:
                self._buffers.keep(pending.buffers)
            if mended and not is_spoilt and pending.skipped is not None:
                self.mended_at = reading.step
            if reading.bad and pending.skipped is not None:
                pending.skipped(reading)

    def latest(self, step: int, store_group: StoreGroup | None) -> Reading:
        """The last loss recorded, and a look at the weights now. Every rank must call it. It waits."""
        findings = self.watch.examine(step)
        signs = Signs(damaged=findings.damage is not None, changed=findings.changed, new_stage=self.new_stage)
        loss = copy(self.loss)
        verdict = Verdict(step, 0.0, 0.0, loss, RunningSum(), 0.0, signs, self._ranks, self._members)
        verdict.wait()
        now = _reading(verdict, findings, store_group)
        self.wait()
        if not self._pending:
            return now
        if isinstance(last := self._pending[-1], Reading):
            return replace(now, loss=last.loss) if now.loss is None else now
        return replace(
            now,
            loss=last.verdict.reading.loss if now.loss is None else now.loss,
            changed=now.changed or (last.findings is not None and last.verdict.signs.changed),
            new_stage=now.new_stage or last.verdict.signs.new_stage,
        )

    def readings(self, store_group: StoreGroup | None, *, may_rewind: bool = False) -> list[Reading]:
        """Where a rewind may follow, it waits to see whether the script has only just changed the model."""
        if self._unseen:
            self.wait(but_newest=True)
        readings = []
        while len(self._pending) > 1:
            pending = self._pending.popleft()
            readings.append(
                pending
                if isinstance(pending, Reading)
                else _reading(pending.verdict, pending.findings, store_group)
            )
        if readings and (may_rewind or readings[-1].damage is not None):
            self.wait()
            if isinstance(newest := self._pending[0], _Pending) and newest.findings is not None:
                readings[-1].changed |= newest.verdict.signs.changed
        return readings

    def _gradients(self, index: int, scaled: bool) -> list[Tensor]:
        if len(self._members) == 1:
            return gradients_of(self._members[0].stepped())
        found: list[Tensor] = []
        self._checked = {}
        for other, member in enumerate(self._members):
            gradients = gradients_of(member.stepped())
            if other == index or not (scaled or _is_same(self._spent.get(other), gradients)):
                self._checked[other] = _fingerprint(gradients)
                found += gradients
        return found


def _reading(verdict: Verdict, findings: Findings | None, store_group: StoreGroup | None) -> Reading:
    lost, is_damaged, changed, grown, _, new_stage = verdict.signs
    reading = replace(verdict.reading, bad=verdict.reading.bad or lost, new_stage=new_stage)
    if findings is None:
        return reading
    damage = _agreed(findings.damage, store_group) if is_damaged else None
    return replace(reading, looked=findings.looked, damage=damage, changed=changed, grown=grown)


def _agreed(own: Damage | None, store_group: StoreGroup | None) -> Damage | None:
    """Some rank has found damage. All take one rank's account of it, so that they decide alike."""
    if store_group is None:
        return own
    text, rank, count = store_group.first_finding(None if own is None else msgspec.json.encode(own).decode())
    if text is None:
        return None
    damage = msgspec.json.decode(text, type=Damage)
    if count == store_group.size:
        return damage
    if count > _RANKS_NAMED:
        return damage._replace(text=f"{damage.text}, on {count:,} of {store_group.size:,} ranks")
    ranks = [rank]
    while len(ranks) < count:
        ranks.append(store_group.first_finding(None if own is None or store_group.rank in ranks else "").rank)
    ranks.sort()
    where = f"rank {rank} only" if count == 1 else f"ranks {', '.join(map(str, ranks))}"
    evidence = replace(damage.evidence, ranks=tuple(ranks))
    return damage._replace(text=f"{damage.text}, on {where}", evidence=evidence)


def _fingerprint(gradients: Sequence[Tensor]) -> _Fingerprint:
    return [(weakref.ref(gradient), gradient._version) for gradient in gradients]


def _is_same(earlier: _Fingerprint | None, gradients: Sequence[Tensor]) -> bool:
    if earlier is None or len(earlier) != len(gradients):
        return False
    pairs = zip(earlier, gradients, strict=True)
    return all(old() is new and version == new._version for (old, version), new in pairs)
