"""Keeping the script's own overrides within reach of a daemon of release 0.1.0.

That daemon learns of an override only from a hello, and lists no endings. So the trainer says hello again
whenever its own overrides differ from the daemon's, and what it named there and is not offered was ended.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from lrd.protocol import Hello, Override, Snapshot
from lrd_client._daemon.board import Committed


def with_endings(snapshot: Snapshot, hello: Hello) -> Snapshot:
    """`hello` opened the connection that `snapshot` came over."""
    if "own_changes" in snapshot.capabilities:
        return snapshot
    gone = _own(hello.held) - _own(snapshot.overrides)
    return replace(snapshot, ended=snapshot.ended | dict.fromkeys(gone, 0)) if gone else snapshot


def needs_hello(snapshot: Snapshot | None, hello: Hello, committed: Committed) -> bool:
    if snapshot is None or "own_changes" in snapshot.capabilities:
        return False
    held = _own(committed.held)
    # It lets go of one that a hello lacks only once an update has used the revision that offered it.
    stale = _own(snapshot.overrides) - held and committed.revision >= snapshot.revision
    return bool(held - _own(hello.held) or stale)


def _own(overrides: Iterable[Override]) -> set[str]:
    return {override.id for override in overrides if override.maker}
