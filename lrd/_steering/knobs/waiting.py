"""Holding a change back for one update, where it touches a knob that is read before `step()`.

News enters a run inside `step()`. By then the script has read `clip.value` for that update. So what the news
starts, starts with the next update, and what it ends lingers through this one. Both are written into the
overrides, so that a checkpoint and an export have them.
"""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec.structs import replace

from lrd._steering import stack
from lrd._steering.knobs.checks import is_early
from lrd._steering.knobs.words import knobs_in
from lrd.protocol import KnobFacts, Override


def is_read_already(changed: Iterable[Override], step: int, known: Sequence[KnobFacts]) -> bool:
    """Whether starting or ending these would change a value that the update at `step` has read."""
    return any(
        (override.knobs or override.leaving)
        and is_early(knobs_in(override), known)
        and stack.acts(stack.placed(override, step), step)
        for override in changed
    )


def postponed(override: Override, step: int) -> Override:
    """Placed for a trainer that takes it at `step`, but not acting on that update."""
    if stack.start_of(placed := stack.placed(override, step)) > step:
        return placed
    if override.start is None and override.at is None:
        return replace(override, start=step + 1)
    return replace(placed, not_before=step + 1)  # its ramp and its window keep their steps


def lingering(override: Override, step: int, cause: Literal["withdrawn", "expired"]) -> Override:
    return replace(override, ending=(step + 1, cause))


def is_postponed(override: Override, step: int) -> bool:
    """Whether it starts after `step` only by this rule, so that nobody should call it scheduled."""
    return override.start == step + 1 and override.at is None and not override.delay
