"""Healthy runs that look ill, beside unguarded twins. tests/benchmarks/rescue.py has more kinds and seeds."""

import pytest

from support.healthy_runs import KINDS, beside_twin
from support.patient import Patient, same


@pytest.mark.parametrize(
    "name",
    [
        "GRPO",
        "masked micro-batches",
        "noisier data, the loss every 50 updates",
        "pruning",
        "pruning through .data",
        "quantisation switched on",
        "a new head is loaded",
        "a head is filled anew",
        "layers are rescaled",
        "a rare task",
        "two tasks of unequal loss",
        "a short last phase",
        "targets of 300,000",
    ],
)
def test_nothing_is_tried(name):
    twins = beside_twin(KINDS[name], seed=7)
    assert (twins.acts, twins.is_identical) == ([], True)


def test_weights_may_leap_to_fit_new_data():
    assert beside_twin(KINDS["targets that grow 100,000-fold"], seed=7).ratio < 1.03


def test_a_new_stage_is_left_alone():
    def train(rescue):
        run = Patient(rescue=rescue, run=str(rescue)).train_to(100)
        plain = run.loss
        run.loss = lambda: plain() + 20
        run.hook.new_stage("harder data")
        return run.train_to(160).state()

    assert same(train(True), train(False))
