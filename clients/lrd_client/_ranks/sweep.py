"""Keeping the ranks of a sweep in step.

They talk through torch.distributed's store. A collective would not do: a rank that fails could not tell
whether its peers wait in that collective or in the gradient all-reduce, and the wrong one aborts the process.
"""

import os
from contextlib import suppress
from typing import Literal

import torch.distributed as dist

from lrd._errors import LrdError, Refused
from lrd._text import plain, quoted

_FAILED = "failed: "


class Ranks:
    """A context in which an exception on one rank is raised on the others, at their next exchange."""

    def __init__(self, group: "dist.ProcessGroup | Literal[False] | None") -> None:
        self.rank, self._size, self._round = 0, 1, 0
        if group is False or (group is None and not (dist.is_available() and dist.is_initialized())):
            return
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise Refused(
                f"process_group cannot be {quoted(group)}",
                "Pass a group that this process belongs to, or False for this process alone.",
            )
        self.rank, self._size = group.rank(), group.size()
        self._store = dist.distributed_c10d._get_process_group_store(group)
        prefix = f"lrd/finder/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        self._prefix = f"{prefix}/{self._store.add(f'{prefix}/sweeps/{self.rank}', 1)}"

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self._size > 1:
            with suppress(RuntimeError):  # a dead store must not hide the first error
                self._post(f"{_FAILED}{type(error).__name__}: {str(error)[:300]}")

    def mean(self, value: float) -> float:
        """The mean over all ranks, the same on each to the last bit."""
        if self._size == 1:
            return value
        self._post(value.hex())
        keys = [self._key(self._round, rank) for rank in range(self._size)]
        answers = [answer.decode() for answer in self._store.multi_get(keys)]
        for rank, answer in enumerate(answers):
            if answer.startswith(_FAILED):
                raise LrdError(f"the sweep stopped because rank {rank} {plain(answer)}")
        if self._round > 1:  # whoever posted this round has read the last
            self._store.delete_key(self._key(self._round - 1, self.rank))
        return sum(map(float.fromhex, answers)) / self._size

    def all(self, condition: bool) -> bool:
        return self.mean(float(condition)) == 1

    def _post(self, text: str) -> None:
        self._store.set(self._key(self._round + 1, self.rank), text)
        self._round += 1

    def _key(self, round_number: int, rank: int) -> str:
        return f"{self._prefix}/{round_number}/{rank}"
