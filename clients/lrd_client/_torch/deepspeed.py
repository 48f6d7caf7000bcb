"""DeepSpeed, which lrd never imports.

Its engine wraps the torch optimizer in one of its own. ZeRO's steps the torch optimizer once for each group,
and `engine.step()` runs for each micro-batch. Only `engine.optimizer.step()` runs once an update, before the
scheduler, so that is the call that lrd steers.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from lrd_client._torch.heap import instances

_waiting: list[Callable[[Any], None]] = []


def is_part(thing: object) -> bool:
    """Whether it is an engine, or an engine's wrapper around the torch optimizer."""
    return any(kind.__module__.startswith("deepspeed.runtime.") for kind in type(thing).__mro__) and (
        getattr(thing, "optimizer", None) is not None
    )


def engines(optimizers: list[object]) -> list[Any]:
    """Those in this process, or at least all that may hold one of `optimizers`."""
    kind = _engine_class()
    return [] if kind is None else instances(kind, made_after=optimizers)


def is_engine(thing: object) -> bool:
    return (kind := _engine_class()) is not None and isinstance(thing, kind)


def await_engine(built: Callable[[Any], None]) -> Callable[[], None]:
    """Call `built` with each engine that is made from now on. Returns the way to stop.

    A script may attach to its optimizer first, and hand it to `deepspeed.initialize` or `prepare` later.
    """
    if (kind := _engine_class()) is not None and not hasattr(kind.__init__, "lrd_watches"):
        build = kind.__init__

        @wraps(build)
        def build_and_tell(engine: Any, *args: Any, **kwargs: Any) -> None:
            build(engine, *args, **kwargs)
            for listener in list(_waiting):
                listener(engine)

        vars(build_and_tell)["lrd_watches"] = True
        kind.__init__ = build_and_tell
    _waiting.append(built)
    return lambda: _waiting.remove(built)


def _engine_class() -> Any:
    return getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)
