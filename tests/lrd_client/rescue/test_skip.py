import copy
import pickle

import pytest
import torch

from lrd_client import EMA
from lrd_client._rescue import skip
from support.patient import Patient, adamw, same


class Eager(torch.optim.Optimizer):
    """Like many that people paste in: it needs every gradient, and counts its calls in the group."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.01, "calls": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for weight in group["params"]:
                self.state[weight]["mean"] = self.state[weight].get("mean", 0) * 0.8 + weight.grad
                weight -= group["lr"] * self.state[weight]["mean"]


class Subclass(torch.optim.AdamW):
    def step(self):
        return super().step()


def fused(weights):
    return torch.optim.AdamW(weights, 0.01, fused=True)


OPTIMIZERS = {
    "AdamW": adamw,
    "fused": fused,
    "SGD": lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9, weight_decay=0.01),
    "pasted": Eager,
    "a subclass": lambda weights: Subclass(weights, 0.01),
    "two": lambda weights: [Eager(weights[:2]), adamw(weights[2:])],
}


@pytest.fixture(params=OPTIMIZERS)
def build(request):
    return OPTIMIZERS[request.param]


def test_a_healthy_run_is_bit_identical(build):
    runs = [Patient(build, rescue=rescue, run=str(rescue)).train_to(60) for rescue in (False, True)]
    assert same(runs[0].state(), runs[1].state())


def test_a_nan_batch_changes_nothing_and_still_counts(build, capsys):
    run = Patient(build, nan=[5])
    run.ema = EMA(run.model, 0.9, optimizer=run.optimizers)
    before = run.train_to(5).state()
    before[0]["1.num_batches_tracked"] += 1
    assert same(run.train_to(6).state(), before)
    assert run.hook.step_count == 6
    assert "train: skipped at step 5: a gradient was not finite" in capsys.readouterr().err
    assert run.train_to(80).is_well()
    assert run.ema.state_dict()["updates"] == 79


def test_a_rewind_puts_everything_back(build, capsys):
    run = Patient(build, corrupt=[70])
    run.ema = EMA(run.model, 0.9, optimizer=run.optimizers)
    good, output = run.train_to(50).state(), ""
    while "rewound" not in output:
        output = run.train_to(run.passes + 1) and capsys.readouterr().err
        assert run.passes < 80
    assert "back to step 50: the loss rose from" in output
    assert same(run.state(), good)
    assert run.optimizers[0].param_groups[0].get("calls", 50) == 50
    assert run.train_to(120).is_well()
    assert run.hook.step_count == 120


def test_an_ema_that_the_script_updates_sits_a_skip_out():
    run = Patient(nan=[2])
    ema = EMA(run.model, 0.9)
    for step in range(5):
        run.train_to(step + 1)
        ema.update()
    assert ema.state_dict()["updates"] == 4


def test_one_optimizers_nan_holds_back_the_other():
    run = Patient(OPTIMIZERS["two"]).train_to(3)
    before = run.weights()
    run.model[3].bias.register_hook(lambda gradient: gradient * torch.inf)
    assert same(run.train_to(4).weights(), before)


def test_a_second_backward_pass_is_checked_by_itself_and_its_stale_nan_is_not():
    run = Patient(lambda weights: [adamw(weights[:2]), adamw(weights[2:])])
    moved = []
    for step in range(4):
        for index, optimizer in enumerate(run.optimizers):
            before, weights = run.weights(), optimizer.param_groups[0]["params"]
            optimizer.zero_grad()
            (run.loss() * (torch.nan if (step, index) == (1, 1) else 1)).backward(inputs=weights)
            optimizer.step()
            moved.append(not all(map(torch.equal, before, run.weights())))
    assert moved == [True, True, True, False, True, True, True, True]


@pytest.mark.parametrize("build", [adamw, lambda weights: torch.optim.LBFGS(weights, 0.1, max_iter=1)])
def test_a_closure_is_checked_once_it_has_run(build):
    run = Patient(build, nan=[3])

    def closure():
        run.model.zero_grad()
        (loss := run.loss()).backward()
        return loss

    for step in range(5):
        before = run.weights()
        assert run.optimizers[0].step(closure).isnan() == (step == 3)
        assert all(map(torch.equal, before, run.weights())) == (step == 3)
    assert run.hook.step_count == 5


def test_one_nan_among_accumulated_batches_skips_their_update():
    run = Patient(nan=[9])
    for step in range(4):
        before = run.weights()
        for _ in range(4):
            (loss := run.loss()).backward()
            run.hook.record(loss=loss)
        run.optimizers[0].step()
        run.model.zero_grad()
        assert all(map(torch.equal, before, run.weights())) == (step == 2)
    assert run.model[1].running_mean.isfinite().all()


def test_a_fused_optimizer_skips_by_a_flag_that_the_host_reads_later(monkeypatch, capsys):
    expected = Patient(fused, nan=[5], corrupt=[70], run="at-once").train_to(100).weights()
    monkeypatch.setattr(skip, "_SEEN_AT_ONCE", ())
    run = Patient(fused, nan=[5], corrupt=[70]).train_to(6)
    assert "train: skipped" not in capsys.readouterr().err
    run.optimizers[0].state_dict()
    assert "train: skipped at step 5" in capsys.readouterr().err
    assert same(run.train_to(100).weights(), expected)
    assert not hasattr(run.optimizers[0], "found_inf")


class Scaled(Patient):
    def __init__(self, *arguments, scale=2.0**16, **options):
        super().__init__(*arguments, **options)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=scale)

    def update(self):
        self.scaler.scale(loss := self.loss()).backward()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        self.model.zero_grad()
        self.hook.record(loss=loss)


@pytest.mark.parametrize("kind", ["AdamW", "fused", "two"])
def test_a_grad_scalers_overflows_are_its_own_business(kind, capsys):
    def train(rescue):
        run = Scaled(OPTIMIZERS[kind], rescue=rescue, run=str(rescue)).train_to(5)
        overflow = run.model[3].bias.register_hook(lambda gradient: gradient * torch.inf)
        run.train_to(18)
        overflow.remove()
        assert run.scaler.get_scale() == 8
        return run.train_to(30).state()

    assert same(train(True), train(False))
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["AdamW", "fused", "two"])
def test_lost_weights_are_rewound_though_a_grad_scaler_never_steps_again(kind):
    run = Scaled(OPTIMIZERS[kind], nan=[20], corrupt={70: torch.nan}).train_to(130)
    assert run.is_well()
    assert run.scaler.get_scale() >= 2.0**14


def test_a_skip_leaves_schedulers_changes_and_pickles_working():
    run = Patient(Eager, nan=[2])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizers[0], 0.5)
    for step in range(4):
        if step == 2:
            run.hook.scale(0.1)
        run.train_to(step + 1)
        scheduler.step()
    assert (run.hook.step_count, run.hook.lr) == (4, pytest.approx(0.01 / 8 * 0.1))
    assert run.optimizers[0].param_groups[0]["calls"] == 3
    for twin in copy.deepcopy(run.optimizers[0]), pickle.loads(pickle.dumps(run.optimizers[0])):
        assert twin.param_groups[0]["calls"] == 3


def test_a_mask_of_infinities_and_sparse_gradients_are_no_trouble(capsys):
    run = Patient(lambda weights: torch.optim.SGD(weights, 0.01))
    run.model.register_buffer("mask", torch.full((3,), -torch.inf))
    table = torch.nn.Embedding(5, 2, sparse=True)
    run.optimizers[0].add_param_group({"params": [table.weight]})
    table(torch.tensor([1])).sum().backward()
    run.train_to(120)
    assert run.model.mask.isneginf().all()
    assert "warning" not in capsys.readouterr().err
