"""Noticing what the script does to its model between two updates: pruning, loading, switching a flag.

torch counts the writes to a tensor, but not those through `.data`, so a few values are compared too. A write
that comes every few updates, as in clipping weights or moving a target network, is part of the training.
"""

import functools
import gc
import weakref
from collections import deque
from collections.abc import Callable
from itertools import chain
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lrd_client._rescue.samples import Sample, Sampler, can_sample
from lrd_client._torch.readback import HostCopy

_ROUTINE = 4  # updates
_TENSORS = 24  # how many weights are sampled, and as many buffers
WILD = 3.0  # a write that makes weights this many times as large may be an accident
_MOST_WAITING = 8

_VERSION, _IS_TRAINED = attrgetter("_version"), attrgetter("requires_grad")
_listeners = weakref.WeakSet["ScriptWrites"]()


class Write(NamedTuple):
    step: int  # of the update that it came before
    loaded: frozenset[int]  # the ids of the weights that `load_state_dict` filled
    replaces: bool  # a tensor, which no accident does
    counted: frozenset[int] = frozenset()  # the ids of the tensors that torch knows the script has written
    is_tame: bool = False  # it has altered some samples, and made none of them wildly larger


class _Place(NamedTuple):
    name: str
    table: Any
    key: str
    is_weight: bool


class _Comparison(NamedTuple):
    write: Write
    replaced: set[str]
    counted: set[str]  # by torch, as written
    sampled: list[tuple[_Place, int]]  # with the number of values from each
    values: HostCopy | None  # before and after
    is_first: bool


class ScriptWrites:
    """Call `compare` before each write of an optimizer's, and `remember` after it.

    Only the training thread uses it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._loaded: set[int] = set()
        self.waiting = deque[_Comparison]()  # for `take`
        self._last: dict[tuple[str, str], int] = {}  # the step of the latest write of each kind to a tensor
        self.forget()

    def forget(self) -> None:
        _listeners.discard(self)
        self._places: list[_Place] = []
        self._place_tables: list[Any] = []
        self._tables: list[Any] = []
        self._children: list[Any] = []
        self._empty_tables: list[Any] = []  # with `_empty_keys`, the places that hold None
        self._empty_keys: list[str] = []
        self._outline: list[int] | None = None
        self._entries: list[int] = []  # the id of everything in `_tables`
        # For each place: which tensor is there, whether it is trained, and torch's count of writes to it.
        self._tensors: list[Any] = []
        self._are_trained: list[bool] = []
        self._versions: list[int] = []
        self._chosen: list[int] = []
        self._sampled: list[Any] = []  # the tensors at those places
        self._sampler = Sampler()
        self._sample: Sample | None = None
        self.waiting.clear()
        self._last.clear()
        self._is_first = True  # what is written right after a start is written at every update

    def remember(self) -> None:
        tensors = self._tensors
        try:
            self._versions = list(map(_VERSION, tensors))
        except (AttributeError, RuntimeError, ValueError):  # one is gone, lazy, or made in inference mode
            self._versions = list(map(_version, tensors))
        self._sample = self._sampler.take(self._sampled)

    def take_as_is(self) -> None:
        """After a write of lrd's, which may have replaced tensors too."""
        self._find_tensors()
        self.remember()

    def compare(self, step: int) -> None:
        """With what was remembered. It does not wait for a GPU."""
        if self._is_as_remembered():
            self._is_first = False
            return
        places, chosen, before, is_new = self._places, self._chosen, self._sample, self._outline is None
        tensors, are_trained, versions = self._tensors, self._are_trained, self._versions
        self._find_tensors()
        self.remember()
        loaded = self._loaded
        self._loaded = set()
        if is_new:
            return
        is_first = self._is_first
        self._is_first = False
        after = self._sample
        may_differ = places is self._places and before and after and before.may_differ(after)
        replaced = counted = set[str]()
        if (
            places is not self._places
            or versions != self._versions
            or are_trained != self._are_trained
            or not all(map(is_, tensors, self._tensors))
        ):
            then = _stamps(places, tensors, are_trained, versions)
            now = _stamps(self._places, self._tensors, self._are_trained, self._versions)
            names = {name for name, _ in then.items() ^ now.items()}
            counted = {name for name in names & then.keys() & now.keys() if then[name][:2] == now[name][:2]}
            replaced = names - counted
        elif not may_differ:
            return
        values = (
            HostCopy(torch.stack([before.tensor(), after.tensor()]))
            if may_differ and before and after
            else None
        )
        sampled = [(places[chosen[part.position]], part.length) for part in before.parts] if before else []
        write = Write(step, frozenset(loaded.intersection(map(id, self._tensors))), bool(replaced))
        self.waiting.append(_Comparison(write, replaced, counted, sampled, values, is_first))

    def take(self, step: int, *, wait: bool = False) -> list[Write]:
        """Those that look deliberate. A GPU's values come an update late, unless it is to `wait`."""
        found = []
        while self.waiting:
            write = (comparison := self.waiting[0]).write
            is_here = self._sample is None or isinstance(self._sample.values, bytes)
            if not (wait or is_here or write.step < step or len(self.waiting) > _MOST_WAITING):
                break
            self.waiting.popleft()
            if (deliberate := self._if_deliberate(comparison)) is not None:
                found.append(deliberate)
        return found

    def counted_lately(self, step: int) -> frozenset[int]:
        """The ids of the tensors that the script has just written, even if it always does."""
        last = self._last.items()
        return self._ids({name for (kind, name), at in last if kind == "counted" and step - at <= _ROUTINE})

    def _ids(self, names: set[str]) -> frozenset[int]:
        pairs = zip(self._places, self._tensors, strict=True)
        return frozenset(id(tensor) for place, tensor in pairs if place.name in names)

    def _if_deliberate(self, comparison: _Comparison) -> Write | None:
        write, replaced, counted, sampled, _, is_first = comparison
        pairs = _altered(comparison)
        replaced = self._unusual("replaced", replaced, write.step)
        counted = self._unusual("counted", counted, write.step)
        altered = self._unusual("altered", set(pairs), write.step)
        # A load stands out even among writes that come at every update.
        is_load = self._unusual("loaded", set(map(str, write.loaded)), write.step)
        if is_first or not (replaced or counted or altered or is_load):
            return None
        if not (replaced or is_load):
            uncounted = altered - counted
            weights = [pairs[one.name] for one, _ in sampled if one.is_weight and one.name in uncounted]
            if (weights and _has_grown(torch.cat(weights, 1))) or (not altered and self._are_most(counted)):
                return None
        is_tame = bool(altered) and not any(_has_grown(pairs[name]) for name in altered)
        return write._replace(counted=self._ids(counted), is_tame=is_tame)

    def _are_most(self, names: set[str]) -> bool:
        """If most weights were written and show no change, they were put back, as after an average."""
        trained = [self._places[index].name for index in self._chosen if self._are_trained[index]]
        return len(names.intersection(trained)) > max(len(trained) / 2, 1)

    def _unusual(self, kind: str, names: set[str], step: int) -> set[str]:
        unusual = {name for name in names if step - self._last.get((kind, name), -_ROUTINE - 1) > _ROUTINE}
        self._last.update({(kind, name): step for name in names})
        return unusual

    def _is_as_remembered(self) -> bool:
        """The routine case on the CPU, in few calls."""
        tensors, sample = self._tensors, self._sample
        if self._loaded or sample is None or not isinstance(sample.values, bytes):
            return False
        try:
            return (
                list(map(_VERSION, tensors)) == self._versions
                and list(map(_IS_TRAINED, tensors)) == self._are_trained
                and self._entries == self._present_entries()
                and self._sampler.read() == sample.values
            )
        except (AttributeError, RuntimeError, ValueError):
            return False

    def _find_tensors(self) -> None:
        if self._outline is None or self._outline != self._present_outline():
            self._walk()
        self._tensors = list(map(dict.get, self._place_tables, self._place_keys))
        self._entries = self._present_entries()
        self._sampled = [self._tensors[index] for index in self._chosen]
        try:
            self._are_trained = list(map(_IS_TRAINED, self._tensors))
        except AttributeError:  # one has been set to None
            self._are_trained = [tensor is not None and tensor.requires_grad for tensor in self._tensors]

    def _present_entries(self) -> list[int]:
        """The collector lists the values of many dicts in one call, in half the time that a loop takes."""
        return list(map(id, gc.get_referents(*self._tables)))

    def _present_outline(self) -> list[int]:
        children = chain.from_iterable(map(dict.values, self._children))
        filled = map(dict.get, self._empty_tables, self._empty_keys)
        return [*map(len, self._tables), *map(id, children), *map(id, filled)]

    def _walk(self) -> None:
        self._places = []
        self._tables, self._children, self._empty_tables, self._empty_keys = [], [], [], []
        for path, module in self._model.named_modules():
            if not isinstance(module._modules, dict):  # TorchScript keeps its tensors elsewhere
                continue
            self._tables += [module._parameters, module._buffers, module._modules]
            if module._modules:
                self._children.append(module._modules)
            tables: list[Any] = [module._parameters]
            if not getattr(module, "track_running_stats", False):  # those move in each forward pass
                tables.append(module._buffers)
            caches = getattr(module, "_non_persistent_buffers_set", ())
            for table in tables:
                for key in [key for key in table if key not in caches] if isinstance(table, dict) else ():
                    if table[key] is None:
                        self._empty_tables.append(table)
                        self._empty_keys.append(key)
                    else:
                        self._places.append(_Place(f"{path}.{key}", table, key, table is tables[0]))
        self._place_tables = [place.table for place in self._places]
        self._place_keys = [place.key for place in self._places]
        self._outline = self._present_outline()
        self._chosen = []
        tensors = [place.table[place.key] for place in self._places]
        for is_weight in True, False:
            usable = [
                i
                for i, place in enumerate(self._places)
                if place.is_weight == is_weight and can_sample(tensors[i])
            ]
            matrices = [index for index in usable if tensors[index].ndim > 1]
            usable = matrices if is_weight and len(matrices) > 4 else usable
            self._chosen += usable[:: len(usable) // (_TENSORS + 1) + 1]
        self._sampler = Sampler()
        _hear_of_loads(self)


def _altered(comparison: _Comparison) -> dict[str, Tensor]:
    """The samples that differ, by name: a row from before, and one from after."""
    if comparison.values is None:
        return {}
    both = comparison.values.read().float()
    differs = ~torch.isclose(both[0], both[1], rtol=1e-3, atol=1e-6, equal_nan=True)
    if not differs.any():
        return {}
    places, lengths = zip(*comparison.sampled, strict=True)
    parts = zip(places, torch.split(both, list(lengths), 1), torch.split(differs, list(lengths)), strict=True)
    return {
        place.name: pair
        for place, pair, flags in parts
        if int(flags.sum()) > (place.is_weight and len(flags) > 1)  # one weight is an accident
    }


def _has_grown(pair: Tensor) -> bool:
    before, after = pair.norm(dim=1).tolist()
    return not after <= WILD * before


def _stamps(
    places: list[_Place], tensors: list[Any], are_trained: list[bool], versions: list[int]
) -> dict[str, tuple[int, bool, int]]:
    stamps = zip(map(id, tensors), are_trained, versions, strict=True)
    return {place.name: stamp for place, stamp in zip(places, stamps, strict=True)}


def _version(tensor: Tensor | None) -> int:
    try:
        return tensor._version  # type: ignore[union-attr]
    except (AttributeError, RuntimeError, ValueError):
        return 0


def _hear_of_loads(listener: ScriptWrites) -> None:
    """A module's own hooks would travel with each pickle and each copy of the model."""
    _listeners.add(listener)
    if not hasattr(nn.Module.load_state_dict, "_heard_by_lrd"):
        nn.Module.load_state_dict = _heard(nn.Module.load_state_dict)  # type: ignore[method-assign]


def _heard(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def heard(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = load(self, *args, **kwargs)
        for listener in list(_listeners):
            listener._loaded.update(map(id, self.parameters()))
        return result

    vars(heard)["_heard_by_lrd"] = True
    return heard
