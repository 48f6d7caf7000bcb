"""Hearing of an exception in `optimizer.step()`, for which torch has no hook."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from lrd_client._torch.optimizers import step_frames


class Skipped(Exception):
    """Ends a `step()` that a rescue skips, and is caught around it. It is no failure. It holds the loss."""


def on_failure(optimizer: Any, failed: Callable[[BaseException], None]) -> Callable[[], None]:
    """From a pre-hook: call `failed` if the `step()` that is under way raises. Returns the way to stop.

    It traces that one frame as a debugger would, which slows Python calls down, so it is for rare updates.
    Under a real debugger it does nothing.
    """
    frame = next(step_frames(optimizer), None)
    if frame is None or sys.gettrace() is not None:
        return lambda: None

    def no_other_frame(frame: FrameType, event: str, argument: Any) -> None:
        return None

    def stop() -> None:
        if sys.gettrace() is no_other_frame:
            sys.settrace(None)

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and argument[0] is not Skipped and sys.gettrace() is no_other_frame:
            stop()
            failed(argument[1])
        return trace if sys.gettrace() is no_other_frame else None

    frame.f_trace, frame.f_trace_lines = trace, False
    sys.settrace(no_other_frame)
    return stop
