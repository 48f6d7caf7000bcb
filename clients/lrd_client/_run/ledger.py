"""Putting on record what each update changed, and keeping it until a journal has it."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from lrd._records.checkpoint import Hearsay, SavedState
from lrd._steering import endings
from lrd._steering.held import HeldOverrides
from lrd.protocol import Change, Mend, Snapshot
from lrd_client._daemon.board import Board, Committed
from lrd_client._daemon.reporter import with_fastest_elsewhere
from lrd_client._knobs.panel import Panel

_MAX_UNSENT = 1000


class Ledger:
    """Turns the stack's changes into the board's `committed`. Only the training thread uses it."""

    def __init__(self, board: Board, first: SavedState, saved: Callable[[], str | None]) -> None:
        """`saved` gives the last change that a journal is known to hold."""
        self.hearsay = first.hearsay
        self._board, self._saved = board, saved
        self._lines = first.lines
        self._inherited = {override.id for override in first.overrides}

    def unsent(self) -> tuple[Change, ...]:
        return self._board.standing.committed.after(self._saved())

    def hear(self, snapshot: Snapshot) -> None:
        """What a snapshot says besides its overrides. It is committed with the update that takes it."""
        self._lines = snapshot.lines
        self._join(Hearsay(snapshot.ended, snapshot.retired, snapshot.family or self.hearsay.family))

    def commit(
        self,
        overrides: HeldOverrides,
        knobs: Panel,
        step: int,
        previous: list[float],
        rates: list[float],
        *,
        clamped: bool,
        to_send: bool,
    ) -> Change | None:
        """The change at `step`, if there was one. Only rank 0 has a daemon `to_send` it to."""
        before = overrides.committed
        if (change := overrides.commit(step, self._board.standing.token)) is None:
            self._board.publish(plan=overrides.plan)
            return None
        portion = overrides.baseline.portion
        lrs, previous_lrs = (with_fastest_elsewhere(values, portion) for values in (rates, previous))
        change = replace(change, lrs=lrs, previous_lrs=previous_lrs, clamped=clamped, time=time.time())
        change = replace(change, knobs=knobs.moves(change, before | overrides.committed))
        if ended := [drop.id for drop in change.drop if drop.cause == "withdrawn"]:
            self._join(replace(self.hearsay, ended={key: int(key in self._inherited) for key in ended}))
        unsent = (*self.unsent(), change)[-_MAX_UNSENT:] if to_send else ()
        held = tuple(overrides.committed.values())
        committed = Committed(held, self._lines, change.id, unsent, self.hearsay, change.revision)
        self._board.publish(plan=overrides.plan, committed=committed)
        return change

    def note(self, overrides: HeldOverrides, mend: Mend, *, to_send: bool) -> None:
        """What a rescue did is a change of its own, so that exports and rollbacks follow it."""
        standing, step = self._board.standing, max(self._board.last[0], 0)
        change = replace(overrides.note(mend, step, standing.token), time=time.time())
        unsent = (*self.unsent(), change)[-_MAX_UNSENT:] if to_send else ()
        self._board.publish(committed=replace(standing.committed, head=change.id, unsent=unsent))

    def _join(self, news: Hearsay) -> None:
        self.hearsay = replace(news, ended=endings.joined(self.hearsay.ended, news.ended))
