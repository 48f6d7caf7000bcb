"""A million updates and 10,000 changes: memory, the journal and the hook's cost along the way."""

import os

from cost_of_hook import added_cost
from measuring import Idle, private_daemon

from lrd_client import attach
from support.daemon import megabytes
from support.trainer import churn


def main():
    print("     updates  changes  trainer MB  daemon MB  journal MB  hook / scheduler")
    with private_daemon() as daemon, attach(optimizer := Idle()) as hook:
        for changes in range(2000, 10_001, 2000):
            churn(daemon, hook, optimizer, changes=2000, updates_each=100)
            ours, theirs = added_cost(optimizer, 10, rounds=31)
            sizes = f"{megabytes(os.getpid()):12.1f}{megabytes(daemon.process.pid):11.1f}"
            journal = (daemon.home / "journal.sqlite").stat().st_size / 1e6
            print(f"  {hook.step_count:10,}{changes:9,}{sizes}{journal:12.1f}{ours / theirs:18.2f}")
