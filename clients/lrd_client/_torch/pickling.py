"""Pickles and deep copies of a whole optimizer."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


def carry_through_pickle(
    optimizer: Optimizer, stamp: Callable[[list[dict[str, Any]]], None]
) -> Callable[[], None]:
    """Have `pickle` and `deepcopy` of the whole optimizer take the present state. Returns the undoing."""
    reference = weakref.ref(optimizer)

    def get_state() -> Any:
        live = reference()
        assert live is not None
        state = dict(type(live).__getstate__(live))
        state.pop("__getstate__", None)
        for name in [name for name in state if name.startswith("_optimizer_") and name.endswith("_hooks")]:
            state[name] = type(state[name])((k, f) for k, f in state[name].items() if not _is_ours(f))
        if "param_groups" in state:
            state["param_groups"] = [dict(group) for group in state["param_groups"]]
            stamp(state["param_groups"])
        return state

    def undo() -> None:
        if (live := reference()) is not None:
            vars(live).pop("__getstate__", None)

    vars(optimizer)["__getstate__"] = get_state
    return undo


def _is_ours(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("lrd_client.")
