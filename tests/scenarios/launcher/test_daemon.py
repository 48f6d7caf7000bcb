"""The daemon that `lrctl run` starts."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lrd import Control
from lrd._net import home_lock
from lrd._net.endpoint import listens
from lrd._net.process import is_alive, process_of
from support.daemon import BIN, lrctl
from support.trainer import Trainer
from support.waiting import until

pytestmark = pytest.mark.trainers

SCRIPT = """
import sys, torch
weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
optimizer = torch.optim.SGD([weight], lr=0.5)
for line in sys.stdin:
    optimizer.zero_grad()
    before = weight.item()
    (weight.sum() - before + 2).backward()
    optimizer.step()
    print(before - weight.item(), flush=True)
"""


def rate(job):
    print(file=job.stdin, flush=True)
    return float(job.stdout.readline())


def test_ten_launches_at_once_start_one_daemon_that_holds_nothing_of_theirs(launch, home, tmp_path):
    jobs = [launch("true", cwd=tmp_path) for _ in range(10)]
    said = "".join(job.communicate(timeout=100)[1] for job in jobs)  # so the pipes have closed
    assert (said.count("started a daemon"), "daemon did not" in said) == (1, False), said
    pid = int((home / "lock").read_text())
    assert f"(pid {pid})" in said
    # A launch goes on once the socket listens, which is before the daemon logs that it is ready.
    assert until(lambda: (home / "lrd.log").read_text().count("daemon_ready")) == 1
    assert os.getsid(pid) not in [os.getsid(0), *(job.pid for job in jobs)]
    assert Path(f"/proc/{pid}/cwd").resolve() == Path("/")
    assert lrctl("runs").returncode == 0


def test_one_command_is_the_set_up_and_no_override_is_lost_as_daemons_come_and_go(
    launch, stopped_daemon, home
):
    job = launch("--run", "job", "--", sys.executable, "-c", SCRIPT)
    assert rate(job) == 0.5
    assert lrctl("status").stdout.split()[:2] == ["job", "running,"]
    assert lrctl("set", "0.25", "--no-wait").returncode in (0, 3)
    until(lambda: rate(job) == 0.25)

    os.kill(killed := home_lock.holder(home).pid, signal.SIGKILL)  # as at the end of another batch job
    until(lambda: home_lock.holder(home).pid != killed and listens(home / "lrd.sock"))
    temporary = process_of(home_lock.holder(home).pid)
    with Control() as control:
        control.scale(0.5, at=10**6, wait=False)
    stopped_daemon.start()
    until(lambda: not is_alive(temporary) and stopped_daemon.log("daemon_ready"))
    assert home_lock.holder(home) == (stopped_daemon.process.pid, False)
    assert len(stopped_daemon.control.status().overrides) == 2
    assert rate(job) == 0.25
    stopped_daemon.control.clear(wait=False)
    until(lambda: rate(job) == 0.5)
    assert "the daemon answered" in job.communicate()[1]


def test_it_ends_when_no_run_has_needed_it_for_a_while(launch, home):
    run = Trainer()
    run.update()
    subprocess.run([BIN / "lrd", "--temporary", "2.5"], stderr=subprocess.DEVNULL, check=True)
    until(lambda: listens(home / "lrd.sock"))
    daemon = process_of(home_lock.holder(home).pid)
    with Control() as control:
        began = control._ping().steady_time
        until(lambda: control._ping().steady_time > began + 4)
    run.hook.close()
    until(lambda: not is_alive(daemon))


def test_none_is_started_if_that_is_unwanted_or_the_address_is_anothers(launch, home, tmp_path):
    elsewhere = os.environ | {"LRD_ENDPOINT": f"ipc://{tmp_path}/other.sock"}
    for job in launch("--no-daemon", "true"), launch("true", env=elsewhere):
        assert "no daemon answers" in job.communicate()[1]
    assert not list(home.iterdir())


def test_a_daemon_that_cannot_start_says_why_and_the_command_runs(launch, home):
    (home / "lock").mkdir()
    job = launch("echo", "trained")
    output, errors = job.communicate()
    assert (job.returncode, output) == (0, "trained\n")
    assert "the daemon did not start: cannot use" in errors
