"""Writing an optimizer's rates for the finder, in agreement with any torch scheduler that it has."""

import gc
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
_SCHEDULER_RATES = ("base_lrs", "max_lrs", "_last_lr")


def schedulers_of(*optimizers: Optimizer) -> list[LRScheduler]:
    """An optimizer keeps no list of its schedulers, so ask the garbage collector who refers to it."""
    if not _referring_schedulers(optimizers):
        return []
    gc.collect()  # a discarded one must not count, least of all on only some ranks
    return _referring_schedulers(optimizers)


def _referring_schedulers(optimizers: Iterable[Optimizer]) -> list[LRScheduler]:
    holders = gc.get_referrers(*optimizers)
    attributes = [holder for holder in holders if type(holder) is dict and "optimizer" in holder]
    if attributes:
        holders += gc.get_referrers(*attributes)
    return list({id(holder): holder for holder in holders if issubclass(type(holder), LRScheduler)}.values())


def peaks(optimizer: Optimizer, schedulers: list[LRScheduler]) -> list[float]:
    """Each group's full rate, which under a scheduler is seldom its present one."""
    for scheduler in schedulers:
        if hasattr(scheduler, "max_lrs"):
            return [float(rate) for rate in scheduler.max_lrs]
    for key in ("max_lr", "initial_lr", "lr") if schedulers else ("lr", "initial_lr"):
        rates = [float(group.get(key, 0)) for group in optimizer.param_groups]
        if any(rates) and all(key in group for group in optimizer.param_groups):
            return rates
    return [0.0] * len(optimizer.param_groups)


def write_rates(optimizer: Optimizer, rate: float, full: list[float], key: str = "lr") -> None:
    """Give the fastest group `rate`, and the others their share of it."""
    top = max(full)
    for group, own in zip(optimizer.param_groups, full, strict=False):
        _write(group, key, own / top * rate if top else rate)


def set_peak(optimizer: Optimizer, schedulers: list[LRScheduler], rate: float, full: list[float]) -> None:
    top = max(full)
    if not schedulers or not top:
        write_rates(optimizer, rate, full)
        if all("initial_lr" in group for group in optimizer.param_groups):
            write_rates(optimizer, rate, full, "initial_lr")  # a later scheduler would start from it
        return
    # Most schedulers work from their own copy of the rate, and would undo a change to the groups alone.
    places: list[tuple[Any, Any]] = [
        (group, key) for group in optimizer.param_groups for key in _GROUP_RATES if key in group
    ]
    for scheduler in schedulers:
        for rates in (getattr(scheduler, name, []) for name in _SCHEDULER_RATES):
            places += [(rates, index) for index in range(len(rates))]
    scaled = [float(holder[key]) / top * rate for holder, key in places]  # first: places may share a tensor
    for (holder, key), value in zip(places, scaled, strict=True):
        _write(holder, key, value)


def _write(holder: Any, key: Any, rate: float) -> None:
    if isinstance(holder[key], Tensor):
        holder[key].fill_(rate)  # a compiled or captured step holds on to this very tensor
    else:
        holder[key] = rate
