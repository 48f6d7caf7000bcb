"""Links against the classes of torch.optim.lr_scheduler that they stand in for."""

import math
import random
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

from lrd import Refused
from lrd.chain import (
    Chain,
    Cosine,
    CosineRestarts,
    Exponential,
    MultiStep,
    OneCycle,
    Plateau,
    Polynomial,
    Torch,
    Warmup,
)
from lrd.chain._plateau import Counters
from lrd_client import attach
from support.trainer import Trainer, measured_step, weight
from support.waiting import until

LR, STEPS = 0.3, 60


def of(name, **kwargs):
    return {"name": name, "kwargs": kwargs}


def build(optimizer, name, kwargs):
    if "schedulers" in kwargs:
        kwargs = kwargs | {"schedulers": [build(optimizer, **inner) for inner in kwargs["schedulers"]]}
    return getattr(lr_scheduler, name)(optimizer=optimizer, **kwargs)


def new_optimizer():
    return torch.optim.SGD([torch.zeros(1)], lr=LR, momentum=0.9)


def torch_rates(twin):
    optimizer = new_optimizer()
    scheduler, rates = build(optimizer, **twin), []
    for _ in range(STEPS):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return pytest.approx(rates, rel=1e-9, abs=1e-15)


def chain_rates(*links):
    chain = Chain(links, lr=LR)
    return [chain.rate(step) for step in range(STEPS)]


LINEAR = of("LinearLR", start_factor=0.1, total_iters=7)
EXPONENTIAL = of("ExponentialLR", gamma=0.9)
ONE_CYCLE = of("OneCycleLR", max_lr=1.0, total_steps=40)
PLATEAU = of("ReduceLROnPlateau", factor=0.5, patience=2, min_lr=0.01)
BY_NAME = [
    of("StepLR", step_size=7),
    of("MultiStepLR", milestones=[0, 5, 5, 30], gamma=0.5),
    of("MultiStepLR", milestones=[5, 30], gamma=2),
    of("ConstantLR"),
    of("LinearLR"),
    of("LinearLR", start_factor=1.0, end_factor=0.0, total_iters=40),
    EXPONENTIAL,
    of("PolynomialLR"),
    of("PolynomialLR", total_iters=33, power=0.9),
    of("PolynomialLR", power=0),
    of("CosineAnnealingLR", T_max=13, eta_min=0.01),
    of("CosineAnnealingWarmRestarts", T_0=7),
    of("CosineAnnealingWarmRestarts", T_0=1, T_mult=3, eta_min=0.02),
    of("CyclicLR", base_lr=0.01, max_lr=0.1),
    of("CyclicLR", base_lr=0.01, max_lr=0.1, step_size_up=4, step_size_down=9, mode="triangular2"),
    of("CyclicLR", base_lr=0.01, max_lr=0.1, step_size_up=5, mode="exp_range", gamma=0.97),
    of("CyclicLR", base_lr=0.01, max_lr=0.1, step_size_up=5, scale_fn=lambda cycle: 1 / cycle),
    of("CyclicLR", base_lr=0, max_lr=1, step_size_up=5, scale_fn=lambda k: 0.9**k, scale_mode="iterations"),
    of("OneCycleLR", max_lr=1.0, total_steps=STEPS),
    of("OneCycleLR", max_lr=1.0, total_steps=STEPS, pct_start=0.01, cycle_momentum=False),
    of("OneCycleLR", max_lr=1.0, epochs=6, steps_per_epoch=10, three_phase=True, anneal_strategy="linear"),
    of("OneCycleLR", max_lr=1.0, total_steps=STEPS, pct_start=0.61, three_phase=True, div_factor=3),
    of("LambdaLR", lr_lambda=lambda step: 1 / (1 + step)),
    of("MultiplicativeLR", lr_lambda=lambda step: step / (step + 2)),
    of("SequentialLR", schedulers=[LINEAR, of("CosineAnnealingLR", T_max=20)], milestones=[7]),
    of("SequentialLR", schedulers=[EXPONENTIAL, of("ConstantLR"), LINEAR], milestones=[10, 30]),
    of("SequentialLR", schedulers=[LINEAR, of("CosineAnnealingWarmRestarts", T_0=9)], milestones=[7]),
    # With a milestone at 0, an older torch starts the second scheduler from the first one's rate.
    of(
        "SequentialLR", schedulers=[LINEAR, EXPONENTIAL], milestones=[0 if torch.__version__ >= "2.13" else 1]
    ),
    of("SequentialLR", schedulers=[LINEAR, ONE_CYCLE, EXPONENTIAL], milestones=[7, 47]),
    of("SequentialLR", schedulers=[of("CyclicLR", base_lr=0.1, max_lr=1), LINEAR], milestones=[9]),
    of("ChainedScheduler", schedulers=[of("ConstantLR"), EXPONENTIAL, of("StepLR", step_size=9)]),
    of("ChainedScheduler", schedulers=[LINEAR, of("CosineAnnealingLR", T_max=STEPS)]),
]


@pytest.mark.parametrize("twin", BY_NAME, ids=lambda twin: twin["name"])
def test_a_class_by_name_gives_torchs_rates(twin):
    assert chain_rates(Torch(**twin)) == torch_rates(twin)


@pytest.mark.parametrize("optimizers", [1, 3])
@pytest.mark.parametrize("twin", [*BY_NAME, PLATEAU], ids=lambda twin: twin["name"])
def test_a_class_by_name_gives_torchs_rates_in_every_group(twin, optimizers):
    rates = [LR / 10, LR, 0.0]
    plain = Trainer(rates, partial(build, **twin), attached=False, momentum=0.9)
    plain.update(STEPS)
    groups = [{"params": [weight()], "lr": rate} for rate in rates]
    parts = [torch.optim.SGD(groups[first::optimizers]) for first in range(optimizers)]
    with attach(parts, Chain([Torch(**twin)])) as hook:
        for expected in plain.group_rates:
            used = [rate for part in parts for rate in measured_step(part)]
            assert used == pytest.approx(expected, rel=1e-9, abs=1e-15)
            hook.record_metric(1.0)


@pytest.mark.parametrize("link", [Plateau(0.5, patience=0, min_lr=0.01), Cosine(9, min_lr=0.01)])
def test_the_floor_of_lrds_own_links_is_the_fastest_groups(link):
    run = Trainer([0.1, 0.01], chain=Chain([link]))
    for _ in range(10):
        run.update()
        run.hook.record_metric(1.0)
    assert run.group_rates[-1] == pytest.approx([0.01, 0.001])


def test_overrides_and_the_guard_see_the_rates_that_torch_gives_each_group(daemon):
    run = Trainer([0.1, 0.001], chain=Chain([Torch("CyclicLR", kwargs={"base_lr": 0.1, "max_lr": 0.1})]))
    run.update()
    until(lambda: [status.step for status in daemon.control.runs()] == [1])
    with pytest.raises(Refused, match="20 times this run's peak"):
        daemon.control.scale(20, group=1, wait=False)
    assert daemon.control.scale(0.5, group=1, dry_run=True).lr == pytest.approx(0.05)
    run.send(daemon.control.scale, 0.5, group=1)
    run.update()
    assert run.group_rates == [[0.1, 0.1], [0.1, 0.05]]


def test_every_class_of_torch_is_covered():
    covered = {twin["name"] for twin in BY_NAME} | {"ReduceLROnPlateau", "LRScheduler"}
    assert covered == set(lr_scheduler.__all__)


@pytest.mark.parametrize(
    ("links", "twin"),
    [
        ([Warmup(7, start_factor=0.1)], LINEAR),
        ([Warmup(5, shape="flat", start_factor=1 / 3)], of("ConstantLR")),
        ([MultiStep([9, 20])], of("MultiStepLR", milestones=[9, 20])),
        ([Exponential(0.9)], EXPONENTIAL),
        ([Exponential(0.5, every=8, staircase=True)], of("StepLR", step_size=8, gamma=0.5)),
        ([Polynomial(40, power=2)], of("PolynomialLR", total_iters=40, power=2)),
        ([Cosine(STEPS, min_lr=0.01)], of("CosineAnnealingLR", T_max=STEPS, eta_min=0.01)),
        ([CosineRestarts(4, growth=2)], of("CosineAnnealingWarmRestarts", T_0=4, T_mult=2)),
        ([OneCycle(STEPS)], of("OneCycleLR", max_lr=LR, total_steps=STEPS)),
    ],
    ids=lambda value: value[0].kind if isinstance(value, list) else "",
)
def test_a_link_gives_its_twins_rates(links, twin):
    assert chain_rates(*links) == torch_rates(twin)


def test_by_epoch_a_rate_lasts_an_epoch():
    chain = Chain([Torch("ExponentialLR", args=[0.5], interval="epoch")], lr=1, steps_per_epoch=3)
    assert [chain.rate(step) for step in range(7)] == [1, 1, 1, 0.5, 0.5, 0.5, 0.25]


@pytest.mark.parametrize("seed", range(40))
def test_plateau_cuts_when_torch_does(seed):
    rng = random.Random(seed)
    kwargs = {
        "mode": rng.choice(["min", "max"]),
        "factor": rng.choice([0.1, 0.6]),
        "patience": rng.randrange(4),
        "threshold": rng.choice([0, 1e-4, 0.1]),
        "threshold_mode": rng.choice(["rel", "abs"]),
        "cooldown": rng.randrange(3),
        "min_lr": rng.choice([0, 0.004]),
        "eps": rng.choice([1e-8, 1e-3]),
    }
    optimizer = new_optimizer()
    twin = build(optimizer, "ReduceLROnPlateau", kwargs)
    chain = Chain([Torch("ReduceLROnPlateau", kwargs=kwargs)])
    assert chain == Chain([Plateau(**kwargs, floor="each" if kwargs["min_lr"] else "fastest")])
    schedule, counters = chain._bind(LR), Counters()
    for step in range(STEPS):
        value = math.nan if rng.random() < 0.1 else rng.gauss(0, 1)
        twin.step(value)
        counters = schedule.observe(counters, value, step)
        schedule.progress.cut = counters.cut
        assert schedule.rate(step) == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-12)
    assert counters.cut < 1


@pytest.mark.parametrize(
    ("link", "message"),
    [
        (of("StepRL", step_size=1), "Did you mean 'StepLR'"),
        (of("os.system"), "unknown scheduler"),
        (of("StepLR"), "step_size is missing"),
        (of("StepLR", stepsize=1), "Did you mean 'step_size'"),
        (of("StepLR", step_size=1, last_epoch=4), "last_epoch cannot be set"),
        ({"name": "StepLR", "args": [2], "kwargs": {"step_size": 1}}, "both args and kwargs"),
        ({"name": "ExponentialLR", "args": [0.9, 3, 4]}, "args has 3 entries"),
        (of("ExponentialLR", gamma=1.1), "gamma must be 1 or less"),
        (of("LambdaLR", lr_lambda="lambda step: 1"), "a file cannot hold one"),
        (of("LambdaLR", lr_lambda=lambda step: step**-0.5), "raised ZeroDivisionError"),
        (of("OneCycleLR", max_lr=1), "its length is missing"),
        (of("OneCycleLR", max_lr=1, total_steps=9, cycle_momentum=True), "cannot cycle momentum"),
        (of("CyclicLR", base_lr=0, max_lr=1, max_momentum=0.9), "cannot cycle momentum"),
        (of("SequentialLR", schedulers=[LINEAR], milestones=[3]), "length of milestones is 1"),
        (of("SequentialLR", schedulers=[of("ReduceLROnPlateau")], milestones=[]), "cannot stand inside"),
        (
            of("ChainedScheduler", schedulers=[of("CosineAnnealingLR", T_max=5, eta_min=1e-30)]),
            "no closed form",
        ),
    ],
)
def test_what_cannot_match_torch_is_refused(link, message):
    with pytest.raises(Refused, match=message):
        Torch(**link)
