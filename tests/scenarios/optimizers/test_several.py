"""Several optimizers are one run: one step count, one history, one thread, one state."""

import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lrd import Refused
from lrd.chain import Chain, Exponential
from lrd_client import attach
from scenarios.optimizers.pair import Pair
from support.daemon import lrctl
from support.trainer import Trainer, measured_step, receive, weight
from support.waiting import until

HALVING = Chain([Exponential(gamma=0.5)])
BASE = [0.5, 0.125, 0.25]


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def times(factor):
    return [rate * factor for rate in BASE]


class Chained:
    """The shape of Megatron's ChainedOptimizer: no torch optimizer itself, and each part in a wrapper."""

    class Part:
        def __init__(self, optimizer):
            self.optimizer = optimizer

        param_groups = property(lambda self: self.optimizer.param_groups)

        def step(self):
            self.optimizer.step()

    def __init__(self, optimizers):
        self.chained_optimizers = list(map(self.Part, optimizers))

    @property
    def optimizer(self):
        raise AssertionError("ChainedOptimizer has more than one optimizer")


each_style = pytest.mark.parametrize("style", [{"scheduler": halving}, {"chain": HALVING}])


@each_style
@pytest.mark.parametrize("given", [list, Chained])
def test_all_take_a_change_in_one_step_and_keep_their_ratios(daemon, style, given):
    run = Pair(given=given, **style)
    assert run.update(2) == times(1 / 2)
    run.send(daemon.control.set, 1.0)
    assert run.update() == times(2)
    run.send(daemon.control.scale, 0.25)
    assert run.update() == times(1 / 2) == run.hook.lrs
    run.send(daemon.control.clear)
    assert (run.update(), run.hook.step_count) == (times(1 / 16), 5)


@each_style
def test_a_resume_and_a_replay_give_the_same_rates(daemon, style, tmp_path, caplog):
    run = Pair(**style)
    rates = [run.update()]
    run.send(daemon.control.cooldown, 6, to=0.0625)
    run.send(daemon.control.scale, 0.5, group="adamw")
    rates += [run.update() for _ in range(2)]
    checkpoint = run.save()
    rates += [run.update() for _ in range(5)]
    run.hook.close()
    (export := tmp_path / "export.json").write_text(json.dumps(daemon.control.export()))
    daemon.stop()
    assert ["lrd" in state["param_groups"][0] for state in checkpoint[:2]] == [True, False]
    resumed = Pair(**style).load(checkpoint)
    assert [resumed.update() for _ in range(5)] == rates[3:]
    resumed.hook.close()
    replayed = Pair(**style, replay=export)
    assert [replayed.update() for _ in rates] == rates
    assert "something else writes" not in caplog.text


def test_a_group_option_names_an_optimizer_or_one_of_its_groups(daemon):
    run = Pair()
    run.update()
    for aim, expected in (
        ("muon", [0.0625, 0.125, 0.25]),
        ("AdamW", [0.5, 0.03125, 0.0625]),
        ("adamw/0", [0.5, 0.0625, 0.25]),
        ("adamw/head", [0.5, 0.125, 0.0625]),
        ("head", [0.5, 0.125, 0.0625]),
        (1, [0.5, 0.0625, 0.25]),
    ):
        run.send(daemon.control.set, 0.0625, group=aim, duration=1)
        assert run.update() == expected, aim
    with pytest.raises(Refused, match=r"0 \(muon/0\), 1 \(adamw/0\), 2 \(adamw/head\)"):
        daemon.control.set(0.1, group="sgd")


def test_a_reply_and_status_show_each_optimizer(daemon):
    run = Pair(given=lambda optimizers: dict(zip(["matrices", "rest"], optimizers, strict=True)))
    run.update()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(daemon.control.scale, 0.5)
        until(reply.done, between=run.update)
    assert reply.result().notes == ("matrices 5.00e-01 -> 2.50e-01, rest 2.50e-01 -> 1.25e-01",)
    assert [group.optimizer for group in daemon.control.status().groups] == ["matrices", "rest", "rest"]
    shown = lrctl("status").stdout
    assert all(aim in shown for aim in ("matrices/0", "rest/0", "rest/head"))


def test_news_between_two_optimizers_waits_for_the_next_step(daemon):
    run = Pair()
    run.update()
    measured_step(run.muon)
    run.send(daemon.control.scale, 0.5)
    assert measured_step(run.adamw) == BASE[1:]
    assert run.update() == times(1 / 2)


def test_a_rate_that_is_written_just_before_its_optimizer_steps_counts(daemon):
    run = Pair()
    run.update()
    run.send(daemon.control.scale, 0.5)
    measured_step(run.muon)
    run.adamw.param_groups[0]["lr"] = 0.0625
    assert measured_step(run.adamw) == [0.03125, 0.125]


@pytest.mark.parametrize(
    ("calls", "steps"),
    [
        ("ma m ma ma", 4),
        ("ma a ma ma", 4),
        ("am am m am a am", 6),  # the script's order is not the list's
        ("a ma ma", 3),  # skipped before any order is known
        ("m m ma", 3),
    ],
)
def test_a_skipped_optimizer_never_shifts_the_phase(calls, steps):
    run = Pair(HALVING)
    for step, turn in enumerate(calls.split()):
        for group in run.muon.param_groups + run.adamw.param_groups:
            group["params"][0].detach().zero_()
            group["params"][0].grad = torch.ones(1, dtype=torch.float64)
        for letter in turn:
            optimizer = run.muon if letter == "m" else run.adamw
            optimizer.step()
            assert -optimizer.param_groups[0]["params"][0].item() == BASE[letter == "a"] / 2**step
    assert run.hook.step_count == steps


def test_a_save_ends_a_step_in_which_one_was_skipped():
    run = Pair(HALVING)
    run.update()
    measured_step(run.muon)
    assert Pair(HALVING, run="other").load(run.save()).update() == times(1 / 4) == run.update()


def test_two_runs_of_an_earlier_script_resume_as_one():
    first, second = Trainer(0.125, chain=HALVING, run="a"), Trainer(0.5, chain=HALVING, run="b")
    first.update(2), second.update(2)
    optimizers = [Trainer(rate, attached=False).optimizer for rate in (0.125, 0.5)]
    hook = attach(optimizers, HALVING)
    for optimizer, earlier in zip(optimizers, (first, second), strict=True):
        optimizer.load_state_dict(earlier.optimizer.state_dict())
    assert [measured_step(optimizer) for optimizer in optimizers] == [[0.125 / 4], [0.5 / 4]]
    assert hook.step_count == 3


def test_300_optimizers_share_one_thread(daemon):
    optimizers = [torch.optim.SGD([weight()], lr=0.5) for _ in range(300)]
    threads = threading.active_count()
    daemon.signal_file().write_text("0.25 --group sgd299\n")
    hook = attach(optimizers, run="train")
    assert [measured_step(optimizer) for optimizer in optimizers] == [[0.5]] * 299 + [[0.25]]
    assert (hook.step_count, threading.active_count() <= threads + 1) == (1, True)


def test_manual_calls_steer_all(daemon):
    daemon.signal_file().write_text("scale 0.5\n")
    run = Pair(manual=True)
    run.hook.before_step()
    assert run.update() == times(1 / 2)
    run.hook.after_step()
    assert (run.hook.step_count, run.update()) == (1, BASE)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (lambda sgd: [], "holds no optimizer"),
        (lambda sgd: [sgd, sgd], "given twice"),
        (lambda sgd: [sgd, 3], "int is not an optimizer"),
        (lambda sgd: {"": sgd}, "cannot name an optimizer"),
        (lambda sgd: [sgd] * 1001, "limit of 1,000"),
    ],
)
def test_a_bad_list_is_refused_and_leaves_no_hook(given, cause):
    optimizer = torch.optim.SGD([weight()])
    with pytest.raises(Refused, match=cause):
        attach(given(optimizer))
    assert not optimizer._optimizer_step_pre_hooks
    assert "lrd" not in optimizer.param_groups[0]


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9")
def test_torchs_muon_with_adamw_matches_rates_written_by_hand(daemon):
    def build():
        torch.manual_seed(0)
        layer = torch.nn.Linear(4, 4)
        return layer, [torch.optim.Muon([layer.weight], lr=0.02), torch.optim.AdamW([layer.bias], lr=0.005)]

    def update(layer, optimizers):
        layer.zero_grad()
        layer(torch.ones(4)).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()

    (layer, optimizers), (twin, by_hand) = build(), build()
    hook, control = attach(optimizers), daemon.control
    for change, factor in (
        (None, 1),
        ((control.set, 0.01), 0.5),
        ((control.scale, 0.5), 0.25),
        ("resume", 0.25),
        ((control.clear,), 1),
    ):
        if change == "resume":
            hook.close()
            weights, states = layer.state_dict(), [optimizer.state_dict() for optimizer in optimizers]
            layer, optimizers = build()
            hook = attach(optimizers)
            for part, state in zip([layer, *optimizers], [weights, *states], strict=True):
                part.load_state_dict(state)
        elif change:
            receive(hook, lambda: change[0](*change[1:], wait=False))  # noqa: B023
        for optimizer, rate in zip(by_hand, (0.02, 0.005), strict=True):
            optimizer.param_groups[0]["lr"] = rate * factor
        update(layer, optimizers), update(twin, by_hand)
        assert all(map(torch.equal, layer.parameters(), twin.parameters()))
    assert hook.step_count == 5


def test_a_checkpoint_without_lrd_takes_the_step_of_the_optimizer_that_counts(caplog):
    weights = [torch.zeros(1, requires_grad=True) for _ in range(2)]
    optimizers = [torch.optim.SGD(weights[:1], lr=0.1, momentum=0.9), torch.optim.AdamW(weights[1:])]
    for _ in range(3):
        sum(weights).backward()
        for optimizer in optimizers:
            optimizer.step()
    with attach(optimizers) as hook:
        assert hook.step_count == 3
        assert "step 3 (the optimizer's own counter)" in caplog.text
        checkpoint = copy.deepcopy([optimizer.state_dict() for optimizer in optimizers])
        for optimizer in optimizers:
            optimizer.step()
        for optimizer, state in zip(optimizers, checkpoint, strict=True):
            optimizer.load_state_dict(state)
        assert hook.step_count == 3  # AdamW still counted 4 when the first of them was loaded
