"""Bringing recorded values to the host without waiting for an accelerator."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lrd._errors import Refused
from lrd._text import quoted
from lrd_client._torch.readback import is_capturing

_MOST_IN_FLIGHT = 1024
_LAZY_STEPS = 2  # by then a lazy device has run the step's graph, so reading starts no computation


class _Parcel(NamedTuple):
    step: int
    values: dict[str, float | Tensor]
    copies: list[Any]  # a device's event for each copy under way
    due: int  # the step from which it may be read


class Transit:
    """Values on their way, in order. For the training thread only: another would break a graph capture."""

    def __init__(self) -> None:
        self._parcels: deque[_Parcel] = deque()

    def send(self, step: int, values: dict[str, Any]) -> None:
        sent: dict[str, float | Tensor] = {}
        copies, due = [], step
        for name, value in values.items():
            if value is None:
                continue
            value = getattr(value, "_local_tensor", value)  # asking for a whole DTensor would be a collective
            if not isinstance(value, Tensor) or value.is_cpu or value.numel() != 1:
                sent[name] = scalar(value, name)
            elif value.is_meta or is_capturing() or len(self._parcels) >= _MOST_IN_FLIGHT:
                continue
            elif value.device.type in ("cuda", "xpu", "mps"):
                sent[name] = value.detach().to("cpu", non_blocking=True)
                copies.append(_event_now(value.device))
            else:  # XLA and its like have no events. The clone is safe from a later `loss += ...`.
                sent[name], due = value.detach().clone(), step + _LAZY_STEPS
        if sent:
            self._parcels.append(_Parcel(step, sent, copies, due))

    def arrived(self, step: int) -> Iterator[tuple[int, dict[str, float]]]:
        parcels = self._parcels
        if not parcels or is_capturing():
            return
        while parcels and parcels[0].due <= step and all(copy.query() for copy in parcels[0].copies):
            parcel = parcels.popleft()
            yield parcel.step, {name: float(value) for name, value in parcel.values.items()}


def scalar(value: Any, name: str) -> float:
    try:
        return float(value.item() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise Refused(
            f"a {name} must be one number, not {quoted(value)}", "Reduce it, as with .mean()."
        ) from None


def _event_now(device: torch.device) -> Any:
    """An event that is done once all work queued on the device so far is."""
    module = torch.get_device_module(device)
    event = module.Event()
    event.record(*(() if device.type == "mps" else (module.current_stream(device),)))
    return event
