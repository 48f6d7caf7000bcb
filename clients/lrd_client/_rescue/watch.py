"""Looking at this rank's weights for proof of damage, and telling it from what the script means to do."""

import math
from operator import attrgetter
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lrd._health.growth import Growth
from lrd._text import plain
from lrd.protocol import Evidence
from lrd_client._rescue.finite import magnitude
from lrd_client._rescue.orders import Damage
from lrd_client._rescue.writes import WILD, ScriptWrites, Write
from lrd_client._torch.magnitudes import Magnitudes
from lrd_client._torch.members import Members
from lrd_client._torch.weights import sample_of, weights_of

_LOOK_EVERY = 25  # updates
_MANY = 0.1  # of a tensor's values
_NEW = Growth()
_KIND = attrgetter("__class__", "is_cpu", "dtype", "layout")
_ORDINARY = Tensor, True, torch.float32, torch.strided

_Key = tuple[int, str]  # a weight's id, and the name of a part of its optimizer's state or ""


class Findings(NamedTuple):
    looked: int | None = None  # the step of a look, which all ranks take alike
    damage: Damage | None = None
    changed: bool = False  # by the script, on purpose
    grown: bool = False  # too much for training, though too little for proof


NO_FINDINGS = Findings()


class _Look(NamedTuple):
    step: int
    keys: list[_Key]
    sizes: Magnitudes


class Watch:
    """One rank's, with no collective. Only the training thread uses it.

    A look begins as an update ends, and is read after the next backward pass. Only after a deliberate write
    does the host wait for one at once.
    """

    def __init__(self, model: nn.Module, members: Members) -> None:
        self.changed_at: int | None = None  # the snapshots up to this step lack the script's latest change
        self._model, self._members = model, members
        self._writes = ScriptWrites(model)
        self.after_call = self._writes.remember
        self._look: _Look | None = None
        self.found = NO_FINDINGS
        self.forget()

    def forget(self) -> None:
        """Other weights have been loaded."""
        self._past: dict[_Key, Growth] = {}
        self._left_behind: dict[_Key, Growth] = {}  # `_past`, as it was before the last rewind
        self._until_look = _LOOK_EVERY
        self._writes.forget()
        self._drop_findings()

    def after_rewind(self) -> None:
        self._drop_findings()
        self._writes.take(0, wait=True)
        self._writes.take_as_is()
        # What the weights grew to meanwhile is no part of their past, unless this undoes the last rewind.
        earlier, self._left_behind = self._left_behind, dict(self._past)
        look = self._begin(0, with_state=False)
        for key, size in zip(look.keys, look.sizes.values(), strict=True):
            past = self._past.get(key, _NEW)
            if past.largest is not None and size <= max(past.largest, earlier.get(key, _NEW).largest or 0.0):
                self._past[key] = replace(past, largest=size)

    def accept_leap(self) -> None:
        self._past, self._look = {}, None
        self.found = self.found._replace(damage=None)

    def before_call(self, step: int) -> None:
        if not self._past:
            self._read(self._begin(step, with_state=False))
        self._writes.compare(step)
        if self._look is not None or self._writes.waiting:
            self._gather(step, wait=False)

    def after_update(self, step: int, *, is_asked: bool) -> None:
        """`step` updates are made. A look that `is_asked` for covers the optimizers' state too."""
        self._until_look -= 1
        if is_asked or self._until_look <= 0:
            self._look, self._until_look = self._begin(step, with_state=is_asked), _LOOK_EVERY

    def take(self) -> Findings:
        found = self.found
        self.found = NO_FINDINGS
        return found

    def examine(self, step: int) -> Findings:
        """How things stand just now, between two updates. It waits."""
        self._writes.compare(step)
        self._gather(step, wait=True)
        return self.found._replace(damage=self._read(self._begin(step, with_state=False)))

    def _drop_findings(self) -> None:
        self.changed_at = self._look = None
        self.found = NO_FINDINGS

    def _gather(self, step: int, *, wait: bool) -> None:
        looked, damage, changed, grown = self.found
        if (look := self._look) is not None:
            self._look, looked = None, look.step
            grown = grown or bool(self._grown(look))
            damage = self._read(look) or damage
        if writes := self._writes.take(step, wait=wait):
            found, is_meant = self._judge(writes, step)
            damage, grown = found or damage, grown or not is_meant
            changed = changed or is_meant
            if is_meant and found is None:  # beside damage, a rewind by hand may be all that is left
                self.changed_at = writes[-1].step
        self.found = Findings(looked, damage, changed, grown)

    def _judge(self, writes: list[Write], step: int) -> tuple[Damage | None, bool]:
        """The damage that they did, and whether they were meant. If neither, the loss is left to judge.

        No accident fills a tensor in a way that torch counts. But a script may do so by mistake.
        """
        loaded = {key for write in writes for key in write.loaded}
        counted = {key for write in writes for key in write.counted}
        look = self._begin(step, with_state=False)
        grown = {key: size for key, size in self._grown(look).items() if key not in loaded}
        written = [one for one in weights_of(self._members) if id(one) in counted and id(one) in grown]
        filled = {id(weight) for weight in written if _is_filled(weight, grown[id(weight)])}
        has_leapt = any(self._past[key, ""].is_damage(size) for key, size in grown.items())
        is_modest = filled == grown.keys() and not has_leapt and len(grown) <= len(look.keys) / 2
        damage = self._read(look, loaded | filled)
        # Growth or damage may be older than the write, and come to light only by this look.
        is_innocent = any(write.replaces or write.is_tame for write in writes)
        return damage, is_innocent or (is_modest if damage is None else not counted <= grown.keys())

    def _grown(self, look: _Look) -> dict[int, float]:
        """The sizes of the weights that are wildly larger than ever, by id."""
        sizes = zip(look.keys, look.sizes.values(), strict=True)
        large = [(key, size) for key, size in sizes if not (size <= WILD or key[1])]
        known = [(key, size) for key, size in large if self._past.get(key, _NEW).largest is not None]
        return {key[0]: size for key, size in known if self._growth(key, size) > WILD}

    def _begin(self, step: int, *, with_state: bool) -> _Look:
        tensors: dict[_Key, Tensor] = {
            (id(weight), ""): weight
            for group in self._members.param_groups
            for weight in group["params"]
            if (weight.requires_grad or (id(weight), "") in self._past) and not is_lazy(weight)
        }
        if with_state:
            tensors |= self._state()
        return _Look(step, list(tensors), Magnitudes(tensors.values()))

    def _state(self) -> dict[_Key, Tensor]:
        """The optimizers' tensors. Nothing, if they lie on the CPU and a quick pass shows them all finite."""
        tensors = {
            (id(weight), str(name)): value
            for table in self._members.state_tables
            for weight, entry in table.items()
            if isinstance(entry, dict)
            for name, value in entry.items()
            if isinstance(value, Tensor) and value.ndim  # a lone number may be a best loss so far
        }
        values = list(tensors.values())
        are_ordinary = tensors.keys() <= self._past.keys() and set(map(_KIND, values)) == {_ORDINARY}
        return {} if are_ordinary and math.isfinite(magnitude(values)) else tensors

    def _read(self, look: _Look, filled: set[int] | None = None) -> Damage | None:
        """A moment may leap with any hard batch, and a weight that the script has `filled` to any size."""
        damaged: list[tuple[_Key, float]] = []
        for key, size in zip(look.keys, look.sizes.values(), strict=True):
            growth, may_leap = self._past.get(key, _NEW), key[1] or (filled and key[0] in filled)
            if growth.has_turned_non_finite(size) or (growth.is_leap(size) and not may_leap):
                damaged.append((key, size))
            elif not key[1] or growth.largest is None:  # of a moment, all that counts is that it was finite
                self._past[key] = growth.after(size)
        if not damaged:
            return None
        # Damage spreads, so the weight that is worst off says most.
        key, size = max(damaged, key=lambda found: (not found[0][1], self._growth(*found)))
        name, past = self._name(key[0]), self._past[key]
        text = f"the optimizer's {plain(key[1])} of {name}" if key[1] else name
        text += f" {past.words(size)}"
        if len(damaged) > 1:
            text += f" ({len(damaged):,} tensors are damaged)"
        numbers = {
            "largest_before": past.largest,
            "largest": size if math.isfinite(size) else None,
            "damaged_tensors": len(damaged),
        }
        # Where several are NaN, nothing says in which it began.
        is_singled_out = sum(not (key[1] or math.isfinite(size)) for key, size in damaged) < 2
        evidence = Evidence(name if is_singled_out else None, numbers=numbers)
        is_finite = all(math.isfinite(size) for _, size in damaged)
        written = self._writes.counted_lately(look.step)
        is_written = all(key[0] in written and not key[1] for key, _ in damaged)
        places = {(id(weight), ""): place for place, weight in enumerate(weights_of(self._members))}
        alone = places.get(key) if len(damaged) == 1 else None
        return Damage(text, evidence, len(damaged) > 1, is_finite, is_written, alone)

    def _growth(self, key: _Key, size: float) -> float:
        return size / max(self._past[key].largest or 0.0, 1.0) if math.isfinite(size) else math.inf

    def _name(self, key: int) -> str:
        names = [name for name, weight in self._model.named_parameters() if id(weight) == key]
        names += [
            f"weight {index} of group {number}, of shape {tuple(weight.shape)}"
            for number, group in enumerate(self._members.param_groups)
            for index, weight in enumerate(group["params"])
            if id(weight) == key
        ]
        return plain(names[0][:200]) if names else "a weight that is no longer trained"


def _is_filled(weight: Tensor, largest: float) -> bool:
    """Whether many of its values are of the order of the largest, and not just a few that have flipped."""
    values = sample_of(weight)
    return values is not None and bool((values.float().abs() > largest / 10).float().mean() > _MANY)
