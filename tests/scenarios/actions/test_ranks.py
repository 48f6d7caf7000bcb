"""Actions on several real ranks. `--pause 300` makes the pause a long one."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

from lrd import Control
from lrd_client._actions import all_ranks
from lrd_client._ranks import agreement
from lrd_client._torch import workers
from scenarios.actions import job
from scenarios.actions.job import Job, calls, ends, forked, pid_of
from scenarios.actions.loop import story
from support.torchrun import torchrun
from support.waiting import until

pytestmark = pytest.mark.trainers


def under_way(folder, size):
    return [until(lambda: pid_of(folder, rank), timeout=180) for rank in range(size)]  # noqa: B023


def twin(folder, size, steps):
    """The end of a job that nothing interrupts. It is the last to use the name."""
    (folder := folder / "twin").mkdir()
    with forked(size, lambda: Job(folder, steps, pace=0).train()):
        pass
    return ends(folder)


def operate(seed):
    chance, replies = random.Random(seed), []
    with Control() as control:
        for _ in range(50):
            time.sleep(chance.random() * 0.03)
            name = chance.choice(["save", "eval"])
            replies.append(control.do(name, at=chance.choice([None, None, f"+{chance.randint(1, 9)}"])))
    return replies


@pytest.mark.parametrize("size", [2, 4])
def test_200_actions_each_run_once_after_the_same_update_on_every_rank(daemon, tmp_path, size):
    with forked(size, lambda: Job(tmp_path, drift=7, pace=0.004).train()):
        under_way(tmp_path, size)
        with ThreadPoolExecutor(4) as pool:
            replies = [reply for some in pool.map(operate, range(4)) for reply in some]
        until(lambda: not daemon.control.status().actions)
        stop = daemon.control.stop(save=False)
    assert {reply.outcome for reply in replies} == {"done", "scheduled"}
    done = [event for event in story(daemon) if event.event == "done" and event.action != "stop"]
    assert sorted((e.id, e.action, e.step) for e in done) == sorted((r.id, r.action, r.step) for r in replies)
    assert len({reply.id for reply in replies}) == 200
    for rank in range(size):
        assert calls(tmp_path, rank) == [(event.action, event.step) for event in done]
    assert [step for step, _ in ends(tmp_path)] == [stop.step] * size


def test_a_function_that_raises_or_hangs_on_one_rank_is_never_done(daemon, tmp_path, monkeypatch):
    monkeypatch.setattr(all_ranks, "RAISED_SECONDS", 2.0)
    control = daemon.control
    with forked(3, lambda: Job(tmp_path).train(), exit_codes=[1, 1, 1]):
        under_way(tmp_path, 3)
        raised = control.do("raises")
        assert (raised.outcome, raised.cause) == ("failed", "rank 1 raised ValueError: no room")
        until(lambda: control.status().step > raised.step)

        until(
            lambda: "rank 1 has not returned" in control.do("hangs", timeout=0.1, request_id="hangs").message
        )
        (running,) = control.status().actions
        assert (running.state, running.step) == ("running", control.status().step)  # nobody went on alone
        (tmp_path / "release").touch()
        assert control.do("hangs", request_id="hangs").outcome == "done"

        stranded = control.do("strands")
        assert stranded.outcome == "failed"
        assert stranded.cause == "rank 1 raised ValueError: no room; ranks 0, 2 have not returned"


def test_a_rank_that_never_runs_actions_fails_them_and_training_goes_on(daemon, tmp_path, monkeypatch):
    monkeypatch.setattr(all_ranks, "UNREGISTERED_SECONDS", 0.3)
    with forked(2, lambda: Job(tmp_path).train(runs_actions=dist.get_rank() == 0), [-signal.SIGKILL] * 2):
        pids = under_way(tmp_path, 2)
        reply = daemon.control.save()
        assert (reply.outcome, reply.cause) == (
            "failed",
            "rank 1 did not call hook.run_actions() after this update",
        )
        until(lambda: daemon.control.status().step > reply.step + 5)
        assert not list(tmp_path.glob("*.calls"))
        for how in signal.SIGSTOP, signal.SIGKILL:
            for pid in pids:
                os.kill(pid, how)


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@pytest.mark.timeout(7200)
def test_a_pause_trips_no_time_out_and_leaves_the_weights_as_a_twins(daemon, tmp_path, request):
    seconds, control = request.config.getoption("pause"), daemon.control
    with forked(3, lambda: Job(tmp_path).train(), timeout=timedelta(seconds=30)):
        pids = under_way(tmp_path, 3)
        step = control.pause().step
        before = [cpu_seconds(pid) for pid in pids]
        time.sleep(seconds)
        shares = [(cpu_seconds(pid) - earlier) / seconds for pid, earlier in zip(pids, before, strict=True)]
        assert (control.status().health, control.save().step) == ("paused", step)
        unchanged = control.scale(1, wait=False)
        assert control.unpause().step == step
        last = control.stop(at="+20").step
    assert next(e.step for e in control.history() if (e.id, e.event) == (unchanged.id, "applied")) == step
    assert ends(tmp_path) == twin(tmp_path, 3, last)
    print("share of a core on each rank:", [f"{share:.2%}" for share in shares])
    slack = 5 / os.sysconf("SC_CLK_TCK")  # CPU time comes in ticks, and the ranks take a moment to settle
    assert max(shares) < 0.01 + slack / seconds


@pytest.mark.parametrize("reads_ahead", [False, True])
def test_a_rate_set_in_a_pause_holds_from_the_next_update(daemon, tmp_path, monkeypatch, reads_ahead):
    # Rank 0 then always has an earlier proposal on its way when the pause begins.
    monkeypatch.setattr(agreement.Agreement, "resizes", True)
    if reads_ahead:
        monkeypatch.setattr(agreement, "_MANY_RANKS", 2)
    with forked(3, lambda: Job(tmp_path).train()):
        under_way(tmp_path, 3)
        step = daemon.control.pause().step
        daemon.control.set(0, wait=False)
        daemon.control.unpause()
        last = daemon.control.stop(at="+40").step
    assert ends(tmp_path) == [[last, weights] for _, weights in twin(tmp_path, 3, step)]


def assert_resumes_as_a_twin(folder, size):
    (stopped,) = {step for step, _ in ends(folder)}
    assert [calls(folder, rank) for rank in range(size)] == [[("save", stopped)]] * size
    with forked(size, lambda: Job(folder, stopped + 20, pace=0, stop_on=[signal.SIGTERM]).train()):
        pass
    assert ends(folder) == twin(folder, size, stopped + 20)


def test_a_signal_to_one_rank_saves_and_stops_all_with_no_daemon(tmp_path):
    with forked(4, lambda: Job(tmp_path, stop_on=[signal.SIGUSR1]).train()):
        os.kill(under_way(tmp_path, 4)[3], signal.SIGUSR1)
    assert_resumes_as_a_twin(tmp_path, 4)


def test_a_signal_to_one_paused_rank_saves_and_stops_all(daemon, tmp_path):
    with forked(2, lambda: Job(tmp_path, stop_on=[signal.SIGTERM]).train()):
        pids = under_way(tmp_path, 2)
        first = daemon.control.pause("0.2s").step
        until(lambda: daemon.control.status().step > first)
        step = daemon.control.pause().step
        os.kill(pids[1], signal.SIGTERM)
    assert calls(tmp_path, 0) == calls(tmp_path, 1) == [("save", step)]
    assert (story(daemon)[-1].event, story(daemon)[-1].text) == ("done", "stop on SIGTERM to rank 1")


def test_sigterm_to_torchrun_spares_the_loaders_workers_until_all_have_saved(tmp_path):
    with torchrun(2, job.__file__, tmp_path, exit_status=1) as launcher:
        pids = under_way(tmp_path, 2)
        children = [Path(f"/proc/{pid}/task/{pid}/children").read_text().split() for pid in pids]
        launcher.terminate()  # it passes the signal on to each rank's process group
    assert [len(some) for some in children] == [2, 2]
    assert_resumes_as_a_twin(tmp_path, 2)
    until(lambda: not any(Path(f"/proc/{pid}").exists() for some in children for pid in some))


def test_a_shielded_worker_still_ends_when_the_trainer_says_so():
    unshield = workers.shield([signal.SIGTERM])
    try:
        batches = iter(DataLoader(range(100), num_workers=1))
    finally:
        unshield()
    (worker,) = batches._workers
    (stranger := job.PROCESSES.Process(target=os.kill, args=(worker.pid, signal.SIGTERM))).start()
    stranger.join()
    assert [int(next(batches)) for _ in range(10)] == list(range(10))
    worker.terminate()
    worker.join(30)
    assert worker.exitcode == 0
