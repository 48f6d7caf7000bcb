"""Reading scalars from an accelerator without waiting for it."""

from collections import deque
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch

_Tag = TypeVar("_Tag")
_MAX_IN_FLIGHT = 256


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded on this thread's stream."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())  # type: ignore[no-untyped-call]


class Readback(Generic[_Tag]):
    """Copies go into pinned memory behind an event. All calls come from the training thread: one from
    another thread would break a graph capture."""

    def __init__(self) -> None:
        self._in_flight: deque[tuple[_Tag, torch.Tensor, Any]] = deque()

    def start(self, tag: _Tag, value: torch.Tensor) -> bool:
        """False if there will be no answer."""
        if len(self._in_flight) >= _MAX_IN_FLIGHT:
            return False
        if value.is_cpu:
            self._in_flight.append((tag, value.detach().clone(), None))
        elif value.device.type in ("cuda", "xpu"):
            device = torch.get_device_module(value.device)
            copy, done = value.detach().to("cpu", non_blocking=True), device.Event()
            done.record(device.current_stream(value.device))
            self._in_flight.append((tag, copy, done))
        else:
            return False
        return True

    def finished(self) -> Iterator[tuple[_Tag, float]]:
        while self._in_flight and ((done := self._in_flight[0][2]) is None or done.query()):
            tag, copy, _ = self._in_flight.popleft()
            yield tag, float(copy)
