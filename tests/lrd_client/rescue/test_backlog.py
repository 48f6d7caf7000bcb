import math
import random
from itertools import islice

import pytest
import torch
from msgspec.structs import replace

from lrd._health.baseline import LossBaseline, SafeLosses
from lrd_client._rescue.backlog import Backlog
from lrd_client._rescue.orders import Damage, Reading
from lrd_client._rescue.policy import Policy
from support import curves
from support.patient import Patient, same
from support.snapshots import go_back, rescuer

KINDS = {**curves.HEALTHY, **{f"diverging {name}": kind for name, kind in curves.DIVERGING.items()}}
EVENTS = [{"bad": True}, {"damage": Damage("it leapt")}, {"changed": True}, {"new_stage": True}]
EVENTS += [{"grown": True}, {"loss": None}]


def readings(kind, count, rough=0.0):
    """At a share `rough` of the updates something happens, and another rate or level may follow."""
    chance, rate, level, event, ends = random.Random(0), 1.0, 1.0, {}, 0
    for step, loss, norm in islice(curves.made_up(kind), count):
        looked = step if step % 25 == 0 else None
        reading = Reading(step, loss * level if math.isfinite(loss) else None, norm, rate, looked=looked)
        if chance.random() < rough:
            rate, level = chance.choice([rate, 0.2, 1.0, 50.0]), chance.choice([level, 0.5, 1.0, 1.15, 4.0])
            event, ends = chance.choice(EVENTS), step + chance.choice([1, 1, 2, 12])
        yield replace(reading, **event) if step < ends else reading


def decided(given, every, *, with_backlog):
    """All orders, what the policy knows in the end, and how many readings had to wait."""
    policy, orders, waited = Policy(4, every), [], 0
    backlog = Backlog(policy)
    policy.keep(0)
    for reading in given:
        step = reading.step + 2
        if with_backlog and backlog.takes(step, reading):
            waited += 1
            continue
        backlog.catch_up()
        orders += [(step, repr(order)) for order in policy.decide(step, reading)]
        orders += [(step, "look")] * policy.take_wish_to_look()
        backlog.open()
    backlog.catch_up()
    return (orders, repr(policy.memory), policy.trusted()), waited


@pytest.mark.parametrize(("count", "rough", "every"), [(3500, 0, 400), (2000, 0.01, 25)])
@pytest.mark.parametrize("name", KINDS)
def test_the_policy_decides_the_same_with_a_backlog(name, count, rough, every):
    given = list(readings(KINDS[name], count, rough))
    assert decided(given, every, with_backlog=True)[0] == decided(given, every, with_backlog=False)[0]


def test_a_divergence_that_only_the_detector_sees_is_not_held_up():
    curve = curves.made_up(curves.DIVERGING["a norm that runs away"])
    given = [Reading(step, loss, norm, rate=1.001**step, looked=step) for step, loss, norm in curve]
    (orders, *_), _ = decided(given, 400, with_backlog=False)
    assert any(order.startswith("Rewind") for _, order in orders)
    assert decided(given, 400, with_backlog=True)[0][0] == orders


def test_most_readings_of_a_calm_run_wait():
    assert decided(readings(curves.HEALTHY["pre-training"], 1000), 25, with_backlog=True)[1] > 850


def test_a_safe_loss_is_within_the_margin_of_the_baseline_that_it_meets():
    chance, taken = random.Random(0), 0
    for _ in range(500):
        start, level = chance.uniform(-2, 10), chance.uniform(-2, 10)
        baseline = LossBaseline().after(start, 1.0)
        for _ in range(chance.randrange(200)):
            baseline = baseline.after(level, 1.0)
        safe = SafeLosses(baseline)
        for _ in range(50):
            edge = baseline.level + min(baseline.margin, 5)
            loss = chance.choice([baseline.level - chance.random() / 20] * 8 + [edge + 1e-9])
            if not safe.take(loss):
                break
            assert loss <= baseline.level + baseline.margin
            baseline = baseline.after(loss, 1.0)
            taken += 1
    assert taken > 1000


class Calm(Patient):
    """Its loss is so high that its noise lies well within the margin."""

    def loss(self):
        return super().loss() + 30


def checkpointed(run):
    return rescuer(run.hook).state()


def rewound_by_hand(run):
    go_back(run.hook, 100)


def saved_with_damage(run):
    run.model[0].weight.data[0, 0] = torch.nan
    return rescuer(run.hook).rewind_before_save("it is NaN", lambda _: None)


@pytest.mark.parametrize("interruption", [checkpointed, rewound_by_hand, saved_with_damage])
def test_what_happens_between_two_updates_finds_the_policy_up_to_date(interruption, monkeypatch):
    def outcome():
        run = Calm().train_to(148)
        waiting = len(rescuer(run.hook)._backlog._waiting)
        said = interruption(run), checkpointed(run.train_to(190))
        run.hook.close()
        return waiting, said, run.weights()

    waiting, said, weights = outcome()
    monkeypatch.setattr(Backlog, "takes", lambda *_: False)
    _, said_without, weights_without = outcome()
    assert waiting > 15
    assert said == said_without
    assert same(weights, weights_without)
