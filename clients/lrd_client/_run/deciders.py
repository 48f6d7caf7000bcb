"""How news enters a run: as rank 0's `Decision`, which every rank takes just before the same update.

A process on its own takes each decision at once. Several ranks pass it through torch's store.
"""

import math
from collections.abc import Callable
from typing import Protocol

import msgspec
from msgspec.structs import replace

from lrd.protocol import Snapshot
from lrd_client._ranks.agreement import Agreement


class Decision(msgspec.Struct, frozen=True):
    """Everything that may differ between ranks, and that the rates depend on."""

    lineage: str
    token: str
    elapsed: float
    timed: bool  # the rates depend on `elapsed`, so they need a fresh decision all the time
    cut: float
    snapshot: Snapshot | None = None  # the daemon's list of overrides, if it is new


Look = Callable[[], Decision]  # what this process would decide now, with the daemon's latest snapshot


class Decider(Protocol):
    """Only the training thread uses one."""

    next_poll: float  # the next step at which `poll` must be called, even if nothing raises an alert

    @property
    def missing_ranks(self) -> tuple[int, ...]: ...

    def poll(self, step: int) -> Decision | None:
        """The decision that holds from `step` on, if there is a new one."""

    def leave(self) -> None:
        """Another session takes over."""


class Alone:
    """The decider of a process that shares its rate with no other."""

    missing_ranks = ()

    def __init__(self, look: Look) -> None:
        self.next_poll = math.inf
        self._look = look
        self._passed_on: Snapshot | None = None

    def news(self) -> Decision:
        """This process's view, with a snapshot only if it has not been passed on."""
        decision = self._look()
        return replace(decision, snapshot=None) if decision.snapshot is self._passed_on else decision

    def pass_on(self, decision: Decision) -> Decision:
        self._passed_on = decision.snapshot or self._passed_on
        return decision

    def poll(self, step: int) -> Decision:
        return self.pass_on(self.news())

    def leave(self) -> None:
        pass


class Together:
    """The decider of one rank among several. Rank 0 proposes, and all read the verdict once a window."""

    def __init__(self, look: Look, agreement: Agreement, step: int) -> None:
        self.next_poll: float = step
        self._own, self._agreement = Alone(look), agreement
        self._in_force = look()

    @property
    def missing_ranks(self) -> tuple[int, ...]:
        return self._agreement.missing

    def open(self, in_force: Decision) -> None:
        """Rank 0's first proposal, which the others wait for. `in_force` is what all began with."""
        self._in_force = in_force
        self._propose(always=True)

    def poll(self, step: int) -> Decision | None:
        agreement, decision = self._agreement, None
        if agreement.disbanded:
            self.next_poll = math.inf
            return self._own.poll(step)
        self._propose()
        if step >= self.next_poll:
            if (data := agreement.sync()) is not None:
                decision = self._in_force = msgspec.json.decode(data, type=Decision)
            self.next_poll = step + agreement.window
            self._propose()
        return decision

    def leave(self) -> None:
        self._agreement.leave()

    def _propose(self, *, always: bool = False) -> None:
        agreement, in_force = self._agreement, self._in_force
        if not agreement.may_propose:
            return
        always = agreement.call_roll() or always  # a rank that came late has yet to learn the lineage
        decision = self._own.news()
        if agreement.missing:  # a rank that never hears of a change must not be left behind
            decision = replace(
                decision, snapshot=None, timed=False, elapsed=in_force.elapsed, cut=in_force.cut
            )
        if always or decision.snapshot or decision.timed or decision.cut < in_force.cut or agreement.resizes:
            agreement.propose(msgspec.json.encode(self._own.pass_on(decision)))
