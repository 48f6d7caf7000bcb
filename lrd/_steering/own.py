"""What a call from the training process does to the stack. Every rank works it out alike."""

from collections.abc import Mapping

from msgspec.structs import replace

from lrd._errors import Refused
from lrd._steering import ramp_back, stack
from lrd.protocol import MAX_OVERRIDES, Call, Override, maker_of

_HIDDEN_KEPT = 32


def effect(call: Call, held: Mapping[str, Override], step: int) -> tuple[list[str], Override | None]:
    """The ids that it ends, and the override that it adds. A maker ends only what it has made."""
    own = [override for override in held.values() if override.maker == maker_of(call.id)]
    ending = [o for o in own if call.ends is not None and o.id.startswith(call.ends)]
    ended = [override.id for override in ending]
    if call.adds is None:
        return ended, None
    last = max((override.order for override in held.values() if override.via == "socket"), default=0)
    added = stack.placed(replace(call.adds, order=last + 1), step)
    if call.ends is not None:
        ramp = ramp_back.carrying(added, ending, (o for o in held.values() if o.id not in ended), step)
        return ended, ramp if ramp.leaving else None
    ended = _long_hidden(own, step)
    if len(held) - len(ended) >= MAX_OVERRIDES:
        raise Refused("the run would hold more than the limit of 1,000 overrides", "Clear some first.")
    return ended, added


def _long_hidden(own: list[Override], step: int) -> list[str]:
    """A script may call `set` at every step. Of those that a later one hides for good, only the last stay."""
    if len(own) <= _HIDDEN_KEPT:
        return []
    hidden, aims = [], set[range | None]()
    for override in reversed(stack.in_force(own, step - 1, ("file", "socket"))):
        # One for a single group has changed the ratios, which a `set` for all keeps.
        if (aim := stack.aimed_groups(override)) in aims and not override.leaving:
            hidden.append(override.id)
        elif override.kind == "set" and override.duration is None and stack.weight(override, step) == 1:
            aims.add(aim)
    return hidden[_HIDDEN_KEPT:]
