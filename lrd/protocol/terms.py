"""The version, the limits and the words that all messages share."""

import re
from typing import Literal

from lrd._errors import Refused
from lrd._text import quoted

VERSION = 1
MAX_REQUEST_BYTES = 2**20
MAX_TRAINER_BYTES = 2**25  # a trainer may have to hand back 1,000 overrides with their reasons
MAX_REASON = 1000
MAX_OVERRIDES = 1000
MAX_RUNS = 4000
RECENT_SECONDS = 3600

Via = Literal["file", "socket"]
Maker = Literal["script", "rescue"]  # who in the training process made an override
Shape = Literal["linear", "cosine", "sqrt"]
Liveness = Literal["running", "finished", "lost"]
Health = Literal["ok", "non_finite", "diverged", "stalled", "paused"]
HealthEvent = Literal["spike", "non_finite", "diverged", "stalled", "recovered"]
Outcome = Literal[
    "applied", "scheduled", "pending", "outranked", "refused", "dry_run", "unknown", "done", "failed"
]
EventName = Literal[
    # The run's life
    "started",
    "resumed",
    "forked",
    "finished",
    "lost",
    # What became of a command or a signal file
    "accepted",
    "withdrawn",
    "refused",
    "retired",
    "note",
    # What an update changed
    "scheduled",
    "applied",
    "outranked",
    "ended",
    "cut",
    # What became of an action
    "done",
    "failed",
    # What a rescue did
    "skipped",
    "rewound",
    # Its health
    HealthEvent,
]

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


def run_name(name: object) -> str:
    return checked_name(name, "a run")


def checked_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise Refused(
            f"{quoted(name)} cannot name {what}",
            "Use 1 to 64 letters, digits, dots, dashes or underscores, starting with a letter or digit.",
        )
    return name


def is_current(state: Liveness, silent_seconds: float) -> bool:
    """Whether a change may mean this run without naming it. One that was lost lately may be requeued."""
    return state == "running" or (state == "lost" and silent_seconds < RECENT_SECONDS)


def without_suffix(name: str, lineage: str) -> str:
    """The name that a run asked for, before the daemon told it apart from a namesake."""
    stem, _, suffix = name.rpartition("-")
    return stem if stem and len(suffix) >= 4 and lineage.startswith(suffix) else name
