"""Two exceptions to the rules of torch.distributed.checkpoint, for lrd's own key and no other.

It refuses a checkpoint that lacks a key of the live optimizer, so a job could not add lrd in mid-run. And of
a key that all ranks have, it stores any one rank's value, though only rank 0 knows all of the run's state.
Neither can be changed from the optimizer's side, so the default planners are wrapped.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

from lrd._records.checkpoint import ATTACHED, KEY

_PLANNERS = "torch.distributed.checkpoint.default_planner"


def prepare() -> None:
    """Call it before each save: a load begins with one too. It imports nothing that the script has not."""
    if (module := sys.modules.get(_PLANNERS)) is not None and hasattr(
        module, "create_default_local_load_plan"
    ):
        _wrap(module)


@functools.cache
def _wrap(module: Any) -> None:
    planner = module.DefaultLoadPlanner
    planner.create_local_plan = _without_missing_state(planner.create_local_plan, module.set_element)
    module.dedup_save_plans = _from_lowest_rank(module.dedup_save_plans)


def _is_ours(name: str) -> bool:
    return "param_groups." in name and name.rpartition(".")[2].startswith(KEY)


def _without_missing_state(
    create: Callable[..., Any], set_element: Callable[..., None]
) -> Callable[..., Any]:
    @functools.wraps(create)
    def create_local_plan(planner: Any) -> Any:
        if planner.flatten_state_dict and planner.metadata is not None:
            for name in planner.state_dict.keys() - planner.metadata.state_dict_metadata.keys():
                if _is_ours(name) and isinstance(planner.state_dict[name], str):
                    del planner.state_dict[name]
                    # Or the hook would be handed its own state, as if the checkpoint had held it.
                    set_element(planner.original_state_dict, planner.mappings[name], ATTACHED)
        return create(planner)

    return create_local_plan


def _from_lowest_rank(dedup: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(dedup)
    def dedup_save_plans(plans: list[Any], *args: Any, **kwargs: Any) -> Any:
        writers: dict[str, int] = {}
        thinned = []
        for rank, plan in enumerate(plans):
            items = [
                item
                for item in plan.items
                if item.tensor_data is not None
                or not _is_ours(item.index.fqn)
                or writers.setdefault(item.index.fqn, rank) == rank
            ]
            thinned.append(dataclasses.replace(plan, items=items))
        return dedup(thinned, *args, **kwargs)

    return dedup_save_plans
