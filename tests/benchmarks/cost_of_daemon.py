"""The daemon's CPU and memory, idle and with many runs that report once a second."""

import itertools
import multiprocessing
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cost_of_commands import confirmed_set
from measuring import medians, paced_trainer, private_daemon, show, verdict

from support.daemon import megabytes
from support.daemons.crowd import Crowd
from support.waiting import until

SECONDS = 30  # the daemon's period of writing every run's curve


def _report(home, runs):
    crowd = Crowd(home)
    crowd.join(runs)
    began = time.monotonic()
    for second in itertools.count():
        for number, socket in enumerate(crowd.sockets):
            time.sleep(max(0, began + second + number / runs - time.monotonic()))  # spread over the second
            crowd.report(socket, second)


@contextmanager
def reporting(daemon, runs):
    process = multiprocessing.get_context("fork").Process(target=_report, args=[daemon.home, runs])
    process.start()
    try:
        until(lambda: daemon.control._ping().connected_runs == runs, timeout=100)
        yield
        assert process.is_alive()
    finally:
        process.kill()
        process.join()


def cpu_seconds(pid):
    return (
        sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


def show_load(daemon, what, share_limit=None, size_limit=None):
    pid = daemon.process.pid
    before = cpu_seconds(pid)
    time.sleep(SECONDS)
    share, size = 100 * (cpu_seconds(pid) - before) / SECONDS, megabytes(pid)
    print(f"  {what:28}{share:6.2f}% of a core{verdict(share, share_limit):16}", end="")
    print(f"{size:6.1f} MB{verdict(size, size_limit)}")


def main():
    with private_daemon() as daemon:
        show_load(daemon, "idle", 0.5, 60)
    for runs, limits in [(10, ()), (100, ()), (1000, (10, 150))]:
        with private_daemon() as busy, reporting(busy, runs), ExitStack() as stack:
            time.sleep(SECONDS if limits else 2)  # until that writing has begun
            show_load(busy, f"{runs:,} runs", *limits)
            stack.enter_context(paced_trainer(busy, 0.001))
            quiet = stack.enter_context(private_daemon())
            stack.enter_context(paced_trainer(quiet, 0.001))
            times = medians(301, busy=confirmed_set(busy.control), quiet=confirmed_set(quiet.control))
            show("  Control.set / with one run", *times.values(), limit=2 if limits else None, unit="ms")
