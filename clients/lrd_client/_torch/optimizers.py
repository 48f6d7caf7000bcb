"""Questions about a torch optimizer that its public interface does not answer."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, cast

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lrd._errors import Refused
from lrd_client._torch.compiler import uncompiled as uncompiled

_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__
_MAX_WRAPPERS = 8
_MANUAL = (
    "attach(optimizer, manual=True), and call hook.before_step() and hook.after_step() around each update."
)


def hookable(optimizer: Any) -> Optimizer:
    """The outermost optimizer whose `step` runs hooks, looking through wrappers such as Accelerate's."""
    inner = optimizer
    for _ in range(_MAX_WRAPPERS):
        if any(kind.__module__.partition(".")[0] == "deepspeed" for kind in type(inner).__mro__):
            # ZeRO steps the torch optimizer once for each group, with the other groups taken out.
            raise Refused(
                f"DeepSpeed's {type(inner).__name__} steps its optimizer in parts", f"Use {_MANUAL}"
            )
        has_tables = "_optimizer_step_pre_hooks" in getattr(inner, "__dict__", ())
        if has_tables and isinstance(inner, Optimizer) and getattr(type(inner).step, "hooked", False):
            return inner
        inner = getattr(inner, "optimizer", None)
    if not hasattr(optimizer, "param_groups"):
        raise Refused(f"a {type(optimizer).__name__} is not an optimizer", "Pass the torch optimizer first.")
    raise Refused(
        f"{type(optimizer).__name__} does not run torch's step hooks",
        f"Pass the torch optimizer that it wraps. Or use {_MANUAL}",
    )


def stepping_part(optimizer: Any) -> Any:
    """A SAM-like wrapper holds the state, but may update through its base optimizer's `step` alone."""
    base = getattr(optimizer, "base_optimizer", None)
    return base if isinstance(base, Optimizer) and base.param_groups is optimizer.param_groups else optimizer


def register_first_post_hook(optimizer: Optimizer, hook: Callable[..., None]) -> RemovableHandle:
    """An earlier hook may step a scheduler, which must not see an override."""
    handle = optimizer.register_step_post_hook(hook)
    cast(Any, optimizer._optimizer_step_post_hooks).move_to_end(handle.id, last=False)
    return handle


def step_depth(optimizer: Optimizer) -> int:
    """How many hooked `step()` calls of this optimizer are under way. `super().step()` makes it 2."""
    return sum(
        frame.f_code.co_filename == _STEP_WRAPPER.co_filename
        and frame.f_code.co_name == _STEP_WRAPPER.co_name
        and frame.f_locals.get("self") is optimizer
        for frame in _frames()
    )


def is_fake_step() -> bool:
    """Whether torch.distributed.checkpoint is stepping at rate 0, only to create the optimizer's state."""
    return any(frame.f_code.co_name == "_init_optim_state" for frame in _frames())


def own_counter(optimizer: Any) -> int | None:
    """The number of updates that the optimizer itself has counted, as Adam does and SGD does not."""
    optimizer = getattr(optimizer, "optim", optimizer)  # ZeroRedundancyOptimizer's shard
    states = [*getattr(optimizer, "state", {}).values(), *optimizer.param_groups]
    steps = [state.get("step") for state in states if isinstance(state, dict)]
    counts = [step for step in steps if isinstance(step, int | float) or _is_scalar(step)]
    try:
        return max((int(count) for count in counts), default=None)  # type: ignore[arg-type]
    except (ValueError, OverflowError, RuntimeError):
        return None


def _is_scalar(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
