"""The ids of the overrides that somebody ended. Daemons and checkpoints both keep them, and pass them on.

Without them, a daemon that the job has been away from could not tell an override that was cleared elsewhere
from one that the checkpoint has yet to get.
"""

from collections.abc import Mapping
from typing import TypeAlias

# Oldest first. The value is 1 for an override that came through a resume, and else 0.
Endings: TypeAlias = dict[str, int]

KEPT = 1000  # of each of the two kinds


def joined(*parts: Mapping[str, int]) -> Endings:
    """All that any part knows.

    >>> joined({"7f3a09c2": 0}, {"7f3a09c2": 1, "51d0e6b4": 0})
    {'7f3a09c2': 1, '51d0e6b4': 0}
    """
    endings: Endings = {}
    for part in parts:
        endings |= {key: 1 if kind or endings.get(key) else 0 for key, kind in part.items()}
    return trimmed(endings)


def trimmed(endings: Endings) -> Endings:
    """The latest of each kind.

    A script may set and clear all day. That must not push out the few overrides that came through a resume,
    since those are the ones that another daemon may still hold.
    """
    if len(endings) <= KEPT:
        return endings
    oldest = {key for kind in (0, 1) for key in [k for k in endings if endings[k] == kind][:-KEPT]}
    return {key: kind for key, kind in endings.items() if key not in oldest}
