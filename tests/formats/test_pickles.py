"""What a user pickled with any release loads in this one, and still works."""

import pickle
from pathlib import Path

import pytest
import torch

import lrd
from formats.pickles import CHAINS
from lrd import chain
from lrd_client import EMA, attach


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*/pickles")), ids=lambda path: path.parent.name)
def load(request):
    return lambda name: pickle.loads((request.param / f"{name}.pickle").read_bytes())


def test_every_link_comes_back(load):
    chains = load("chains")
    assert chains == CHAINS
    assert {type(link).__name__ for one in chains for link in one.links} == set(chain.__all__) - {
        "Chain",
        "Link",
    }


def test_errors_keep_their_class_and_words(load):
    errors, refusal = load("errors"), load("refusal")
    assert [type(error) for error in errors] == [lrd.LrdError, lrd.Refused, lrd.Unreachable]
    assert {str(error) for error in errors} == {"a cause. A remedy."}
    assert isinstance(refusal, lrd.Refused)
    assert "Did you mean 1e-4?" in refusal.remedy


def test_answers_keep_each_value_under_its_name(load):
    reply, status, (summary,), history = map(load, ["reply", "status", "runs", "history"])
    assert (reply.outcome, reply.lr, reply.previous_lr, reply.v) == ("dry_run", 0.025, 0.05, 1)
    assert (status.run, status.lr, status.groups[0].lr, status.v) == ("train", 0.05, 0.05, 1)
    assert (status.overrides[0].reason, status.chain[1].won) == ("spike", True)
    assert (summary.run, summary.overrides) == ("train", 1)
    assert [event.event for event in history] == ["started", "accepted", "applied", "refused"]


def test_a_hook_comes_back_closed(load):
    hook = load("hook")
    hook.record_loss(1.0)
    assert (hook.step_count, hook.lr, hook.state_dict()["name"]) == (2, 0.125, "pickled")


def test_a_built_optimizer_still_clips_and_resumes(load):
    optimizer = load("optimizer")
    hook, (weight,) = attach(optimizer), optimizer.param_groups[0]["params"]
    weight.grad = torch.full_like(weight, 100.0)
    before = weight.item()
    optimizer.step()
    assert (before - weight.item(), hook.step_count) == (pytest.approx(0.125), 3)


def test_an_ema_goes_on_from_its_average(load):
    ema, anew = load("ema"), EMA(torch.nn.Linear(1, 1, bias=False), 0.5)
    anew.load_state_dict(load("ema_state"))
    assert anew.state_dict()["averages"]["weight"].item() == pytest.approx((0.875 + 2 * 0.75) / 3)
    ema.update()
    assert ema.state_dict()["averages"]["weight"].item() == pytest.approx((0.875 + 6 * 0.75) / 7)


@pytest.mark.filterwarnings("ignore:Seems like")  # torch says so of any unpickled scheduler
def test_a_scheduler_a_result_and_the_callbacks_come_back(load):
    keyframes, found = load("keyframes"), load("found")
    keyframes.optimizer.step()
    keyframes.step()
    assert keyframes.get_last_lr() == [pytest.approx(0.4)]
    assert found.lr == found.suggestions["default"] > 0
    assert [callback.hook for callback in load("callbacks")] == [None, None]
