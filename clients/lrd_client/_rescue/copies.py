"""Copying tensors to host memory, inside whatever dicts and lists hold them, and putting them back."""

import copy
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from lrd_client._rescue.sharing import Part
from lrd_client._torch.backup import is_plain, overwrite
from lrd_client._torch.readback import is_capturing, local
from lrd_client._torch.weights import nested

Parts = Mapping[int, Part]  # by the tensor's id
_Batch = tuple[list[Tensor], list[Tensor]]  # targets and sources
_NBYTES, _KIND = attrgetter("nbytes"), attrgetter("shape", "dtype", "layout", "is_cpu")
_RELEASE_SECONDS = 10.0
_PLAIN = Tensor, torch.nn.Parameter
_IMMUTABLE = frozenset({float, int, bool, str, type(None)})


def size_of(thing: Any, parts: Parts) -> int:
    """The bytes that its copy takes."""
    return sum(_size(_source(tensor, parts.get(id(tensor)))) for tensor in nested(Tensor, thing))


class Copy(Struct, frozen=True):
    """One tensor's values, or this rank's part of them, and enough to make it anew."""

    values: Tensor
    device: torch.device
    sharding: Any  # a DTensor's class and spec
    part: Part | None
    kind: object = None  # what a tensor must be like to be copied into `values`. None: they serve no other
    is_batched: bool = False  # it is of a whole tensor on the CPU, so the next may be made in a batch


class Copier:
    """Makes the copies of one snapshot after another. The training thread uses it.

    Copies from a CUDA device are pinned, and only queued. `join` orders later work behind them.
    """

    def __init__(self) -> None:
        self.taken = 0  # bytes so far
        self._streams: dict[torch.device, Any] = {}
        self._begun: set[torch.device] = set()
        self._pinned_for: set[torch.device] = set()
        self._aside: list[tuple[weakref.ref[Tensor], tuple[int, torch.Size], Copy]] = []  # with its version

    def take(self, thing: Any, parts: Parts, spare: Any = None, *, aside: bool = False) -> Any:
        """`spare` is what an earlier call gave for it, and is overwritten wherever it still fits.

        With `aside` a GPU copies it beside its work. Until `join`, a write through `.data` may show.
        """
        batch: _Batch = [], []
        saved = self._take(thing, parts, spare, aside, batch)
        if batch[0]:
            with torch.no_grad():
                torch._foreach_copy_(*batch)
            self.taken += sum(map(_NBYTES, batch[0]))
        return saved

    def join(self) -> None:
        """It makes the device wait, and never the host."""
        for device in self._begun:
            torch.cuda.current_stream(device).wait_stream(self._streams[device])
        for reference, (version, shape), saved in self._aside:
            tensor = reference()
            # The script has written it after all, as in resetting the moments.
            if tensor is not None and tensor._version != version and tensor.shape == shape:
                saved.values.copy_(_source(tensor, saved.part), non_blocking=True)
        self._begun = set()
        self._aside = []

    def release(self) -> None:
        """After `join`, once the copies are gone. torch's cache would keep their pinned memory for good."""
        if not self._pinned_for or is_capturing():
            return
        deadline = time.monotonic() + _RELEASE_SECONDS
        with suppress(RuntimeError):  # a device that has failed or hung must not stop the closing
            while self._pinned_for:  # memory that a copy is still writing would stay
                event = torch.cuda.current_stream(self._pinned_for.pop()).record_event()
                while not event.query():
                    if time.monotonic() > deadline:
                        return
                    time.sleep(0.001)
            torch._C._host_emptyCache()

    def _take(self, thing: Any, parts: Parts, spare: Any, aside: bool, batch: _Batch) -> Any:
        if isinstance(thing, dict):
            return self._take_dict(thing, parts, spare if type(spare) is dict else {}, aside, batch)
        if type(thing) in _IMMUTABLE:
            return thing
        if type(thing) in (list, tuple):
            pairs = zip(thing, chain(spare if type(spare) is type(thing) else (), repeat(None)), strict=False)
            return type(thing)(self._take(one, parts, old, aside, batch) for one, old in pairs)
        if isinstance(thing, Tensor):
            return self._copy(thing, parts.get(id(thing)), spare, aside)
        return copy.deepcopy(thing)

    def _take_dict(
        self, table: dict[Any, Any], parts: Parts, spares: dict[Any, Any], aside: bool, batch: _Batch
    ) -> dict[Any, Any]:
        """Whole tensors on the CPU go into `batch`: for a small one, `_copy` costs more than its values."""
        saved = {}
        for key, thing in table.items():
            spare = spares.get(key)
            is_whole = type(thing) in _PLAIN and id(thing) not in parts
            if is_whole and type(spare) is Copy and spare.is_batched and spare.kind == _KIND(thing):
                batch[0].append(spare.values)
                batch[1].append(thing)
                saved[key] = spare
            else:
                saved[key] = self._take(thing, parts, spare, aside, batch)
        return saved

    def _copy(self, tensor: Tensor, part: Part | None, spare: Any, aside: bool) -> Copy:
        source = _source(tensor, part)
        spec = getattr(tensor, "_spec", None)
        sharding = None if spec is None else (type(tensor), spec)
        self.taken += _size(source)
        if not is_plain(source):
            return Copy(source.to("cpu", copy=True), source.device, sharding, None)
        kind = _shared(_KIND(source))
        fits = type(spare) is Copy and spare.kind == kind and spare.device == source.device
        values = spare.values if fits else self._allocate(source)
        is_batched = source.is_cpu and part is None and sharding is None
        saved = Copy(values, source.device, sharding, part, kind, is_batched)
        if part is not None:
            part.values = saved.values
        if not (source.is_cuda and aside) or tensor.is_inference():
            saved.values.copy_(source, non_blocking=source.is_cuda)
            return saved
        stream = self._stream_for(source.device)
        with torch.cuda.stream(stream):
            saved.values.copy_(source, non_blocking=True)
        # If the script frees it, as in offloading, the allocator must not hand its memory out just yet.
        source.record_stream(stream)
        self._aside.append((weakref.ref(tensor), (tensor._version, tensor.shape), saved))
        return saved

    def _stream_for(self, device: torch.device) -> Any:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        if device not in self._begun:
            self._begun.add(device)
            self._streams[device].wait_stream(torch.cuda.current_stream(device))
        return self._streams[device]

    def _allocate(self, like: Tensor) -> Tensor:
        with torch.inference_mode(False):
            if like.is_cuda:
                self._pinned_for.add(like.device)
                with suppress(RuntimeError):  # pinned memory may be limited; plain memory is only slower
                    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)
            return torch.empty(like.shape, dtype=like.dtype, device="cpu")


@lru_cache(maxsize=1024)
def _shared(kind: object) -> object:
    """One object for all equal kinds, since one for each copy would be out of the processor's caches."""
    return kind


def _source(tensor: Tensor, part: Part | None) -> Tensor:
    shard = local(tensor).detach()
    return shard if part is None else part.of(shard)


def _size(shard: Tensor) -> int:
    """torch rounds each piece of pinned memory up to a power of two."""
    if shard.layout != torch.strided and not shard.is_mkldnn:
        values = shard._values() if shard.is_sparse else shard.values()
        return values.nbytes + len(values) * 8 * (shard.sparse_dim() if shard.is_sparse else 1)
    size = shard.numel() * shard.element_size()
    return 1 << (size - 1).bit_length() if shard.is_cuda and size else size


def await_copies(saved: Any) -> None:
    """Before the host reads them."""
    for device in {one.device for one in nested(Copy, saved) if one.device.type == "cuda"}:
        torch.cuda.synchronize(device)


def paired(saved: Any, present: Any) -> Iterator[tuple[int, Tensor]]:
    """The id of each tensor in `present`, with the values that `saved` holds for it."""
    if isinstance(saved, Copy):
        yield id(present), saved.values
    elif isinstance(saved, dict) and isinstance(present, dict):
        for key in saved.keys() & present.keys():
            yield from paired(saved[key], present[key])
    elif isinstance(saved, list | tuple) and isinstance(present, list | tuple):
        for pair in zip(saved, present, strict=False):
            yield from paired(*pair)


def restored(saved: Any, present: Any) -> Any:
    """What `Copier.take` was given. Where it fits it goes into `present`, which others may hold on to.

    A tensor of which this rank has only a part gets its values from the next `Sharing.gather`.
    """
    if isinstance(saved, Copy):
        return _restored_tensor(saved, present)
    if type(saved) in (list, tuple):
        fits = type(present) is type(saved) and len(present) == len(saved)
        entries = type(saved)(map(restored, saved, present if fits else [None] * len(saved)))
        if type(saved) is list and type(present) is list:
            present[:] = entries
            return present
        return entries
    if not isinstance(saved, dict):
        return copy.deepcopy(saved)
    table = present if isinstance(present, dict) else {}
    for key in [key for key in table if key not in saved]:
        del table[key]
    for key, part in saved.items():
        table[key] = restored(part, table.get(key))
    return table


def _restored_tensor(saved: Copy, present: Any) -> Tensor:
    values, part = saved.values, saved.part
    if isinstance(present, Tensor):
        shard = local(present)
        shape = values.shape if part is None else part.shape
        if (shard.shape, shard.dtype, shard.layout) == (shape, values.dtype, torch.strided):
            if part is None:
                overwrite(shard, values)
            else:
                part.targets.append(shard)
            return present
    if part is None:
        fresh = values.to(saved.device, copy=True)
    else:
        fresh = torch.empty_strided(part.shape, part.stride, dtype=values.dtype, device=saved.device).zero_()
        part.targets.append(fresh)
    if saved.sharding is not None:
        kind, spec = saved.sharding
        fresh = kind.from_local(fresh, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)
    return fresh
