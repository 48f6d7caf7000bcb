"""The hook's state as a checkpoint holds it: one JSON string under one key of the first parameter group.

Nothing else survives every way of saving: torch.distributed.checkpoint drops extra top-level keys, and
`weights_only=True` refuses objects.
"""

import math
import os
import weakref
from collections.abc import Callable
from typing import Any

import msgspec
from torch.optim import Optimizer

from lrd._errors import Refused
from lrd._records.export import is_sound
from lrd._text import plain
from lrd.chain._door import Counters
from lrd.protocol import Change, Override, run_name

KEY = "lrd"
VERSION = 1
# The live group keeps this constant: a value that changed at each save would recompile a compiled step.
# The key must be there, since torch.distributed.checkpoint loads only the keys that it finds.
ATTACHED = "attached"


class _Header(msgspec.Struct, frozen=True):
    version: int


class SavedState(_Header, frozen=True):
    step: int
    name: str
    lineage: str | None  # None before the first update
    counter: int | None  # the optimizer's own step count, to notice updates made without lrd
    base: float
    ratios: tuple[float, ...]
    peak: float
    chain: str | None  # a digest
    chain_lr: float | None
    scheduled: tuple[float, ...]
    lrs: tuple[float, ...]
    elapsed: float
    cut: float
    plateau: Counters
    overrides: tuple[Override, ...]
    lines: dict[str, str]
    head: str | None
    unsent: tuple[Change, ...]


def new_lineage() -> str:
    return os.urandom(8).hex()  # not from `random`, whose state belongs to the run


def encode(state: SavedState) -> str:
    return msgspec.json.encode(state).decode()


def decode(text: object) -> SavedState:
    try:
        if not isinstance(text, str):
            raise ValueError(f"it is a {type(text).__name__}")
        if (version := msgspec.json.decode(text, type=_Header).version) > VERSION:
            raise Refused(
                f"the checkpoint's lrd state has format version {version}, newer than {VERSION}",
                "Upgrade lrd to get its overrides back.",
            )
        state = msgspec.json.decode(text, type=SavedState)
        numbers = (
            state.step,
            state.base,
            state.peak,
            state.elapsed,
            state.cut,
            state.plateau.cut,
            *state.ratios,
        )
        if not all(0 <= number < math.inf for number in numbers) or not all(map(is_sound, state.overrides)):
            raise ValueError("a number is out of range")
    except Refused:
        raise
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        remedy = "Check the step and the overrides, and set start_step= if the step is wrong."
        raise Refused(f"the checkpoint's lrd state is damaged ({plain(str(error))})", remedy) from None
    run_name(state.name)
    return state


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
