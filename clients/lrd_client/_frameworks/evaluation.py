"""What an evaluation on command needs in any framework."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import torch


def metrics_text(metrics: Mapping[str, object]) -> str:
    """The numbers among `metrics`, as a reply shows them."""
    shown = []
    for name, value in metrics.items():
        with suppress(TypeError, ValueError, RuntimeError):
            shown.append(f"{name} {float(value):.5g}")  # type: ignore[arg-type]
    return ", ".join(shown)


@contextmanager
def same_dice() -> Iterator[None]:
    """An evaluation draws random numbers, if only to seed its loader. Training must go on as without it."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    state = random.getstate()
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(state)
