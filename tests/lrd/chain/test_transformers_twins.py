"""Chains against the schedules of transformers that they stand in for."""

import pytest
import torch

from lrd.chain import (
    Chain,
    Constant,
    Cosine,
    CosineRestarts,
    InverseSqrt,
    Polynomial,
    Warmup,
    WarmupStableDecay,
)

optimization = pytest.importorskip("transformers.optimization")

LR, WARMUP, TOTAL = 0.3, 10, 70


def wsd(shape, name):
    kwargs = {"num_decay_steps": 20, "decay_type": name}
    return [WarmupStableDecay(WARMUP, 20, shape=shape)], "warmup_stable_decay", kwargs


@pytest.mark.parametrize(
    ("links", "name", "kwargs"),
    [
        ([Constant()], "constant", {}),
        ([Warmup(WARMUP)], "constant_with_warmup", {}),
        ([Warmup(WARMUP), Polynomial(start=WARMUP)], "linear", {}),
        ([Warmup(WARMUP), Polynomial(start=WARMUP, power=2, min_lr=1e-7)], "polynomial", {"power": 2}),
        ([Warmup(WARMUP), Cosine(start=WARMUP)], "cosine", {}),
        ([Warmup(WARMUP), Cosine(start=WARMUP, min_lr=0.02)], "cosine_with_min_lr", {"min_lr": 0.02}),
        (
            [Warmup(WARMUP), CosineRestarts(15, cycles=4, start=WARMUP)],
            "cosine_with_restarts",
            {"num_cycles": 4},
        ),
        ([Warmup(WARMUP), InverseSqrt(start=WARMUP)], "inverse_sqrt", {}),
        ([Warmup(WARMUP), InverseSqrt(start=WARMUP, timescale=33)], "inverse_sqrt", {"timescale": 33}),
        wsd("linear", "linear"),
        wsd("cosine", "cosine"),
        wsd("sqrt", "1-sqrt"),
        (
            [Warmup(WARMUP, shape="cosine", start_factor=0.1), WarmupStableDecay(0, 20, min_lr=0.1 * LR)],
            "warmup_stable_decay",
            {"num_decay_steps": 20, "decay_type": "linear", "warmup_type": "cosine", "min_lr_ratio": 0.1},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_chain_gives_its_twins_rates(links, name, kwargs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=LR)
    twin = optimization.get_scheduler(name, optimizer, WARMUP, TOTAL, scheduler_specific_kwargs=kwargs)
    chain = Chain(links, lr=LR, total_steps=TOTAL)
    for step in range(TOTAL + 1):
        assert chain.rate(step) == pytest.approx(twin.get_last_lr()[0], rel=1e-9, abs=1e-15), step
        optimizer.step()
        twin.step()
