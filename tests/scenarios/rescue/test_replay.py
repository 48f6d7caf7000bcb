"""Replays of a script that itself writes to its model and its average between updates."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.optim.swa_utils import AveragedModel

from support.patient import Patient, adamw, same
from support.waiting import until


def two(weights):
    return [adamw(weights[:2]), adamw(weights[2:])]


class Averaging(Patient):
    """After each update it shrinks a weight and moves an average. A second optimizer sits out every other."""

    def __init__(self, build, **options):
        super().__init__(build, actions={"save": lambda: None}, **options)
        self.average = AveragedModel(self.model)

    def update(self):
        self.hook.run_actions()
        (loss := self.loss()).backward()
        for optimizer in self.optimizers[: 1 + self.passes % 2]:
            optimizer.step()
        self.model.zero_grad()
        self.hook.record(loss=loss)
        with torch.no_grad():
            self.model[0].bias.mul_(0.99)
        self.average.update_parameters(self.model)

    def state(self):
        return [super().state(), copy.deepcopy(self.average.state_dict())]


def has_arrived(run, name):
    news = run.hook._session.connection.override_set
    return news is not None and name in [action.name for action in news.actions]


def save_in_trouble(daemon, run):
    daemon.control.save(wait=False)
    until(lambda: has_arrived(run, "save"))


def rewind_in_a_pause(daemon, run):
    daemon.control.pause(wait=False)
    until(lambda: has_arrived(run, "pause"))
    with ThreadPoolExecutor() as pool:
        paused = pool.submit(run.hook.run_actions)
        until(lambda: daemon.control.status().health == "paused")
        daemon.control.rewind(steps=20)
        daemon.control.unpause()
        paused.result()


def exported(daemon, run, path):
    run.hook.close()
    until(lambda: daemon.control.status().state == "finished")
    path.write_text(json.dumps(daemon.control.export()))
    return path


@pytest.mark.parametrize("build", [adamw, two])
@pytest.mark.parametrize("act", [save_in_trouble, rewind_in_a_pause])
def test_a_replay_takes_back_what_the_script_did_after_the_update(daemon, tmp_path, act, build):
    corrupt = [69] if act is save_in_trouble else []
    run = Averaging(build, corrupt=corrupt).train_to(70)
    until(lambda: daemon.control.runs())
    act(daemon, run)
    export = exported(daemon, run.train_to(100), tmp_path / "export.json")
    assert [e.step for e in daemon.control.history() if e.event == "rewound"] == [70]

    replay = Averaging(build, corrupt=corrupt, replay=export).train_to(100)
    assert same(replay.state(), run.state())


def test_a_rewind_of_one_weight_is_replayed_and_loses_no_update(daemon, tmp_path):
    def trained(**options):
        run = Averaging(adamw, **options).train_to(53)
        run.model[0].weight.data[0, 0] = 3e4
        run.train_to(60).model[3].weight.data[:, :8] = 0
        return run.train_to(100)

    export = exported(daemon, run := trained(), tmp_path / "export.json")
    (incident,) = (one for one in daemon.control.why() if "goes back alone" in one.message + one.outcome)
    assert incident.lost_updates == 0
    assert "to step 50" in incident.title
    assert same(trained(replay=export).state(), run.state())


def test_a_replay_that_runs_no_actions_rewinds_as_the_update_ends(daemon, tmp_path):
    run = Patient().train_to(70)
    run.hook.run_actions()
    until(lambda: daemon.control.runs())
    rewind_in_a_pause(daemon, run)
    export = exported(daemon, run.train_to(100), tmp_path / "export.json")
    assert same(Patient(replay=export).train_to(100).state(), run.state())
