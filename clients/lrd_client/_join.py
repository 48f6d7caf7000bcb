"""Keeping the ranks' steps equal after a `Join` with uneven inputs."""

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from lrd_client._hook import Hook


class CatchUp:
    """A `JoinHook`. A rank that ran out of input counts the updates that it missed, without making them."""

    def __init__(self, hook: "Hook") -> None:
        self._hook = hook

    def main_hook(self) -> None:
        """A hook runs no collective in a step, so there is none to shadow."""

    def post_hook(self, is_last_joiner: bool) -> None:
        hook = self._hook
        furthest = torch.tensor([hook.step_count], device=hook.join_device)
        dist.all_reduce(furthest, op=dist.ReduceOp.MAX, group=hook.join_process_group)
        for _ in range(int(furthest.item()) - hook.step_count):
            hook.before_step()
            hook.after_step()
