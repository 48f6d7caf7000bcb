"""Best values and `overfit` in one trainer, with no daemon."""

import json
import math
import random

import numpy as np
import pytest
import torch

from lrd import Refused
from lrd.protocol import Best, bests, direction_of, with_direction
from lrd_client import Rescue, attach
from lrd_client._rescue.orders import Rewind
from support.trainer import Trainer

OVERFITTED = [2.0, 1.4, 1.2, 1.4, 1.6, 1.9, 2.2]


def metrics_of(hook):
    hook._session.shared_state.health_monitor.catch_up()
    return hook._session.metrics


def best(hook):
    return bests(metrics_of(hook).extremes())


def train(run, values, name="val_loss", every=10):
    for value in values:
        for _ in range(every):
            run.optimizer.step()
            run.hook.record(loss=2 + 100 / (run.hook.step_count + 20))
        run.hook.record(**{name: value})
    return run


def alarms(caplog):
    return [line for line in caplog.messages if "overfit at" in line]


@pytest.mark.parametrize(
    ("names", "direction"),
    [
        ("loss val_loss eval/loss valloss top1_error val_ppl Perplexity reward_loss eval_wer", "min"),
        ("accuracy val_acc acc1 eval_f1 macroF1 reward rewards/mean metrics/mAP50(B) eval_rougeL", "max"),
        ("score kl grad_norm loss_scale reward_std glossary eval_runtime effective_lr f12", None),
    ],
)
def test_a_direction_comes_from_the_usual_words(names, direction):
    assert {name: direction_of(name) for name in names.split()} == dict.fromkeys(names.split(), direction)


def test_an_unknown_direction_is_asked_for():
    assert with_direction("max:val_loss") == ("val_loss", "max")
    with pytest.raises(Refused, match="min:score or max:score"):
        with_direction("score")


def test_the_best_is_the_first_finite_extreme_and_its_step():
    run = train(Trainer(), [math.nan, 3.0, -math.inf, 1.0, 1.0, math.nan, 2.0])
    train(run, [0.2, math.inf, 0.9, 0.5], "accuracy")
    train(run, [5, 7, 6], "max:score")
    train(run, [1.0], "kl")
    train(run, [math.nan], "reward")
    assert best(run.hook) == {
        "loss": Best(2 + 100 / 180, 160),
        "val_loss": Best(1.0, 40),
        "accuracy": Best(0.9, 100),
        "score": Best(7.0, 130),
    }


def test_a_rollback_takes_back_the_best_and_a_resume_keeps_it():
    run = train(train(Trainer(), [5.0], "max:score"), [3.0, 2.0, 2.5])
    checkpoint, saved = run.save(), best(run.hook)
    assert best(train(run, [1.0]).hook)["val_loss"] == Best(1.0, 50)
    assert best(run.load(checkpoint).hook) == saved
    run.hook.close()
    resumed = Trainer().load(checkpoint)
    assert resumed.hook._session.recorded() == {"score": 5.0, "val_loss": 2.5}
    assert best(train(resumed, [2.2]).hook)["val_loss"] == Best(2.0, 30)
    assert best(train(resumed, [6.0], "score").hook)["score"] == Best(6.0, 60)


def test_a_rewind_takes_back_only_what_came_after_its_snapshot():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    hook = attach(optimizer, run="rewound", rescue=Rescue(model, every=20))
    for step in range(1, 201):
        optimizer.zero_grad()
        model(torch.ones(2)).square().sum().backward()
        optimizer.step()
        hook.record(loss=2 - step / 1000, **({} if step % 5 else {"val_loss": 1 / step}))
    oldest, *_, latest = (step for step in hook._session.run_state.snapshots if 0 < step < 200)
    effects = hook._callbacks[-1]._effects
    for to_step in oldest, latest:  # the second undoes a part of the first
        effects.rewind(200, 0, Rewind(to_step, "by command"))
        effects.record()
        evaluated = to_step // 5 * 5
        assert best(hook) == {
            "loss": Best(2 - to_step / 1000, to_step),
            "val_loss": Best(1 / evaluated, evaluated),
        }


def test_damaged_best_values_lose_nothing_else(caplog):
    state = train(Trainer(), [1.0]).hook.state_dict()
    state["features"]["metrics"]["names"] = "x"
    (run := Trainer()).hook.load_state_dict(json.loads(json.dumps(state)))
    assert best(train(run, [2.0]).hook)["val_loss"] == Best(2.0, 20)
    assert any("best values cannot be read" in line for line in caplog.messages)


def test_overfit_is_told_once_and_across_a_resume(caplog):
    run = train(Trainer(), OVERFITTED[:5])
    checkpoint = run.save()
    run.hook.close()
    run = train(Trainer().load(checkpoint), OVERFITTED[5:])
    (told,) = alarms(caplog)
    assert "overfit at step 60: the validation loss, val_loss, has risen to 1.9" in told
    assert "Its best was 1.2, at step 30. lrd has seen no save" in told
    assert metrics_of(run.hook).overfitted() == ("val_loss",)
    assert metrics_of(train(run, [1.6, 1.25]).hook).overfitted() == ()  # a double descent


@pytest.mark.parametrize("name", ["kl_loss", "val_accuracy", "max:val_loss", "val_loss_scale"])
def test_only_a_validation_loss_overfits(caplog, name):
    train(Trainer(), OVERFITTED, name)
    assert not alarms(caplog)


def test_one_that_is_recorded_at_every_update_overfits_too(caplog):
    train(Trainer(), [1 + abs(step - 100) / 100 for step in range(300)], every=1)
    assert len(alarms(caplog)) == 1


def test_a_noisy_sound_curve_and_a_new_stage_raise_nothing(caplog):
    for seed in range(5):
        chance = random.Random(seed)
        train(Trainer(), [(1 + 5 / (n + 3)) * chance.gauss(1, 0.08) for n in range(60)], every=3).hook.close()
    run = train(Trainer(), OVERFITTED[:3])
    run.hook.new_stage("harder data")
    train(run, [3.0, 3.0, 2.9, 2.8])
    assert not alarms(caplog)


@pytest.mark.parametrize(
    ("result", "recorded", "shown"),
    [
        (1.234, {"probe": 1.234}, "probe 1.234"),
        (torch.tensor([2.0]), {"probe": 2.0}, "probe 2"),
        (
            {"loss": np.float32(9), "max:iq": 3, "ok": True, 4: 1},
            {"probe_loss": 9, "iq": 3},
            "probe_loss 9, iq 3",
        ),
        ("12", {}, "12"),
        (True, {}, None),
        (torch.ones(2), {}, None),
    ],
)
def test_an_actions_numbers_are_shown_and_recorded(result, recorded, shown):
    run = Trainer(actions={"probe": lambda: result, "save": lambda: 4096})
    for name in "save", "probe":
        run.hook._session.request_action(name)
        run.update()
        run.hook.run_actions()
    assert [report.result for report in run.hook._action_state.action_queue.reports] == [None, shown]
    assert run.hook._session.recorded() == recorded


def test_looks_in_quick_succession_are_no_overfit(caplog):
    run = Trainer(actions={"eval": lambda: run.hook.record(val_loss=2 + run.hook.step_count / 100)})
    followed = run.hook._session.metrics.follow("val_loss")
    train(run, OVERFITTED[:3])
    for _ in range(4):
        run.hook._session.request_action("eval")
        run.update()
        run.hook.run_actions()
    assert [one.on_command for one in followed] == [False] * 3 + [True] * 4
    assert not alarms(caplog)
