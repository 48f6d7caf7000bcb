"""Getting rank 0's word to every rank on the same update, with no collective.

Updates are counted off in windows, and each window has a key in the store. At its start, each rank offers
"no change" for that key with `compare_set`, and takes whatever is there. Rank 0 writes its proposal to the
first key that nobody has written. The first writer wins, so all ranks read the same, and none waits.

Ranks may hold different rates, as pipeline stages do. Each "no change" names its writer's rate, so that shows
at no extra cost. In a survey, each rank then posts a card that rank 0 collects. The start is survey 0.
"""

import time
from typing import Any

from lrd_client._ranks.group import RankGroup, prefixed

UNEVEN = "uneven"  # a topic: some rank has seen that another's rate differs from its own

_NO_CHANGE = b"-"
_WINDOW_SECONDS = 0.05
_MAX_WINDOW = 16
_KEYS_PER_BLOCK = 16  # the last rank to pass a block deletes it
_ROLL_CALL_SECONDS = 0.25
_FIRST_ROLL_CALL_SECONDS = 1.5
_FIRST_PROPOSAL_SECONDS = 4.0  # covers rank 0's wait for the daemon and for the roll call
_LATE_SECONDS = 30.0  # one rank may read its checkpoint much more slowly than another
_PATIENT = "patient"  # a key that says that rank 0 waits for a late rank


class Agreement:
    """One rank's place in a series of windows, from a start or a load on. The training thread uses it.

    A rank that begins at another step, or that did not load, is in another series and counts as missing.
    Any method raises `RuntimeError` if the store is gone.
    """

    def __init__(self, ranks: RankGroup, step: int, card: bytes) -> None:
        self.window = 1  # the number of updates until the next `sync`
        self.missing = tuple(range(1, ranks.size)) if ranks.rank == 0 else ()  # only rank 0 knows
        self.cards: list[bytes] = []  # on rank 0: the other ranks' at the start
        self._ranks, self._card = ranks, card
        self._told: set[str] = set()
        self._series = f"{(number := ranks.next_series())}@{step}"
        self._requeued = number == 1 and step > 0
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
    def store(self) -> Any:
        """This series' corner of the store. None until this rank has a seat."""
        return self._store

    @property
    def may_propose(self) -> bool:
        return self._ranks.rank == 0 and self._proposed is None

    @property
    def resizes(self) -> bool:
        """Whether the pace has changed so much that the window should too, which takes a proposal."""
        return self._fitting_window() != self.window

    def await_start(self) -> None:
        """A bounded wait: rank 0 for the others, and the others for its first proposal."""
        began = time.monotonic()
        while not self._has_begun() and time.monotonic() < began + _FIRST_PROPOSAL_SECONDS:
            time.sleep(0.002)
        deadline = began + _FIRST_PROPOSAL_SECONDS + _LATE_SECONDS
        while self._ranks.rank != 0 and time.monotonic() < deadline:
            awaited = self._requeued or (self._store is not None and self._store.check([_PATIENT]))
            if self._has_begun() or not awaited:
                break
            time.sleep(0.05)
        while (
            self.missing and self._look_for_missing() and time.monotonic() < began + _FIRST_ROLL_CALL_SECONDS
        ):
            time.sleep(0.005)

    def await_late_ranks(self) -> None:
        """On rank 0, where the first update would otherwise miss what the daemon has stored for it."""
        if self.missing:
            self._store.set(_PATIENT, "1")
            deadline = time.monotonic() + _LATE_SECONDS
            while self._look_for_missing() and time.monotonic() < deadline:
                time.sleep(0.05)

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

    def sync(self, rate: bytes = b"") -> bytes | None:
        """What rank 0 proposed for the window that begins now, if anything. `rate` is this rank's."""
        key, clock, seated = self._next, time.monotonic(), self._sit_down()
        if key > 1:
            pace = (clock - self._synced) / self.window
            self._step_seconds = pace if self._step_seconds is None else (3 * self._step_seconds + pace) / 4
        self._next, self._synced = key + 1, clock
        if not seated:
            return None
        data = self._read(key, rate)
        while not self.missing and self._passed < self._next // _KEYS_PER_BLOCK:
            self._sign_off()
        if data.startswith(_NO_CHANGE):
            if data not in (_NO_CHANGE, _NO_CHANGE + rate):
                self.tell(UNEVEN, b"1")
            return None
        window, _, content = data.partition(b" ")
        self.window = int(window)
        return content

    def tell(self, topic: str, note: bytes) -> None:
        """Leave a note for rank 0, once for each topic."""
        if topic not in self._told and self._store is not None:
            self._told.add(topic)
            self._store.set(topic, note)

    def note(self, topic: str) -> bytes | None:
        return bytes(self._store.get(topic)) if self._store.check([topic]) else None

    def post_card(self, survey: int, card: bytes) -> None:
        if self._ranks.rank != 0:
            self._store.set(f"card/{survey}/{self._ranks.rank}", card)

    def collect_cards(self, survey: int) -> list[bytes] | None:
        """On rank 0: the other ranks' cards, once all are there."""
        keys = [f"card/{survey}/{rank}" for rank in range(1, self._ranks.size)]
        return self._take(keys) if self._store.check(keys) else None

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
        keys = {rank: f"card/0/{rank}" for rank in self.missing}
        everybody = self._store.check(list(keys.values()))
        self.missing = (
            () if everybody else tuple(rank for rank in keys if not self._store.check([keys[rank]]))
        )
        self.cards += self._take([keys[rank] for rank in keys.keys() - set(self.missing)])
        self._called = time.monotonic()
        return bool(self.missing)

    def _take(self, keys: list[str]) -> list[bytes]:
        values = list(map(bytes, self._store.multi_get(keys))) if keys else []
        for key in keys:
            self._store.delete_key(key)
        return values

    def _has_begun(self) -> bool:
        return self._sit_down() and (self._ranks.rank == 0 or self._store.check(["0"]))

    def _sit_down(self) -> bool:
        ranks = self._ranks
        if self._store is None and ranks.take_seat():
            self._store = prefixed(self._series, ranks.store)
            for key in range(self._next):  # rank 0 must not propose for a window that this rank has passed
                self._read(key, b"")
            self.post_card(0, self._card)
        return self._store is not None

    def _read(self, key: int, rate: bytes) -> bytes:
        if self._proposed is not None and self._proposed[0] == key:
            data, self._proposed = self._proposed[1], None
            return data
        if self.missing:  # nobody would delete the key, and only rank 0 itself proposes
            return _NO_CHANGE
        return bytes(self._store.compare_set(str(key), "", _NO_CHANGE + rate))

    def _sign_off(self, spare: int = 0) -> None:
        block, self._passed = self._passed, self._passed + 1
        if self._store.add(f"passed/{block}", 1) == self._ranks.size:
            for key in range(block * _KEYS_PER_BLOCK, (block + 1) * _KEYS_PER_BLOCK + spare):
                self._store.delete_key(str(key))
            self._store.delete_key(f"passed/{block}")
