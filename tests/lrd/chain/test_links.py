"""Rules of the links that no twin or reference value pins down."""

import copy
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from lrd import Refused
from lrd._positions import Units, position
from lrd.chain import (
    Chain,
    Constant,
    Cosine,
    CosineRestarts,
    Exponential,
    File,
    InverseSqrt,
    Keyframes,
    MultiStep,
    OneCycle,
    Plateau,
    Polynomial,
    Socket,
    Torch,
    Warmup,
    WarmupStableDecay,
)
from lrd.chain._plateau import Counters

FAR = 10**9
LONG_LINKS = [
    Constant(),
    Warmup(2 * FAR, shape="power"),
    MultiStep([FAR // 2, 2 * FAR]),
    Polynomial(2 * FAR, power=2),
    Exponential(0.5, every=FAR),
    Cosine(2 * FAR),
    CosineRestarts(7),
    CosineRestarts(7, growth=2),
    InverseSqrt(),
    WarmupStableDecay(10, 3 * FAR // 2, 2 * FAR),
    OneCycle(4 * FAR),
    Keyframes([[0, 1], "cos"], 2 * FAR),
    Keyframes([[0, 1], lambda last_lr, start, end, position, scheduler: position], 2 * FAR),
    Torch("StepLR", [7, 0.999]),
    Torch("CyclicLR", [0, 1, 7]),
    Torch("CosineAnnealingLR", [7]),
    Torch("ChainedScheduler", [[Torch("LinearLR"), Torch("ExponentialLR", [0.9])]]),
]


def rates(link, steps, **settings):
    chain = Chain([link], lr=1, **settings)
    return [chain.rate(step) for step in steps]


def lines_run(function, *arguments):
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(previous)
    return lines


@pytest.mark.parametrize("link", LONG_LINKS, ids=lambda link: link.kind)
def test_a_far_step_takes_no_more_work_than_an_early_one_and_no_table(link):
    tracemalloc.start()
    schedule = Chain([link], lr=1)._bind(None)
    schedule.rate(FAR)
    _, most_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most_bytes < 50_000
    assert lines_run(schedule.rate, FAR + 1) <= lines_run(schedule.rate, 1) + 2


@pytest.mark.parametrize("link", [link for link in LONG_LINKS if "lambda" not in repr(link)], ids=repr)
def test_links_are_values(link):
    chain = Chain([link])
    assert {chain} == {pickle.loads(pickle.dumps(chain))} == {copy.deepcopy(chain)}
    with pytest.raises(AttributeError):
        link.kind = "other"


def test_the_default_warmup_is_exact():
    chain = Chain([Warmup(length=777)], lr=0.1)
    assert [chain.rate(step) for step in range(778)] == [*(0.1 * step / 777 for step in range(777)), 0.1]


def test_a_warmup_with_an_offset_skips_the_zero_rate():
    assert rates(Warmup(4, offset=1), range(5)) == [0.25, 0.5, 0.75, 1, 1]


def test_a_polynomial_staircase_holds_each_rate_for_a_stair():
    link = Polynomial("4ep", stair="1ep", min_lr=0.2)
    assert rates(link, [0, 9, 10, 39, 40, FAR], steps_per_epoch=10) == pytest.approx(
        [1, 1, 0.8, 0.4, 0.2, 0.2]
    )


def test_an_exponential_waits_for_its_start_and_stops_at_its_floor():
    assert rates(Exponential(0.25, min_lr=0.1, every=2, start=5), [0, 5, 6, 7, FAR]) == [1, 1, 0.5, 0.25, 0.1]


def test_restarts_shrink_by_gamma_down_to_the_floor():
    link = CosineRestarts(10, gamma=0.5, min_lr=0.2)
    assert rates(link, [0, 10, 20, 30, 35]) == [1, 0.5, 0.25, 0.2, 0.2]


@pytest.mark.parametrize("growth", [2, 3, 10])
def test_a_restart_falls_on_its_very_step_however_late(growth):
    starts = [3 * (growth**cycle - 1) // (growth - 1) for cycle in range(1, 15)]
    assert set(rates(CosineRestarts(3, growth), starts)) == {1}
    assert max(rates(CosineRestarts(3, growth), [start - 1 for start in starts])) < 0.3


def test_plateau_cuts_a_warmup_and_a_cosine_beneath_it():
    links = [Warmup(10), Cosine(100, start=10)]
    schedule, counters = Chain([Plateau(0.5, patience=0), *links], lr=1)._bind(None), Counters()
    for value in 1, 1:
        counters = schedule.observe(counters, value, step=3)
    schedule.progress.cut = counters.cut
    assert [schedule.rate(step) for step in range(110)] == [
        Chain(links, lr=1).rate(s) / 2 for s in range(110)
    ]
    assert schedule.source(50) == "plateau"


def test_plateaus_floor_never_raises_the_rate_beneath():
    schedule = Chain([Plateau(min_lr=0.25), Polynomial(10)], lr=1)._bind(None)
    schedule.progress.cut = 0.1
    assert [schedule.rate(step) for step in (0, 9, 10)] == pytest.approx([0.25, 0.1, 0])


@pytest.mark.parametrize(
    ("text", "steps"),
    [("3ep", 30), ("0.25 Epochs", 3), ("35%", 4), ("1,000", 1000), ("1e3", 1000), ("min(500, 2ep)", 20)],
)
def test_positions_round_to_the_nearest_step(text, steps):
    assert Units(10, 10).steps(position(text, "length"), "length") == steps


def test_numpy_values_become_plain_ones():
    link = MultiStep(np.array([10, 20]), gamma=np.float32(0.5))
    assert repr(link) == repr(MultiStep([10, 20], gamma=0.5))


def test_links_that_name_every_rate_need_no_peak():
    assert Chain([Warmup(5, "flat", start_lr=0.5), MultiStep([9], values=[2, 1])]).rate(5) == 2
    with pytest.raises(Refused, match="no peak rate"):
        Chain([Warmup(5), Constant(lr=2)]).rate(5)


def test_a_note_names_the_next_real_change():
    note = Chain([MultiStep([5, 10, 15], values=[1, 1, 0.5, 2])])._bind(None).rules[-1].note
    assert [note(0), note(10), note(15)] == ["next drop at step 10", "next rise at step 15", "no drop left"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Warmup(-5), "length cannot be negative"),
        (lambda: Warmup(0.1), "share of the run"),
        (lambda: Warmup(5, shape="cosin"), "Did you mean 'cosine'"),
        (lambda: Warmup(5, shape="flat"), "has no rate"),
        (lambda: Warmup(5, power=2), "has no power"),
        (lambda: Warmup(5, start_factor=0.1, start_lr=0.1), "Keep one"),
        (lambda: MultiStep([20, 10]), "out of order: 10 follows 20"),
        (lambda: MultiStep(["20ep", 5, "10ep"]), "out of order: 10ep follows 20ep"),
        (lambda: MultiStep(10), "milestones must be a list"),
        (lambda: MultiStep([10], values=[1]), "length of values is 1, but must be 2"),
        (lambda: MultiStep([10], factors=[1, 2]), "length of factors is 2, but must be 1"),
        (lambda: MultiStep([10], gamma=0.1, factors=[1]), "Keep one"),
        (lambda: Cosine(end=10, start=10), "must come after start"),
        (lambda: Cosine(end="0ep", start=5), "must come after start"),
        (lambda: Exponential(float("nan")), "finite"),
        (lambda: Exponential(1.5), "1 or less"),
        (lambda: Plateau(factor=1), "below 1"),
        (lambda: Chain([Cosine(), File()]), "file link lies beneath cosine"),
        (lambda: Chain([Constant(), Socket()]), "socket link lies beneath constant"),
        (lambda: Chain([Cosine(), Plateau()]), "Move plateau above cosine"),
        (lambda: Chain([Plateau(), Torch("ReduceLROnPlateau")]), "more than one plateau"),
        (lambda: Chain(signal_file=3), "must be a path"),
    ],
)
def test_a_bad_link_is_refused_as_it_is_built(build, message):
    with pytest.raises(Refused, match=message):
        build()


@pytest.mark.parametrize(
    ("link", "units", "message"),
    [
        (MultiStep([5, "30ep"]), Units(), "steps_per_epoch is not known"),
        (Torch("StepLR", [3], interval="epoch"), Units(), "steps_per_epoch is not known"),
        (Cosine(), Units(), "total_steps is not known"),
        (MultiStep([500, "3ep"]), Units(10), "out of order: 30 follows 500"),
        (Cosine("1ep", start=500), Units(10), "must come after start"),
        (Exponential(0.5, every="1%"), Units(None, 10), "less than one step"),
        (WarmupStableDecay("60%", "60%"), Units(None, 10), "do not fit"),
        (MultiStep([1, 2, 3], gamma=1e200), Units(), "overflows"),
    ],
)
def test_what_depends_on_the_run_is_refused_before_its_first_step(link, units, message):
    with pytest.raises(Refused, match=f"the {link.kind} link: .*{message}"):
        Chain([link])._bind(1.0, units)


def test_reading_schedules_imports_no_torch():
    code = (
        "import sys, lrd.ctl.commands.schedules; assert not {'torch', 'plotext', 'yaml'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
