"""How long the training thread is held up on each 1 ms step: by the hook, or by a gloo broadcast."""

import json
import logging
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from measuring import Idle, interleaved, private_daemon, show

from lrd_client import attach
from support.torchrun import torchrun


def held_up(action):
    def one_round():
        dist.barrier()
        total = 0.0
        for _ in range(96):
            time.sleep(0.001)
            began = time.perf_counter()
            action()
            total += time.perf_counter() - began
        return total / 96

    return one_round


def on_each_rank(folder):
    logging.getLogger("lrd").setLevel(logging.WARNING)
    dist.init_process_group("gloo")
    hooked, bare, rate = Idle(), Idle(), torch.zeros(1, dtype=torch.float64)

    def broadcast():
        dist.broadcast(rate, 0)
        bare.param_groups[0]["lr"] = rate.item()
        bare.step()

    with attach(hooked):
        times = interleaved(
            31, hook=held_up(hooked.step), bare=held_up(bare.step), broadcast=held_up(broadcast)
        )
    added = [
        statistics.median(a - b for a, b in zip(times[side], times["bare"], strict=True))
        for side in ("hook", "broadcast")
    ]
    (folder / f"rank{dist.get_rank()}").write_text(json.dumps(added))
    dist.destroy_process_group()


def main():
    for ranks in 2, 4:
        with private_daemon() as daemon:
            with torchrun(ranks, __file__, daemon.home):
                pass
            each = [json.loads(path.read_text()) for path in daemon.home.glob("rank*")]
        show(f"{ranks} ranks, the slowest of each", *map(max, zip(*each, strict=True)), limit=0.25)


if __name__ == "__main__":
    on_each_rank(Path(sys.argv[1]))
