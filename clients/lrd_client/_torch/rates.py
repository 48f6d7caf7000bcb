"""What an optimizer's groups say about their rates."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lrd._errors import Refused
from lrd._text import non_negative

Groups: TypeAlias = Sequence[dict[str, Any]]

FOREIGN_WRITER = (
    "something else writes the optimizer's lr, and the chain overrules it. To change the rate, set the "
    "chain's lr or use lrctl. To keep a scheduler, call attach() without a chain."
)


_FLOAT32_MAX = torch.finfo(torch.float32).max


def checked_rates(groups: Groups, key: str = "lr") -> list[float]:
    if any(isinstance(rate := group.get("lr"), Tensor) and not rate.is_floating_point() for group in groups):
        raise Refused("an integer tensor cannot hold a rate", "Write torch.tensor(1.0), with the point.")
    try:
        return [non_negative(group.get(key, group.get("lr")), "its rate") for group in groups]
    except Refused as refusal:
        remedy = "Give every parameter group an lr. An optimizer that sets its own rate cannot be steered."
        raise Refused(f"a parameter group cannot be steered: {refusal.cause}", remedy) from None


def base_rates(groups: Groups) -> list[float]:
    """Each group's full rate, before any schedule."""
    rates = checked_rates(groups, "initial_lr")
    # timm's layer decay gives all groups one rate, and leaves it to the scheduler to apply `lr_scale`.
    scales = [group.get("lr_scale", 1.0) for group in groups]
    if len(set(rates)) == 1 and all(isinstance(scale, int | float) and scale >= 0 for scale in scales):
        rates = [rate * scale for rate, scale in zip(rates, scales, strict=True)]
    return without_empty(rates, groups)


def without_empty(rates: list[float], groups: Groups) -> list[float]:
    """A group with no parameters moves nothing, so it must not count as the fastest."""
    fastest = max((rate for rate, group in zip(rates, groups, strict=True) if group["params"]), default=None)
    return rates if fastest is None else [min(rate, fastest) for rate in rates]


def highest_rate(groups: Groups) -> float | None:
    """torch raises if a rate does not fit the type that it computes in, which is float32 or wider."""
    wide = (torch.float64, torch.complex128)
    weights = (weight for group in groups for weight in group["params"][:1])
    return None if all(getattr(weight, "dtype", None) in wide for weight in weights) else _FLOAT32_MAX


def give_own_tensors(groups: Groups) -> None:
    """Groups share the optimizer's default tensor, and one fill would set them all."""
    seen = set()
    for group in groups:
        if isinstance(rate := group["lr"], Tensor):
            if id(rate) in seen:
                group["lr"] = rate.clone()
            seen.add(id(rate))
