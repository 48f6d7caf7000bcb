"""Keeping lrd's code out of `torch.compile`."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_StepHook = Callable[[Any, Any, Any], Any]
# Before this torch, each call of `get_eval_frame_callback` drops a reference to its answer. Python 3.11 then
# frees None after some thousands of updates, and aborts.
_SAFE_TO_ASK = "2.8"


def uncompiled(function: _Function) -> _Function:
    """Keep `torch.compile` from tracing `function`, as it would trace any step hook."""
    return cast(_Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def uncompiled_hook(hook: _StepHook) -> _StepHook:
    """`uncompiled`, but its wrapper, which costs more than a routine update, runs only under a compiler."""
    wrapped = uncompiled(hook)
    if torch.__version__ < _SAFE_TO_ASK:
        return wrapped
    try:
        from torch._C._dynamo.eval_frame import get_eval_frame_callback
        from torch._dynamo.decorators import skip
    except ImportError:
        return wrapped

    def choose(optimizer: Any, args: Any, kwargs: Any) -> Any:
        if get_eval_frame_callback() is None:  # the very state that the wrapper would bring about
            return hook(optimizer, args, kwargs)
        return wrapped(optimizer, args, kwargs)

    return skip(choose)
