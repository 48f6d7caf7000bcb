"""How one release tells what another can do.

Daemons and trainers live for weeks, so an old one may get a request that it would misread. Each side
therefore lists its capabilities: a trainer in `Hello`, the daemon in `Snapshot` and `Pong`. A request names
those that it `needs`, and is refused if either side lacks one. Release 0.1.0 lists none.
"""

from collections.abc import Collection, Iterable

from lrd._errors import Refused

# What this release can do beyond 0.1.0
CAPABILITIES: tuple[str, ...] = (
    "actions",
    "note",
    "outlets",
    "pages",
    "times_and_shares",
    "ramp_back",
    "own_changes",
    "rescue",
    "knobs",
)
_DAEMONS_ALONE = ("times_and_shares",)  # a trainer only ever gets steps and rates
_IN_WORDS = {
    "times_and_shares": "times, `2k` and shares of the peak",
    "ramp_back": "ramping back with --over",
}

# Other unknown fields are ignored. These change what a request means: without its `knob`, a request to set
# the weight decay would set the rate.
RESERVED_FIELDS = ("knob", "knobs", "then", "action")


def require(needed: Iterable[str], offered: Collection[str], *, trainer_of: str | None = None) -> None:
    """Refuse unless the daemon, or else the trainer of that run, has `offered` all that is `needed`."""
    known = (*offered, *_DAEMONS_ALONE) if trainer_of else offered
    lacking = (name for name in dict.fromkeys(needed) if name not in known)
    if not (missing := ", ".join(_IN_WORDS.get(name, name) for name in lacking)):
        return
    if trainer_of is None:
        raise Refused(
            f"the daemon's lrd is too old for {missing}",
            "Upgrade lrd where the daemon runs, and restart the daemon. Training goes on meanwhile.",
        )
    raise Refused(
        f"the trainer of {trainer_of} has an lrd that is too old for {missing}",
        "Upgrade lrd in the training environment, and resume the run from a checkpoint.",
    )


def reserved(field: str, op: str) -> Refused:
    """The refusal of a request that has one of `RESERVED_FIELDS`, where this release gives it no meaning."""
    return Refused(
        f"this daemon cannot honour the reserved field {field!r} in {op!r}",
        "Leave it out, or upgrade lrd where the daemon runs and restart the daemon.",
    )
