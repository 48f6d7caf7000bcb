"""Real processes under a seeded hail of faults. `--faults 1200` makes it long."""

import collections
import math
import multiprocessing
import os
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lrd import Control, Unreachable
from support.daemon import freeze
from support.trainer import Trainer
from support.waiting import until

PROCESSES = multiprocessing.get_context("fork")


def train(name, folder, progress):
    """Each new rate, as the weights show it, goes into a log."""
    run, checkpoint, last = Trainer(lr=1.0, run=name), folder / f"{name}.checkpoint", None
    if checkpoint.exists():
        run.load(checkpoint.read_bytes())
    with (folder / f"{name}.rates").open("a", buffering=1) as log:
        while True:
            if (rate := run.update()) != last:
                log.write(f"{(last := rate)}\n")
            run.group_rates.clear()
            if run.hook.step_count % 40 == 1:
                checkpoint.with_suffix(".new").write_bytes(run.save())
                checkpoint.with_suffix(".new").replace(checkpoint)
            progress[:] = progress[0] + 1, rate
            time.sleep(0.004)


class Job:
    """A trainer, and the factors that were acknowledged for it. Its rate must be their product."""

    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self.progress = PROCESSES.Array("d", 2, lock=False)
        self.factors, self.file_factor = {}, 1.0
        self.products, self.file_factors = [1.0], [1.0]  # every state that it was ever meant to be in
        self.log = (folder / f"{name}.rates").open("a+")
        self.start()

    def start(self):
        self.process = PROCESSES.Process(target=train, args=(self.name, self.folder, self.progress))
        self.process.start()
        self.assert_trains()

    def assert_trains(self):
        updates = self.progress[0]
        until(lambda: self.progress[0] > updates + 3)

    def assert_right(self):
        self.products.append(math.prod(self.factors.values()))
        until(lambda: math.isclose(self.progress[1], self.products[-1] * self.file_factor))
        self.assert_trains()
        for rate in map(float, self.log.readlines()):
            assert any(
                math.isclose(rate, a * b) for b in self.file_factors[::-1] for a in self.products[::-1]
            )


def insist(job, verb, argument, request_id, wait):
    """Send one request until it is acknowledged, as a careful script would."""

    def attempt():
        try:
            with Control(job.name) as control:
                return getattr(control, verb)(argument, request_id=request_id, wait=wait, timeout=0.2)
        except Unreachable:
            return None

    return until(attempt, timeout=60)


class Storm:
    def __init__(self, daemon, folder, seed):
        self.daemon, self.chance = daemon, random.Random(seed)
        self.jobs = [Job("one", folder), Job("two", folder)]
        self.requests = []

    def round(self, fault):
        """A command and a fault race each other."""
        job, chance = self.chance.choice(self.jobs), self.chance
        if len(job.factors) > chance.randint(1, 8):
            job.factors.pop(argument := chance.choice(list(job.factors)))
        else:
            argument = chance.uniform(0.8, 0.99)
        verb = "scale" if isinstance(argument, float) else "clear"
        request = job, verb, argument, f"request {len(self.requests)}", chance.random() < 0.5
        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(insist, *request)
            time.sleep(chance.choice([0, 0.002, 0.01]) * chance.random())
            self.sending = sending
            getattr(self, fault)(job)
            reply = sending.result()
        if verb == "scale":
            job.factors[reply.id] = argument
        self.requests.append((request, reply.id))
        for job in self.jobs:
            job.assert_right()

    def all_train(self):
        for job in self.jobs:
            job.assert_trains()

    def kill_daemon(self, job):
        self.daemon.kill()
        self.all_train()
        self.daemon.start()

    def freeze_daemon(self, job):
        self.daemon.freeze()
        self.all_train()
        self.daemon.thaw()

    def kill_trainer(self, job):
        job.process.kill()
        job.process.join()
        assert job.process.exitcode == -signal.SIGKILL
        self.sending.result()  # a fork must not copy a thread in the middle of a call
        job.start()

    def kill_both(self, job):
        self.daemon.kill()
        job.process.kill()
        job.process.join()
        assert job.process.exitcode == -signal.SIGKILL
        self.daemon.start()
        self.sending.result()
        job.start()

    def freeze_trainer(self, job):
        freeze(job.process.pid)
        other = self.jobs[job is self.jobs[0]]
        assert self.daemon.control.scale(1, run=other.name, duration=1).outcome == "applied"
        os.kill(job.process.pid, signal.SIGCONT)

    def delete_socket(self, job):
        rebinds = len(self.daemon.log("socket_recreated"))
        (self.daemon.home / "lrd.sock").unlink()
        self.all_train()
        until(lambda: len(self.daemon.log("socket_recreated")) > rebinds)

    def delete_signals(self, job):
        shutil.rmtree(folder := self.daemon.signal_file().parent)
        until(folder.is_dir)
        for each in self.jobs:
            each.file_factor = self.chance.uniform(0.8, 0.99) if each is job else 1.0
            each.file_factors.append(each.file_factor)
        self.daemon.signal_file(job.name).write_text(f"scale {job.file_factor}\n")

    def repeat_request(self, job):
        self.sending.result()
        request, override = self.chance.choice(self.requests[-20:])
        try:
            assert insist(*request).id == override
        except ValueError as refusal:
            assert "withdrawn before any update" in str(refusal)  # noqa: PT017


FAULTS = [
    *("kill_daemon", "freeze_daemon", "kill_trainer", "freeze_trainer"),
    *("kill_both", "delete_socket", "delete_signals", "repeat_request"),
]


@pytest.mark.timeout(7200)
def test_no_acknowledged_override_is_lost_or_applied_twice_and_no_trainer_stops(daemon, tmp_path, request):
    count, seed = request.config.getoption("faults"), request.config.getoption("fault_seed")
    Trainer(attached=False)  # torch's lazy imports, once for all the forks
    storm, fired = Storm(daemon, tmp_path, seed), collections.Counter()
    try:
        storm.round("freeze_daemon")
        while fired.total() < count:
            for fault in storm.chance.sample(FAULTS, len(FAULTS)):
                storm.round(fault)
                fired[fault] += 1
        for job in storm.jobs:
            held = daemon.control.status(job.name).overrides
            assert {override.id for override in held if override.via == "socket"} == set(job.factors)
        assert len(daemon.control.runs()) == 2
    finally:
        for job in storm.jobs:
            job.process.kill()
            job.log.close()
    print(dict(fired))
