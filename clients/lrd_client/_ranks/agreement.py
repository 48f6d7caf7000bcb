"""Getting rank 0's decision to every rank on the same update, with no collective.

Updates are counted off in intervals, and each interval has a key in the store. At its start, each rank offers
"no change" for that key with `compare_set`, and takes whatever is there. Rank 0 writes its proposal to the
first key that nobody has written. The first writer wins, so all ranks read the same, and none waits.

Ranks may hold different rates, as pipeline stages do. Each "no change" names its writer's rate, so that shows
at no extra cost. In a gather, each rank then posts a rate that rank 0 collects. The start is gather 0.

The store serves one call at a time, so thousands of ranks that ask at once would each wait tens of
milliseconds. With many ranks, a thread asks one interval ahead, and the answer is there when it is needed.
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from lrd_client._ranks.group import RankGroup, prefixed

UNEVEN = "uneven"  # a topic: some rank has seen that another's rate differs from its own

_NO_CHANGE = b"-"
_SYNC_SECONDS = 0.05
_MAX_INTERVAL = 16
_MANY_RANKS = 32  # ranks
_CALL_SECONDS = 16e-6  # what one call costs the store's server
_KEYS_PER_BLOCK = 16  # the last rank to pass a block deletes it
_MISSING_CHECK_SECONDS = 0.25
_FIRST_CHECK_SECONDS = 1.5
_FIRST_PROPOSAL_SECONDS = 4.0  # covers rank 0's wait for the daemon and for the other ranks
_LATE_SECONDS = 30.0  # one rank may read its checkpoint much more slowly than another
_WAITS_FOR_LATE = "patient"  # a key that says that rank 0 waits for a late rank


def nap_seconds(size: int) -> float:
    """How long a rank waits between two polls, so that all polls take a third of the server's time."""
    return max(0.002, 3 * size * _CALL_SECONDS)


def sync_seconds(size: int) -> float:
    return max(_SYNC_SECONDS, 8 * size * _CALL_SECONDS)


class Agreement:
    """One rank's place in a series of intervals, from a start or a load on. The training thread uses it.

    A rank that begins at another step, or that did not load, is in another series and counts as missing.
    Any method raises `RuntimeError` if the store is gone.
    """

    def __init__(self, ranks: RankGroup, step: int, rank_rate: bytes) -> None:
        self.sync_interval = 1  # the number of updates until the next `sync`
        self.missing = tuple(range(1, ranks.size)) if ranks.rank == 0 else ()  # only rank 0 knows
        self.rank_rates: list[bytes] = []  # on rank 0: the other ranks' at the start
        self._ranks, self._rank_rate = ranks, rank_rate
        self._told: set[str] = set()
        self._series = f"{(number := ranks.next_series())}@{step}"
        self._requeued = number == 1 and step > 0
        self._store: Any = None  # until this rank has registered
        self._next = 0  # the key that this rank reads next; it never rewinds
        self._passed = 0  # the blocks that this rank has released
        self._proposed: tuple[int, bytes] | None = None
        self._synced = self._called = time.monotonic()
        self._step_seconds: float | None = None
        self._reader = ThreadPoolExecutor(1, "lrd-ranks") if ranks.size >= _MANY_RANKS else None
        self._ahead: Future[bytes | None] | None = None  # the reader's answer for the next interval
        self._notes: dict[str, bytes | None] = {}  # on rank 0 of many ranks: as the reader last found them

    @property
    def is_destroyed(self) -> bool:
        return self._ranks.is_destroyed

    @property
    def store(self) -> Any:
        """This series' corner of the store. None until this rank has registered."""
        return self._store

    @property
    def may_propose(self) -> bool:
        return self._ranks.rank == 0 and self._proposed is None

    @property
    def longest_delay(self) -> int:
        """Among ranks at one step: the syncs that bring a proposal, if an earlier one is still on its way."""
        return 2 if self._reader is None else 3

    @property
    def resizes(self) -> bool:
        """Whether the pace has changed so much that the interval should too, which takes a proposal."""
        return self._fitting_interval() != self.sync_interval

    def await_start(self) -> None:
        """A bounded wait: rank 0 for the others, and the others for its first proposal."""
        began = time.monotonic()
        while not self._has_begun() and time.monotonic() < began + _FIRST_PROPOSAL_SECONDS:
            time.sleep(nap_seconds(self._ranks.size))
        deadline = began + _FIRST_PROPOSAL_SECONDS + _LATE_SECONDS
        while self._ranks.rank != 0 and time.monotonic() < deadline:
            awaited = self._requeued or (self._store is not None and self._store.check([_WAITS_FOR_LATE]))
            if self._has_begun() or not awaited:
                break
            time.sleep(max(0.05, 3 * nap_seconds(self._ranks.size)))
        while self.missing and self._look_for_missing() and time.monotonic() < began + _FIRST_CHECK_SECONDS:
            time.sleep(max(0.005, nap_seconds(self._ranks.size) / 8))

    def await_late_ranks(self) -> None:
        """On rank 0, where the first update would otherwise miss what the daemon has stored for it."""
        if self.missing:
            self._store.set(_WAITS_FOR_LATE, "1")
            deadline = time.monotonic() + _LATE_SECONDS
            while self._look_for_missing() and time.monotonic() < deadline:
                time.sleep(max(0.05, 3 * nap_seconds(self._ranks.size)))

    def check_missing(self) -> bool:
        """On rank 0, now and then: look for the ranks that are missing. True if some have come."""
        before = self.missing
        if before and time.monotonic() - self._called > _MISSING_CHECK_SECONDS:
            self._look_for_missing()
        return self.missing != before

    def propose(self, content: bytes) -> None:
        data = b"%d %s" % (self._fitting_interval(), content)
        # The reader may have passed the next key, and deleted it. It would then look unwritten.
        key = self._next + (self._ahead is not None)
        while self._store.compare_set(str(key), "", data) != data:
            key += 1  # a faster rank has been there
        self._proposed = key, data

    def sync(self, rate: bytes = b"") -> bytes | None:
        """What rank 0 proposed for the interval that begins now, if anything. `rate` is this rank's."""
        key = self._next
        clock = time.monotonic()
        registered = self._register()
        if key > 1:
            pace = (clock - self._synced) / self.sync_interval
            self._step_seconds = pace if self._step_seconds is None else (3 * self._step_seconds + pace) / 4
        self._next = key + 1
        self._synced = clock
        if not registered:
            return None
        data = self._ahead.result() if self._ahead else self._pass(key, rate)
        if self._proposed is not None and self._proposed[0] == key:
            self._proposed = None
        if self._reader is not None and not self.missing:
            self._ahead = self._reader.submit(self._pass, key + 1, rate)
        if data is None:
            return None
        interval, _, content = data.partition(b" ")
        self.sync_interval = int(interval)
        return content

    def tell(self, topic: str, note: bytes) -> None:
        """Leave a note for rank 0, once for each topic."""
        if topic not in self._told and self._store is not None:
            self._told.add(topic)
            self._store.set(topic, note)

    def note(self, topic: str) -> bytes | None:
        return self._notes.setdefault(topic, None) if self._ahead else self._fetch(topic)

    def post_rate(self, gather: int, rank_rate: bytes) -> None:
        """All go under one key, so that rank 0 needs one call, however many ranks there are."""
        if self._ranks.rank != 0:
            self._store.append(f"rank_rates/{gather}", b"%d %s\n" % (self._ranks.rank, rank_rate))

    def collect_rates(self, gather: int) -> list[bytes] | None:
        """On rank 0: the other ranks' rates, once all are there."""
        rank_rates = self._posted_rates(gather)
        return list(rank_rates.values()) if len(rank_rates) == self._ranks.size - 1 else None

    def leave(self) -> None:
        """Release the last block, before a new series begins."""
        if self._store is not None and not self.missing and not self.is_destroyed:
            if self._ahead is not None:
                self._ahead.result()
            self._release_block(spare=_KEYS_PER_BLOCK)

    def _fitting_interval(self) -> int:
        if self._step_seconds is None or self.missing:
            return self.sync_interval
        seconds = sync_seconds(self._ranks.size)
        most = int(_MAX_INTERVAL * seconds / _SYNC_SECONDS)
        fitting = max(1, min(most, int(seconds / max(self._step_seconds, 1e-6))))
        changed = not self.sync_interval / 2 < fitting < self.sync_interval * 2 or fitting == most
        return fitting if changed else self.sync_interval

    def _look_for_missing(self) -> bool:
        """True if some still are."""
        rank_rates = self._posted_rates(0)
        self.missing = tuple(rank for rank in self.missing if rank not in rank_rates)
        self.rank_rates = list(rank_rates.values())
        self._called = time.monotonic()
        return bool(self.missing)

    def _posted_rates(self, gather: int) -> dict[int, bytes]:
        lines = (self._fetch(key := f"rank_rates/{gather}") or b"").splitlines()
        rank_rates = {int(rank): rank_rate for rank, _, rank_rate in (line.partition(b" ") for line in lines)}
        if len(rank_rates) == self._ranks.size - 1:
            self._store.delete_key(key)
        return rank_rates

    def _fetch(self, key: str) -> bytes | None:
        return bytes(self._store.get(key)) if self._store.check([key]) else None

    def _has_begun(self) -> bool:
        return self._register() and (self._ranks.rank == 0 or self._store.check(["0"]))

    def _register(self) -> bool:
        ranks = self._ranks
        if self._store is None and ranks.register():
            self._store = prefixed(self._series, ranks.store)
            for key in range(self._next):  # rank 0 must not propose for an interval that this rank has passed
                self._read(key, b"")
            self.post_rate(0, self._rank_rate)
        return self._store is not None

    def _pass(self, key: int, rate: bytes) -> bytes | None:
        """All that an interval needs of the store, also for the reader. Returns its proposal, if any."""
        data = self._read(key, rate)
        while not self.missing and self._passed < (key + 1) // _KEYS_PER_BLOCK:
            self._release_block()
        for topic in list(self._notes):
            self._notes[topic] = self._notes[topic] or self._fetch(topic)
        if not data.startswith(_NO_CHANGE):
            return data
        if data not in (_NO_CHANGE, _NO_CHANGE + rate):
            self.tell(UNEVEN, b"1")
        return None

    def _read(self, key: int, rate: bytes) -> bytes:
        if (proposed := self._proposed) is not None and proposed[0] == key:
            return proposed[1]
        if self.missing:  # nobody would delete the key, and only rank 0 itself proposes
            return _NO_CHANGE
        return bytes(self._store.compare_set(str(key), "", _NO_CHANGE + rate))

    def _release_block(self, spare: int = 0) -> None:
        block = self._passed
        self._passed = self._passed + 1
        if self._store.add(f"passed/{block}", 1) == self._ranks.size:
            for key in range(block * _KEYS_PER_BLOCK, (block + 1) * _KEYS_PER_BLOCK + spare):
                self._store.delete_key(str(key))
            self._store.delete_key(f"passed/{block}")
