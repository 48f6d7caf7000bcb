"""A sweep leaves no trace: training after one is, bit for bit, training without one."""

import copy
import math
import signal
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lrd.chain import Chain, Warmup
from lrd_client import EMA, attach, find_lr
from support.aids import Training, assert_identical, close, weights
from support.trainer import measured_step
from support.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore:The loss never")


def sweep(run, step=None, **settings):
    settings = {"start": 1e-3, "end": 1e3, "steps": 10, "mode": "graph_and_exit"} | settings
    return find_lr(run.model, run.optimizer, run.batches, step or run.step, **settings)


@pytest.fixture(autouse=True)
def no_graph(monkeypatch):
    """Only `graph_and_exit` sets nothing, and drawing takes longer than the rest of a test."""
    monkeypatch.setattr("lrd_client._aids.finder.sweep.draw", lambda result, path: None)


def assert_no_trace(disturb, prepare=lambda run: None):
    states = []
    for action in lambda run: None, disturb:
        run = Training()
        prepare(run)
        action(run)
        right_after = run.state()
        run.epoch()
        states.append([right_after, run.state()])
    assert_identical(states[1], states[0])


@pytest.mark.parametrize("prepare", [lambda run: None, Training.epoch], ids=["fresh", "in mid-run"])
@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
def test_training_is_identical_with_and_without_a_sweep(prepare, error):
    def disturb(run):
        losses = []

        def step(batch):
            losses.append(run.step(batch))
            if len(losses) == 5:
                raise error
            return losses[-1]

        if error is None:
            assert sweep(run).updates > 4
        else:
            with pytest.raises(error):
                sweep(run, step)

    assert_no_trace(disturb, prepare)


def test_a_second_ctrl_c_waits_until_everything_is_back():
    class Impatient(dict):
        def __delitem__(self, key):
            signal.raise_signal(signal.SIGINT)
            super().__delitem__(key)

    def disturb(run):
        run.model.notes = Impatient()

        def step(batch):
            run.model.notes["loss"] = run.step(batch)
            return signal.raise_signal(signal.SIGINT)

        with pytest.raises(KeyboardInterrupt) as second:
            sweep(run, step)
        assert isinstance(second.value.__context__, KeyboardInterrupt)
        assert not run.model.notes

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    try:
        assert_no_trace(disturb)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loaders_own_generator_and_persistent_workers_are_rewound(workers):
    def prepare(run):
        run.batches = DataLoader(
            run.batches.dataset,
            batch_size=8,
            shuffle=True,
            generator=torch.Generator().manual_seed(1),
            num_workers=workers,
            persistent_workers=bool(workers),
        )

    assert_no_trace(sweep, prepare)


def test_everything_is_put_back_into_the_same_objects():
    run = Training()
    run.epoch()

    def objects():
        moments = [value for state in run.optimizer.state.values() for value in state.values()]
        tensors = [*run.model.parameters(), *run.model.buffers(), *moments, run.model[0].weight.grad]
        return [run.optimizer.state, run.optimizer.param_groups, *run.optimizer.param_groups, *tensors]

    before = objects()
    sweep(run)
    assert list(map(id, objects())) == list(map(id, before))
    assert not run.optimizer._optimizer_step_pre_hooks


def test_the_snapshot_does_not_keep_old_gradients_in_memory():
    run = Training()
    run.epoch()
    gradient = weakref.ref(run.model[0].weight.grad)
    alive = []
    sweep(run, lambda batch: (run.step(batch), alive.append(gradient() is not None))[0])
    assert alive
    assert not any(alive)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.history, self.plain = 0, [], torch.zeros(1)
        self.register_buffer("replaced", torch.zeros(1))
        self.register_buffer("resized", torch.zeros(1), persistent=False)
        self.register_buffer("expanded", torch.ones(1).expand(3))
        self.register_buffer("sparse", torch.eye(2).to_sparse())

    def forward(self, batch):
        self.calls += 1
        self.history.append(self.calls)
        self.plain += math.nan
        self.replaced = self.replaced + 1
        self.resized.resize_(self.calls + 1)
        self.cache = batch
        self.eval()
        return batch


def test_state_that_no_state_dict_holds_is_put_back_too():
    run = Training()
    run.model.append(module := Stateful())
    outside = nn.Parameter(torch.ones(1))
    run.optimizer.add_param_group({"params": [outside]})
    loss = run.loss
    run.loss = lambda batch: loss(batch) * outside.square().sum()
    sweep(run)
    assert (module.calls, module.history, module.plain.item(), module.training) == (0, [], 0, True)
    assert_identical(dict(module.named_buffers()), dict(Stateful().named_buffers()))
    assert not hasattr(module, "cache")
    assert (outside.item(), outside.grad) == (1, None)


@pytest.mark.parametrize("used_before", [False, True])
def test_a_grad_scaler_is_put_back_even_from_the_middle_of_an_update(used_before):
    run, scaler = Training(), torch.amp.GradScaler("cpu", growth_interval=2)
    updates_left = math.inf

    def step(batch):
        nonlocal updates_left
        run.optimizer.zero_grad()
        scaler.scale(loss := run.loss(batch)).backward()
        scaler.unscale_(run.optimizer)
        if (updates_left := updates_left - 1) == -1:
            raise KeyError
        scaler.step(run.optimizer)
        scaler.update()
        return loss

    if used_before:
        step(torch.randn(8, 4))
    before, updates_left = scaler.state_dict(), 3
    with pytest.raises(KeyError):
        sweep(run, step, scaler=scaler)
    assert scaler.state_dict() == before
    step(torch.randn(8, 4))  # a scaler left half way would refuse this unscale_()


@pytest.mark.parametrize("by_hand", [False, True])
def test_an_ema_stands_still_during_the_sweep_and_goes_on_after_it(by_hand):
    run = Training()
    ema = EMA(run.model, 0.9, optimizer=None if by_hand else run.optimizer)
    if by_hand:
        run.optimizer.register_step_post_hook(lambda *_: ema.update())
    run.epoch()
    before = copy.deepcopy(ema.state_dict())
    sweep(run)
    assert_identical(ema.state_dict(), before)
    run.epoch()
    assert ema.state_dict()["updates"] == 6


def test_a_chain_goes_on_from_its_step():
    def prepare(run):
        run.hook = attach(run.optimizer, Chain([Warmup(length=10)]))
        run.epoch()

    def disturb(run):
        sweep(run)
        assert run.hook.step_count == 3

    assert_no_trace(disturb, prepare)


def test_a_live_override_neither_disturbs_the_sweep_nor_is_used_up_by_it(daemon):
    model = weights(w=[0.0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    seen = []

    def step(loss):
        seen.extend(measured_step(optimizer))
        return loss

    with attach(optimizer, run="swept"):
        measured_step(optimizer)
        daemon.control.set(0.125, duration=3, wait=False)
        until(lambda: measured_step(optimizer) == [0.125])
        with pytest.warns(UserWarning, match="override still acts"):
            find_lr(model, optimizer, [2, 1, 3, 9], step, start=1e-3, end=10, steps=4, beta=0)
        assert seen == close([1e-3, 1e-2, 0.1, 1])
        assert [measured_step(optimizer)[0] for _ in range(3)] == close([0.125, 0.125, 1e-3])


def test_a_sweep_through_accelerates_wrapper_restores_the_optimizer_within():
    accelerate = pytest.importorskip("accelerate")

    def prepare(run):
        run.optimizer = accelerate.Accelerator(cpu=True).prepare(run.optimizer)
        run.epoch()

    try:
        assert_no_trace(sweep, prepare)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
