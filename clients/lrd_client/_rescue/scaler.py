"""Hearing of a GradScaler's calls, which the script tells lrd nothing about.

Once the weights are lost, a scaler finds NaN at every pass and never calls `step()` again. No step hook runs
then, so without this there would be no moment at which to rewind.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.amp.grad_scaler import GradScaler

Listener = Callable[[Any, Any, Callable[[], Any]], Any]  # the scaler, the optimizer, and the call to make

_listeners: list[Listener] = []


def listen(listener: Listener) -> Callable[[], None]:
    """Have it make each call of any enabled scaler's `step`. Returns the undoing."""
    if not hasattr(GradScaler.step, "_heard_by_lrd"):
        GradScaler.step = _heard(GradScaler.step)  # type: ignore[method-assign]
    _listeners.append(listener)
    return functools.partial(_listeners.remove, listener)


def _heard(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def heard(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(step, self, optimizer, *args, **kwargs)
        for listener in _listeners if self.is_enabled() else ():
            call = functools.partial(listener, self, optimizer, call)
        return call()

    vars(heard)["_heard_by_lrd"] = True
    return heard
