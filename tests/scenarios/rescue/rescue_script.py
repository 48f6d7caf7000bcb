"""Two ranks, of which only the second has accidents. Each saves what the test compares."""

import json
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import lrd
from lrd_client import Rescue, attach
from lrd_client._rescue import settings
from support.gloo import destroy_process_group
from support.patient import adamw, batch, network
from support.snapshots import rescuer


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor)


class Run:
    def __init__(self, kind, name, rescue=True, **options):
        model = network()
        self.model = (
            torch.nn.parallel.DistributedDataParallel(model)
            if kind == "ddp"
            else fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
        )
        self.optimizer = adamw(self.model.parameters())
        self.hook = attach(self.optimizer, run=name, rescue=Rescue(self.model) if rescue else None, **options)

    def train_to(self, last, nan=False):
        while (step := self.hook.step_count) < last:
            inputs, targets = batch(step, dist.get_rank())
            (loss := (self.model(inputs) - targets).square().mean()).backward()
            if nan and dist.get_rank() == 1:
                local(next(self.model.parameters()).grad)[0, 0] = torch.nan
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.hook.record(loss=loss)
        weights = self.model.parameters()
        return [(w if local(w) is w else w.full_tensor()).detach().clone() for w in weights]

    def corrupt(self):
        if dist.get_rank() == 1:
            local(list(self.model.parameters())[2]).data.fill_(-3e4)


def prune_after_unseen_damage(kind, rank):
    """One weight goes back, on both ranks, or their replicas would differ for good."""

    def mask(*_):
        local(last.grad)[:, :8] = 0

    run = Run(kind, f"{kind}-pruned")
    first, *_, last, _ = run.model.parameters()
    run.train_to(53)
    if rank == 1:
        local(first).data[0, 0] = 3e4
    run.train_to(60)
    local(last).data[:, :8] = 0
    run.optimizer.register_step_pre_hook(mask)
    local(run.optimizer.state[last]["exp_avg"])[:, :8] = 0
    weights = run.train_to(90)
    run.hook.close()
    return weights


def resume_from_summed_rates():
    """Version 2 of the checkpoint state holds each rate summed over the ranks."""
    run = Run("ddp", "summed")
    run.train_to(30)
    state = run.optimizer.state_dict()
    stamp = json.loads(state["param_groups"][0]["lrd"])
    for is_old in False, True:
        if is_old:
            del stamp["rescue"]["rates_are_sums"]
            stamp["rescue"]["memory"]["usual"]["peak_rate"] *= 2
        state["param_groups"][0]["lrd"] = json.dumps(stamp)
        run.optimizer.load_state_dict(state)
        run.train_to(31)
        assert rescuer(run.hook).state()["memory"]["usual"]["peak_rate"] == pytest.approx(0.01)
    run.hook.close()


def begin_late(rank):
    """With a closure, as under Lightning, an update begins before any collective has made the ranks meet."""
    settings._LATE_SECONDS = 0.0
    run = Run("ddp", "late")
    inputs, targets = batch(0, rank)
    time.sleep(2.5 * rank)
    run.optimizer.step(lambda: (run.model(inputs) - targets).square().mean().backward())
    assert run.hook.step_count == 1
    run.hook.close()


def begin_unlike(rank):
    optimizer = adamw((model := network()).parameters())
    with attach(optimizer, run="unlike", rescue=Rescue(model, every=25 + rank)):
        model(batch(0)[0]).sum().backward()
        with pytest.raises(
            lrd.Refused, match=f"rank {1 - rank} did not begin at step 0 with the same rescue"
        ):
            optimizer.step()


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    for kind in "ddp", "fsdp":
        seen = {"unguarded": Run(kind, "unguarded", rescue=False).train_to(30)}
        run = Run(kind, kind)
        seen["before the NaN"] = seen["healthy"] = run.train_to(30)
        seen["after the NaN"] = run.train_to(31, nan=True)
        seen["at 50"] = run.train_to(50)
        run.train_to(70)
        run.corrupt()
        seen["rewound"] = run.train_to(80)
        run.train_to(90)
        run.corrupt()
        run.train_to(120)
        seen["rate"] = run.hook.lr
        if rank == 0:
            lrd.Control(kind).rewind(wait=False)
        done = torch.zeros(())
        while not done:
            seen["at the end"] = run.train_to(run.hook.step_count + 5)
            done += rank == 0 and not lrd.Control(kind).status().actions
            dist.broadcast(done, 0)
        run.hook.close()
        seen["pruned"] = prune_after_unseen_damage(kind, rank)
        torch.save(seen, Path(sys.argv[1]) / f"{kind}-{rank}.pt")

    resume_from_summed_rates()
    begin_late(rank)
    begin_unlike(rank)
    with pytest.raises(lrd.Refused, match="process_group"):
        Run("ddp", "alone", process_group=False)
    run = Run("ddp", "joined")
    with pytest.raises(lrd.Refused, match="Join"), run.model.join():
        run.train_to(1)
    destroy_process_group()


if __name__ == "__main__":
    main()
