import json
import os
from pathlib import Path
from unittest import mock

import pytest

from lrd_client.lightning import LrdCallback
from scenarios.frameworks.lightning_rig import Spawned, fit
from scenarios.frameworks.rig import UPDATES, halve_from_rank_0, state_of
from support.torchrun import torchrun

pytestmark = pytest.mark.trainers


def on_both_ranks(folder):
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    return first


def assert_halved_once(daemon, run, rates, plain):
    assert state_of(daemon, run) == "finished"
    status = daemon.control.status(run)
    assert (status.step, status.ranks) == (UPDATES, 2)
    switch = next(step for step in range(UPDATES) if rates[step] < 0.75 * plain[step])
    assert switch >= 3
    assert rates == pytest.approx(plain[:switch] + [rate / 2 for rate in plain[switch:]])


def test_every_framework_keeps_two_ranks_at_one_rate(daemon, tmp_path):
    """One launch serves every case, because the imports are what takes time."""
    with torchrun(2, Path(__file__).with_name("ranks_script.py")) as job:
        job.wait()
    results = on_both_ranks(tmp_path)
    decaying = [0.1 * 0.99 ** (2 * step) for step in range(UPDATES)]  # a scheduler step for each process
    constant = [0.1] * UPDATES
    for run, plain in {"before": decaying, "after": decaying, "hf": constant, "lit": constant}.items():
        assert_halved_once(daemon, run, results[run]["rates"], plain)
    for run in "before", "after", "hf":
        twin = results[run]
        assert results[f"{run} resumed"] == twin | {"rates": twin["rates"][-10:]}
    for run in "hf-stop", "lit-stop":
        (stop,) = (event for event in daemon.control.history(run) if event.action)
        assert (stop.event, stop.step) == ("done", len(results[run]["rates"]))
        assert Path(stop.result).exists()


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_spawns_ranks_with_the_callback(daemon, tmp_path):
    module, callback = Spawned({3: halve_from_rank_0}), LrdCallback(run="lit")
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):  # which also undoes Lightning's MASTER_PORT
        fit(module, callback, strategy="ddp_spawn", devices=2, batches=2 * UPDATES, max_epochs=1)
    rates, weight = on_both_ranks(tmp_path)
    assert_halved_once(daemon, "lit", rates, [0.1] * UPDATES)
    assert weight == module.net.weight.item()
