"""Getting rank 0's word to every rank on the same update, with no collective.

Updates are counted off in windows, and each window has a key in the store. At its start, each rank offers
"no change" for that key with `compare_set`, and takes whatever is there. Rank 0 writes its proposal to the
first key that nobody has written. The first writer wins, so all ranks read the same, and none waits.
"""

import time
from typing import Any

from lrd_client._ranks.group import RankGroup, prefixed

_NO_CHANGE = b"-"
_WINDOW_SECONDS = 0.05
_MAX_WINDOW = 16
_KEYS_PER_BLOCK = 16  # the last rank to pass a block deletes it
_ROLL_CALL_SECONDS = 0.25
_FIRST_ROLL_CALL_SECONDS = 1.5
_FIRST_PROPOSAL_SECONDS = 4.0  # covers rank 0's wait for the daemon and for the roll call


class Agreement:
    """One rank's place in a series of windows, from a start or a load on. The training thread uses it.

    A rank that begins at another step, or that did not load, is in another series and counts as missing.
    An error in the store raises, as a failed collective would.
    """

    def __init__(self, ranks: RankGroup, step: int) -> None:
        self.window = 1  # the number of updates until the next `sync`
        self.missing = tuple(range(1, ranks.size)) if ranks.rank == 0 else ()  # only rank 0 knows
        self._ranks = ranks
        self._series = f"{ranks.next_series()}@{step}"
        self._store: Any = None  # until this rank has a seat
        self._next = 0  # the key that this rank reads next; it never rewinds
        self._passed = 0  # the blocks that this rank has signed off
        self._proposed: tuple[int, bytes] | None = None
        self._synced = self._called = time.monotonic()
        self._step_seconds: float | None = None

    @property
    def disbanded(self) -> bool:
        return self._ranks.disbanded

    @property
    def may_propose(self) -> bool:
        return self._ranks.rank == 0 and self._proposed is None

    @property
    def resizes(self) -> bool:
        """Whether the pace has changed so much that the window should too, which takes a proposal."""
        return self._fitting_window() != self.window

    def await_start(self) -> None:
        """The one bounded wait: rank 0 for the others, and the others for its first proposal."""
        began = time.monotonic()
        while not self._has_begun() and time.monotonic() < began + _FIRST_PROPOSAL_SECONDS:
            time.sleep(0.002)
        while (
            self.missing and self._look_for_missing() and time.monotonic() < began + _FIRST_ROLL_CALL_SECONDS
        ):
            time.sleep(0.005)

    def call_roll(self) -> bool:
        """On rank 0, now and then: look for the ranks that are missing. True if some have come."""
        before = self.missing
        if before and time.monotonic() - self._called > _ROLL_CALL_SECONDS:
            self._look_for_missing()
        return self.missing != before

    def propose(self, content: bytes) -> None:
        data, key = b"%d %s" % (self._fitting_window(), content), self._next
        while self._store.compare_set(str(key), "", data) != data:
            key += 1  # a faster rank has been there
        self._proposed = key, data

    def sync(self) -> bytes | None:
        """What rank 0 proposed for the window that begins now, if anything."""
        key, clock, seated = self._next, time.monotonic(), self._sit_down()
        if key > 1:
            pace = (clock - self._synced) / self.window
            self._step_seconds = pace if self._step_seconds is None else (3 * self._step_seconds + pace) / 4
        self._next, self._synced = key + 1, clock
        if not seated:
            return None
        data = self._read(key)
        while not self.missing and self._passed < self._next // _KEYS_PER_BLOCK:
            self._sign_off()
        if data == _NO_CHANGE:
            return None
        window, _, content = data.partition(b" ")
        self.window = int(window)
        return content

    def leave(self) -> None:
        """Sign off the last block, before a new series begins."""
        if self._store is not None and not self.missing and not self.disbanded:
            self._sign_off(spare=_KEYS_PER_BLOCK)

    def _fitting_window(self) -> int:
        if self._step_seconds is None or self.missing:
            return self.window
        fitting = max(1, min(_MAX_WINDOW, int(_WINDOW_SECONDS / max(self._step_seconds, 1e-6))))
        changed = not self.window / 2 < fitting < self.window * 2 or fitting == _MAX_WINDOW
        return fitting if changed else self.window

    def _look_for_missing(self) -> bool:
        """True if some still are."""
        keys = {rank: f"here/{rank}" for rank in self.missing}
        everybody = self._store.check(list(keys.values()))
        self.missing = (
            () if everybody else tuple(rank for rank in keys if not self._store.check([keys[rank]]))
        )
        for rank in keys.keys() - set(self.missing):
            self._store.delete_key(keys[rank])
        self._called = time.monotonic()
        return bool(self.missing)

    def _has_begun(self) -> bool:
        return self._sit_down() and (self._ranks.rank == 0 or self._store.check(["0"]))

    def _sit_down(self) -> bool:
        ranks = self._ranks
        if self._store is None and ranks.take_seat():
            self._store = prefixed(self._series, ranks.store)
            for key in range(self._next):  # rank 0 must not propose for a window that this rank has passed
                self._read(key)
            if ranks.rank != 0:
                self._store.set(f"here/{ranks.rank}", "1")
        return self._store is not None

    def _read(self, key: int) -> bytes:
        if self._ranks.rank != 0:
            return bytes(self._store.compare_set(str(key), "", _NO_CHANGE))
        # Rank 0 is the only one to propose, so it knows the answer without asking.
        if self._proposed is None or self._proposed[0] != key:
            return _NO_CHANGE
        data, self._proposed = self._proposed[1], None
        return data

    def _sign_off(self, spare: int = 0) -> None:
        block, self._passed = self._passed, self._passed + 1
        if self._store.add(f"passed/{block}", 1) == self._ranks.size:
            for key in range(block * _KEYS_PER_BLOCK, (block + 1) * _KEYS_PER_BLOCK + spare):
                self._store.delete_key(str(key))
            self._store.delete_key(f"passed/{block}")
