"""One rate on every rank, through torch.distributed's store.

Every `window` updates each rank offers "no change" for that window's key with `compare_set`, and adopts
whatever is there. Rank 0 writes its proposal to the first key that nobody has written. The first writer
wins, so all ranks read the same thing and none waits for another.

The store outlives an elastic restart, and torchrun's restart count differs between nodes. So keys lie under
a token that rank 0 draws, and each other rank takes its seat under a token only once.
"""

import os
import time
from collections import Counter
from typing import Any

import msgspec
import torch.distributed as dist

from lrd._errors import Refused
from lrd.protocol import Snapshot

_NO_CHANGE = b"-"
_WINDOW_SECONDS = 0.05
_MAX_WINDOW = 16
_KEYS_PER_BLOCK = 16  # the last rank to pass a block deletes it
_ROLL_CALL_SECONDS = 0.25
_FIRST_ROLL_CALL_SECONDS = 1.5
_FIRST_PROPOSAL_SECONDS = 4.0  # covers rank 0's wait for the daemon and for the roll call

_attaches = Counter[Any]()


class Proposal(msgspec.Struct, frozen=True):
    """Everything that rank 0 decides for all."""

    lineage: str
    session: str
    window: int
    elapsed: float
    cut: float
    snapshot: Snapshot | None = None


class RankGroup:
    """The ranks that attached to one optimizer. torch.distributed may be initialised after `attach`."""

    def __init__(self, group: Any) -> None:
        if not (
            group is None or group is False or (dist.is_available() and isinstance(group, dist.ProcessGroup))
        ):
            raise Refused(
                "process_group is not a process group that this rank belongs to",
                "Pass a group from new_group(), None for all ranks, or False for this one alone.",
            )
        self.group = group
        self.rank, self.size = 0, 1
        self.missing: tuple[int, ...] = ()
        self._lobby: Any = None  # where the token is
        self.store: Any = None  # beneath the token
        self._called = 0.0
        self._sessions, self.series = 0, ""
        is_world = group is None or (group is not False and group is dist.group.WORLD)
        _attaches[name := None if is_world else getattr(group, "group_name", False)] += 1
        self._ordinal = _attaches[name]
        self._join()

    @property
    def disbanded(self) -> bool:
        return not dist.is_initialized()

    def agreement(self, step: int) -> "Agreement | None":
        """A new series of keys, for a start or a load. A rank at another step, or which did not load,
        is in another series and counts as missing. None for a process on its own."""
        if self._lobby is None:
            self._join()
        if self._lobby is None or self.disbanded:
            return None
        self._sessions += 1
        self.series = f"{self._sessions}@{step}"
        self.missing = tuple(range(1, self.size)) if self.rank == 0 else ()
        return Agreement(self)

    def take_seat(self) -> bool:
        """Whether this rank has the present token. A dead worker's seat is taken."""
        if self.store is None and self._lobby.check(["token"]):
            store = _prefixed(self._lobby.get("token").decode(), self._lobby)
            if store.add(f"seat/{self.rank}", 1) == 1:
                self.store = store
        return self.store is not None

    def call_roll(self, patience: float = 0.0) -> None:
        """On rank 0: find out which ranks have not attached."""
        give_up = time.monotonic() + patience
        while self.missing and (patience or time.monotonic() - self._called > _ROLL_CALL_SECONDS):
            absent = {rank: f"{self.series}/here/{rank}" for rank in self.missing}
            everybody = self.store.check(list(absent.values()))
            self.missing = () if everybody else tuple(r for r in absent if not self.store.check([absent[r]]))
            for rank in absent.keys() - set(self.missing):
                self.store.delete_key(absent[rank])
            self._called = time.monotonic()
            if not self.missing or self._called >= give_up:
                return
            time.sleep(0.005)

    def _join(self) -> None:
        if self.group is False or not dist.is_available() or not dist.is_initialized():
            return
        group = self.group or dist.group.WORLD
        if group is None or group.size() == 1:
            return
        self.rank, self.size = group.rank(), group.size()
        self._lobby = _prefixed(f"lrd/{self.size}/{self._ordinal}", group.get_group_store())
        if self.rank == 0:
            self._lobby.set("token", token := os.urandom(8).hex())
            self.store = _prefixed(token, self._lobby)


class Agreement:
    """A store error raises, as a failed collective would."""

    def __init__(self, team: RankGroup) -> None:
        self.window = 1
        self._team = team
        self._store: Any = None  # until this rank has a seat
        self._next = 0  # the key that this rank reads next; it never rewinds
        self._passed = 0  # the blocks that this rank has signed off
        self._proposed: tuple[int, Proposal] | None = None
        self._synced = time.monotonic()
        self._step_seconds: float | None = None

    @property
    def may_propose(self) -> bool:
        return self._team.rank == 0 and self._proposed is None

    @property
    def fitting_window(self) -> int:
        """The window that rank 0 would like. It holds still unless the pace has changed much."""
        if self._step_seconds is None:
            return self.window
        fitting = max(1, min(_MAX_WINDOW, int(_WINDOW_SECONDS / max(self._step_seconds, 1e-6))))
        changed = not self.window / 2 < fitting < self.window * 2 or fitting == _MAX_WINDOW
        return fitting if changed else self.window

    def await_start(self) -> None:
        """The one bounded wait: rank 0 for the others, and the others for its first proposal."""
        give_up = time.monotonic() + _FIRST_PROPOSAL_SECONDS
        while not self._has_begun() and time.monotonic() < give_up:
            time.sleep(0.002)
        self._team.call_roll(_FIRST_ROLL_CALL_SECONDS)

    def propose(self, proposal: Proposal) -> None:
        data, key = msgspec.json.encode(proposal), self._next
        while self._store.compare_set(str(key), "", data) != data:
            key += 1  # a faster rank has been there
        self._proposed = key, proposal

    def sync(self) -> Proposal | None:
        """What this window's key holds."""
        key, clock, seated = self._next, time.monotonic(), self._sit_down()
        if key > 1:
            pace = (clock - self._synced) / self.window
            self._step_seconds = pace if self._step_seconds is None else (3 * self._step_seconds + pace) / 4
        self._next, self._synced = key + 1, clock
        if not seated:
            return None
        proposal = self._read(key)
        if proposal is not None:
            self.window = proposal.window
        while not self._team.missing and self._passed < self._next // _KEYS_PER_BLOCK:
            self._sign_off()
        return proposal

    def leave(self) -> None:
        """Sign off the last block, before a new series begins."""
        if self._store is not None and not self._team.missing and not self._team.disbanded:
            self._sign_off(spare=_KEYS_PER_BLOCK)

    def _has_begun(self) -> bool:
        return self._sit_down() and (self._team.rank == 0 or self._store.check(["0"]))

    def _sit_down(self) -> bool:
        team = self._team
        if self._store is None and team.take_seat():
            self._store = _prefixed(team.series, team.store)
            for key in range(self._next):  # rank 0 must not propose for a window that this rank has passed
                self._read(key)
            if team.rank != 0:
                self._store.set(f"here/{team.rank}", "1")
        return self._store is not None

    def _read(self, key: int) -> Proposal | None:
        if self._team.rank == 0:  # the only one to propose, so it knows the answer without asking
            if self._proposed is None or self._proposed[0] != key:
                return None
            proposal, self._proposed = self._proposed[1], None
            return proposal
        answer = self._store.compare_set(str(key), "", _NO_CHANGE)
        return None if answer == _NO_CHANGE else msgspec.json.decode(answer, type=Proposal)

    def _sign_off(self, spare: int = 0) -> None:
        block, self._passed = self._passed, self._passed + 1
        if self._store.add(f"passed/{block}", 1) == self._team.size:
            for key in range(block * _KEYS_PER_BLOCK, (block + 1) * _KEYS_PER_BLOCK + spare):
                self._store.delete_key(str(key))
            self._store.delete_key(f"passed/{block}")


def _prefixed(prefix: str, store: Any) -> Any:
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
