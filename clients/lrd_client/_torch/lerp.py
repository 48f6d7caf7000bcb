"""Moving float32 averages towards half-precision weights, at close to the speed of memory.

torch's `lerp` wants one type, so each weight is widened first. A float32 copy of a whole large weight would
go out to memory and come back. So the weights pass in pieces through a small buffer that stays in the cache.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

_PIECE_FOR_EACH_CPU_THREAD = 2**17  # elements
_PIECE_ON_A_DEVICE = 2**22  # fits a GPU's L2 cache, and is worth a kernel launch


def move_towards(averages: list[Tensor], weights: list[Tensor], share: float) -> None:
    """Move each average `share` of the way to its weight. All weights have one type and one device."""
    first = averages[0]
    if weights[0].dtype == first.dtype:
        torch._foreach_lerp_(averages, weights, share)
        return
    room = _PIECE_FOR_EACH_CPU_THREAD * torch.get_num_threads() if first.is_cpu else _PIECE_ON_A_DEVICE
    pieces: list[tuple[Tensor, Tensor]] = []
    for average, weight in zip(averages, weights, strict=True):
        if type(average) is Tensor and average.is_contiguous() and weight.is_contiguous():
            pieces += zip(
                torch.split(average.view(-1), room), torch.split(weight.view(-1), room), strict=True
            )
        else:
            average.lerp_(weight.to(average.dtype), share)
    buffer = torch.empty(room, dtype=first.dtype, device=first.device)
    for targets, sources, size in _batches(pieces, room):
        if len(sources) == 1:
            targets[0].lerp_((buffer if size == room else buffer[:size]).copy_(sources[0]), share)
        else:
            widened = list(torch.split(buffer[:size], [len(source) for source in sources]))
            torch._foreach_copy_(widened, sources)
            torch._foreach_lerp_(targets, widened, share)


def _batches(
    pieces: list[tuple[Tensor, Tensor]], room: int
) -> Iterator[tuple[list[Tensor], list[Tensor], int]]:
    """As many pieces at a time as fill the buffer, and their size together."""
    targets: list[Tensor] = []
    sources: list[Tensor] = []
    size = 0
    for target, source in pieces:
        if size + (length := source.numel()) > room:
            yield targets, sources, size
            targets, sources, size = [], [], 0
        targets.append(target)
        sources.append(source)
        size += length
    if sources:
        yield targets, sources, size
