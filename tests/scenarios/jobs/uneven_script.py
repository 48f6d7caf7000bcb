"""The ranks' side of test_uneven_ranks.py. Started with RANK and MASTER_PORT set, as srun would."""

import json
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist

from lrd import Control, Refused
from lrd.chain import Chain, Constant
from support.trainer import Trainer, weight
from support.waiting import until


def send(run, verb, *arguments, **options):
    """Train in step until the command is settled. Returns what rank 0 was told, and this rank's rates."""
    box, name = [None], run.options["run"]
    request = f"{name} {verb} {arguments} {options}"
    while box[0] is None or box[0][0] == "pending":
        if RANK == 0:
            try:
                reply = getattr(Control(name), verb)(*arguments, wait=False, request_id=request, **options)
                box[0] = reply.outcome, reply.step, reply.lr
            except Refused as refusal:
                box[0] = "refused", None, str(refusal)
        dist.broadcast_object_list(box)
        run.update()
    outcome, step, told = box[0]
    return [outcome, told, run.group_rates[-1 if step is None else step]]


def stages(rates, chain=None):
    run = Trainer(rates[RANK], chain=chain, run=f"stages-{rates[0]}-{chain is None}")
    run.update()
    told = [send(run, "set", rate) for rate in (5e-4, 2e-4, 2.5e-3, 4e-3)]
    return [run.group_rates[0], *told, send(run, "clear")]


def fast_first():
    return stages([1e-3, 1e-4])


def fast_last():
    return stages([1e-4, 1e-3])


def chained():
    return stages([1e-4, 1e-3], Chain([Constant()], lr=1e-3))


def drifted():
    run = Trainer(1e-3, run="drifted")
    run.update(2)
    run.optimizer.param_groups[0]["lr"] = [2.5e-4, 1e-3][RANK]
    for _ in range(40):
        run.update()
        dist.barrier()
    return send(run, "set", 4e-4)


def named():
    names = [["embedding", "decay", "bias"], ["bias", "decay"]][RANK]
    run = Trainer([0.5] * len(names), names=names, run="named")
    run.update()
    return [send(run, "scale", 0.5, group=name)[2] for name in ("bias", "embedding")]


def deaf_elsewhere():
    run = Trainer(run="deaf", attached=False)
    run.optimizer = torch.optim.SGD([{"params": [weight()], "relative_step": RANK == 1}], lr=0.1)
    run.attach()
    for _ in range(40):
        run.update()
        dist.barrier()
    return send(run, "set", 0.05)


def busy_store():
    """Another thread waits on the default store, for a key that is set only after the updates."""
    run, store = Trainer(run="busy"), dist.distributed_c10d._get_default_store()
    if not hasattr(store, "clone"):  # before torch 2.8, the test itself has no second way in
        return run.update(100) and len(run.rates)
    other, waiter = store.clone(), threading.Thread(target=store.wait, args=[[f"done {RANK}"]])
    waiter.start()
    run.update(100)
    other.set(f"done {RANK}", "1")
    waiter.join()
    return len(run.rates)


def outlived():
    """Rank 0, which hosts the store, has exited."""
    run = Trainer(run="outlived")
    run.update()
    send(run, "set", 0.05)
    dist.barrier()
    if RANK == 1:
        until((FOLDER / "gone").exists, timeout=100)
        run.update(100)
    return run.rates[-1]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    RANK, FOLDER = dist.get_rank(), Path(sys.argv[1])
    cases = fast_first, fast_last, chained, drifted, named, deaf_elsewhere, busy_store, outlived
    (FOLDER / f"{RANK}.json").write_text(json.dumps({case.__name__: case() for case in cases}))
