"""Seeded properties of random chains, and of random damage to them."""

import json
import math
import random

import pytest
import yaml

from lrd import Refused
from lrd._positions import LAST_STEP
from lrd.chain._data import KINDS, from_data, to_data
from lrd.config import load_chain
from lrd.config._toml import to_toml

JUNK = [
    None,
    True,
    -1,
    0,
    0.5,
    10**400,
    1e308,
    math.nan,
    "",
    "x",
    "end",
    "9ep",
    "min(",
    "\ud800",
    [],
    [[]],
    {},
]


def random_fields(rng):
    """Plausible fields for each kind, with edge values as common as ordinary ones."""

    def rate():
        return rng.choice([0, 5e-324, 1e-7, 1, 1e30, rng.random()])

    def share():
        return rng.choice([0, 1, 1e-300, 1 - 1e-16, rng.random()])

    def size():
        return rng.choice([1, 2, rng.randint(1, 999), 10**12])

    def spot():
        return rng.choice([size(), f"{rng.uniform(0, 9):.2f}ep", f"{rng.randint(0, 100)}%", "min(50, 1ep)"])

    def member():
        name, kwargs = rng.choice(
            [
                ("StepLR", {"step_size": size(), "gamma": share()}),
                ("LinearLR", {"start_factor": share(), "end_factor": share(), "total_iters": size()}),
                ("CosineAnnealingLR", {"T_max": size(), "eta_min": rng.choice([0, rate()])}),
                (
                    "CyclicLR",
                    {"base_lr": rate(), "max_lr": rate(), "step_size_up": size(), "step_size_down": 0},
                ),
                ("OneCycleLR", {"max_lr": rate(), "total_steps": size(), "pct_start": share()}),
            ]
        )
        return {"name": name, "kwargs": kwargs}

    steps = sorted(size() for _ in range(rng.randrange(4)))
    frames = [[at, rate()] for at in sorted(share() for _ in range(3))]
    frames.insert(rng.randrange(4), "cos")
    decay = {"min_lr": rate(), "start": rng.choice([0, spot()])}
    either = rng.choice([False, True])
    nested = [
        member(),
        {"name": "SequentialLR", "args": [[member() for _ in range(len(steps) + 1)], steps]},
        {"name": "ChainedScheduler", "args": [[member(), member()]]},
    ]
    return {
        "constant": {rng.choice(["lr", "factor"]): rate()},
        "warmup": {
            "length": rng.choice([0, spot()]),
            "shape": rng.choice(["linear", "flat", "power", "cosine"]),
            rng.choice(["start_lr", "start_factor"]): rate(),
            "end_factor": rate(),
            "offset": rng.randrange(3),
        },
        "multistep": {"milestones": steps}
        | rng.choice([{"gamma": rate()}, {"factors": [rate() for _ in steps]}]),
        "polynomial": decay | {"end": spot(), "power": rate(), "stair": spot()},
        "exponential": decay | {"gamma": share(), "every": spot(), "staircase": either},
        "cosine": decay | {"end": spot(), "after_warmup": rng.choice([None, spot()])},
        "cosine_restarts": decay
        | {"period": spot(), "growth": size(), "gamma": share(), "cycles": rng.choice([None, size()])},
        "inverse_sqrt": decay | {"timescale": rng.choice([None, spot()])},
        "wsd": {"warmup": spot(), "decay": rng.choice([0, spot()]), "shape": "sqrt", "min_lr": rate()},
        "onecycle": {"end": spot(), "pct_start": share(), "div_factor": size(), "three_phase": either},
        "keyframes": {"frames": frames, "end": size(), "units": rng.choice(["percent", "steps", "time"])},
        "plateau": {"factor": rng.random(), "min_lr": rate(), "start": spot()},
        "torch": rng.choice(nested) | {"interval": rng.choice(["step", "epoch"])},
        "file": {},
        "socket": {},
    }


def valid_chains(kind, wanted):
    rng = random.Random(kind)
    for _ in range(50 * wanted):
        fields = random_fields(rng)
        kinds = [*rng.sample(["warmup", "plateau"], rng.randrange(3)), kind]
        data = {
            "lr": rng.choice([1e-300, 0.1, 1e30]),
            "steps_per_epoch": rng.randint(1, 99),
            "total_steps": 2000,
        }
        try:
            chain = from_data(data | {"chain": [{"kind": kind} | fields[kind] for kind in kinds]})
            chain._bind(None)
        except Refused:
            continue
        yield chain, rng
        if not (wanted := wanted - 1):
            return
    pytest.fail(f"too few random {kind} links were valid")


def assert_sound(chain):
    schedule = chain._bind(0.1)
    rules = [rule for rule in schedule.rules if rule]
    marks = [mark for rule in rules for mark in getattr(rule, "marks", ())]
    for step in {0, 1, 2, 37, 1999, 10**9, LAST_STEP, *(max(m + by, 0) for m in marks for by in (-1, 0, 1))}:
        schedule.progress.elapsed = step / 3
        rate = schedule.rate(step)
        assert type(rate) is float
        assert 0 <= rate <= schedule.peak * (1 + 1e-12) + 1e-320 < math.inf, (chain, step)
        assert all(isinstance(rule.note(step), str) for rule in rules)


@pytest.mark.parametrize("kind", KINDS)
def test_any_valid_chain_gives_a_finite_rate_from_zero_to_its_peak(kind):
    for chain, _ in valid_chains(kind, 120):
        assert_sound(chain)


@pytest.mark.parametrize("kind", KINDS)
def test_any_valid_chain_survives_a_file(kind, write):
    for chain, _ in valid_chains(kind, 15):
        data = to_data(chain)
        for suffix, dump in (".toml", to_toml), (".yaml", yaml.safe_dump), (".json", json.dumps):
            assert load_chain(write(dump(data), "chain" + suffix)) == chain


def test_a_huge_schedule_loads_from_a_file_but_not_from_a_message(write):
    data = {"chain": [{"kind": "multistep", "milestones": list(range(10_000))}]}
    assert len(load_chain(write(data, "huge.json")).links[-1].milestones) == 10_000
    with pytest.raises(Refused, match="more than 10,000 values"):
        from_data(data)


def slots(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_data_is_refused_or_still_sound(kind):
    refusals = []
    for chain, rng in valid_chains(kind, 20):
        for junk in JUNK:
            data = to_data(chain)
            node, key = rng.choice([*slots(data), *slots(data["chain"][-1:])])
            node[key] = junk
            try:
                assert_sound(from_data(data))
            except Refused as refusal:
                refusals.append(str(refusal))
    assert refusals
    assert all(message.isprintable() and len(message) < 600 for message in refusals)
