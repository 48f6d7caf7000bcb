"""A real data-parallel job with checkpoints. It runs as forked ranks, or as a script under torchrun."""

import contextlib
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lrd_client import attach

PROCESSES = multiprocessing.get_context("fork")
FOREVER = 10**6


class Job:
    """One rank. Each call of a function goes into `RANK.calls`, and the last weights into `RANK.end`."""

    def __init__(self, folder, steps=FOREVER, *, workers=0, drift=1, pace=0.002, **options):
        self.folder, self.steps, self.workers, self.drift, self.pace = folder, steps, workers, drift, pace
        self.rank, self.checkpoint = dist.get_rank(), folder / "checkpoint.pt"
        torch.manual_seed(0)
        self.model = torch.nn.Linear(4, 1)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)
        self.parts = self.model, self.optimizer, self.scheduler
        names = "save", "eval", "raises", "hangs", "strands"
        self.hook = attach(
            self.optimizer, run="train", actions={n: getattr(self, n) for n in names}, **options
        )
        if self.checkpoint.exists():
            for part, state in zip(self.parts, torch.load(self.checkpoint, weights_only=True), strict=True):
                part.load_state_dict(state)

    def train(self, runs_actions=True, every=1):
        hook, chance = self.hook, random.Random(self.rank)
        steps = range(hook.step_count, self.steps)
        for batch in DataLoader(steps, None, num_workers=self.workers, collate_fn=self._batch):
            self.optimizer.zero_grad()
            (self.model(batch) - 1).square().mean().backward()
            if hook.step_count % self.drift == 0:  # between these, ranks of uneven pace drift apart
                for parameter in self.model.parameters():
                    dist.all_reduce(parameter.grad)
            time.sleep(chance.random() * self.pace * (1 + self.rank))
            self.optimizer.step()
            self.scheduler.step()
            if hook.step_count == steps.start + 10:
                (self.folder / f"{self.rank}.pid").write_text(f"{os.getpid()}")
            if runs_actions and hook.step_count % every == 0:
                hook.run_actions()
            if hook.should_stop:
                break
        weights = [parameter.tolist() for parameter in self.model.parameters()]
        (self.folder / f"{self.rank}.end").write_text(json.dumps([hook.step_count, weights]))

    def save(self):
        self._note("save")
        if self.rank == 0:
            torch.save([part.state_dict() for part in self.parts], self.checkpoint)
        dist.barrier()
        return self.checkpoint

    def eval(self):
        self._note("eval")

    def raises(self):
        if self.rank == 1:
            raise ValueError("no room")

    def hangs(self):
        while self.rank == 1 and not (self.folder / "release").exists():
            time.sleep(0.01)

    def strands(self):
        """Rank 1 raises before a collective that the others then wait in."""
        self.raises()
        dist.barrier()

    def _batch(self, step):
        return torch.randn(8, 4, generator=torch.Generator().manual_seed(step * 10 + self.rank))

    def _note(self, name):
        with (self.folder / f"{self.rank}.calls").open("a") as calls:
            calls.write(f"{name} {self.hook.step_count}\n")


def calls(folder, rank):
    return [
        (line.split()[0], int(line.split()[1]))
        for line in (folder / f"{rank}.calls").read_text().splitlines()
    ]


def ends(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.end"))]


def pid_of(folder, rank):
    """None until that rank has made ten updates."""
    path = folder / f"{rank}.pid"
    return int(path.read_text() or 0) if path.exists() else None


@contextlib.contextmanager
def forked(size, work, exit_codes=None, timeout=None):
    """Ranks as `srun` starts them: rank 0 hosts the store. Forks save each the import of torch."""
    torch.optim.SGD([torch.zeros(1)])  # torch's lazy imports, once for all
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"

    def main(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", address, rank=rank, world_size=size, timeout=timeout)
        work()

    ranks = [PROCESSES.Process(target=main, args=(rank,)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    try:
        yield
        for rank in ranks:
            rank.join(120)
        assert [rank.exitcode for rank in ranks] == (exit_codes or [0] * size)
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    # The signal comes soon after step 10, so the save needs many more batches from the workers.
    Job(Path(sys.argv[1]), workers=2, pace=0.02, stop_on=[signal.SIGTERM]).train(every=40)
