"""The finder and the EMA with a list, a dict or a container of optimizers."""

import gc

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau

from lrd import Refused
from lrd.chain import Chain, Warmup
from lrd_client import EMA, attach, find_lr
from support.aids import Training, assert_identical, close, weights
from support.trainer import measured_step

pytestmark = pytest.mark.filterwarnings("ignore:The loss never")


class Container:
    def __init__(self, optimizers):
        self.optimizers = optimizers


each_form = pytest.mark.parametrize(
    "form", [list, lambda both: dict(zip("ab", both, strict=True)), Container]
)


class Pair:
    """Two SGDs, at 0.4 and 0.1."""

    def __init__(self):
        self.model = weights(fast=0.0, slow=0.0)
        self.optimizers = [
            torch.optim.SGD([self.model[name]], lr=lr) for name, lr in (("fast", 0.4), ("slow", 0.1))
        ]
        self.used = []

    def update(self, loss=None):
        self.used.append([measured_step(optimizer)[0] for optimizer in self.optimizers])
        return loss

    def sweep(self, given):
        """It finds 1e-3: the lowest loss is at 1e-2."""
        return find_lr(self.model, given, [2, 1, 900], self.update, start=1e-3, end=1, steps=3, beta=0)

    def step(self, *indices):
        for index in indices:
            weight = self.optimizers[index].param_groups[0]["params"][0]
            weight.grad = -torch.ones_like(weight)
            self.optimizers[index].step()


@each_form
def test_one_sweep_keeps_the_ratio_across_optimizers_and_sets_all(form):
    run = Pair()
    assert run.sweep(form(run.optimizers)).lr == close(1e-3)
    run.update()
    assert run.used == [close([rate, rate / 4]) for rate in (1e-3, 1e-2, 1e-1, 1e-3)]


def test_each_optimizers_scheduler_gets_its_share_of_the_peak():
    run = Pair()
    warmup = torch.optim.lr_scheduler.LinearLR(run.optimizers[0], start_factor=0.01, total_iters=1)
    run.sweep(run.optimizers)
    run.update()
    warmup.step()
    run.update()
    assert [run.used[0], *run.used[-2:]] == [close([rate, 2.5e-4]) for rate in (1e-3, 1e-5, 1e-3)]


def test_the_rate_becomes_the_peak_of_the_runs_chain_in_any_order():
    run = Pair()
    hook = attach(run.optimizers, Chain([Warmup(1)]))
    run.sweep(run.optimizers[::-1])
    run.update()
    run.update()
    assert [run.used[0], *run.used[-2:]] == [close([rate, rate / 4]) for rate in (1e-3, 0, 1e-3)]
    assert hook.step_count == 2


def test_a_sweep_over_a_part_of_a_run_or_over_two_runs_is_refused():
    run = Pair()
    with attach(run.optimizers), pytest.raises(Refused, match="same optimizers to attach"):
        run.sweep(run.optimizers[1])
    with attach(run.optimizers[1]), pytest.raises(Refused, match="same optimizers to attach"):
        run.sweep(run.optimizers)
    assert run.used == []


def test_an_optimizer_that_never_steps_gives_no_result():
    run = Pair()
    idle = torch.optim.Adam([torch.zeros(1)])
    with pytest.warns(UserWarning, match="never stepped adam"):
        assert run.sweep([*run.optimizers, idle]).lr is None


class TwoOptimizers(Training):
    def __init__(self):
        super().__init__()
        self.optimizer = torch.optim.Adam(self.model[:2].parameters(), lr=0.01)
        self.second = torch.optim.SGD(self.model[2:].parameters(), lr=0.003, momentum=0.9)
        self.cosine, self.plateau = CosineAnnealingLR(self.second, 20), ReduceLROnPlateau(self.optimizer)
        self.ema = EMA(self.model, 0.9, optimizer=[self.optimizer, self.second])

    def step(self, batch):
        self.second.zero_grad()
        loss = super().step(batch)
        self.second.step()
        self.cosine.step()
        self.plateau.step(loss.item())
        return loss

    def state(self):
        schedulers = [self.cosine.last_epoch, self.plateau.last_epoch, self.second.param_groups[0]["lr"]]
        return [super().state(), self.second.state_dict()["state"], schedulers, self.ema.state_dict()]


@pytest.mark.parametrize(("form", "frozen"), [(list, False), (Container, False), (list, True)])
def test_a_sweep_leaves_no_trace_even_after_gc_freeze(form, frozen, monkeypatch, request):
    monkeypatch.setattr("lrd_client._aids.finder.sweep.draw", lambda result, path: None)
    plain = TwoOptimizers()
    plain.epoch()
    plain.epoch()
    expected, run = plain.state(), TwoOptimizers()
    run.epoch()
    if frozen:
        gc.freeze()
        request.addfinalizer(gc.unfreeze)
    given = form([run.optimizer, run.second])
    assert find_lr(run.model, given, run.batches, run.step, steps=5, mode="graph_and_exit").updates > 1
    assert any(thing is run.cosine for thing in gc.get_objects()) != frozen
    run.epoch()
    assert_identical(run.state(), expected)


@each_form
def test_the_ema_updates_once_a_step_also_when_an_optimizer_was_skipped(form):
    run = Pair()
    ema, by_hand = EMA(run.model, 0.5, optimizer=form(run.optimizers)), EMA(run.model, 0.5)
    for step in (0, 1), (1,), (0, 1), (0,), (0, 1), (1,), (1,), (0, 1), (0,):
        run.step(*step)
        by_hand.update()
    assert ema.state_dict()["updates"] == 9
    assert_identical(ema.state_dict(), by_hand.state_dict())


def test_a_step_that_a_sweep_leaves_half_done_is_no_update_of_the_ema():
    run = Pair()
    ema = EMA(run.model, 0.5, optimizer=run.optimizers)
    find_lr(run.model, run.optimizers, [2, 1, 900], lambda loss: run.step(*range(1 + (loss < 9))) or loss)
    run.step(0, 1)
    assert ema.state_dict()["updates"] == 1
