import math

import pytest

from lrd._steering.plan import Plan
from lrd.chain import Constant, File, Plateau, Socket, Warmup
from support.daemons.pure import baseline, override


def rate(plan, step):
    return max(plan.rates(step, plan.baseline.spread(plan.rule(step))))


def test_with_no_override_the_rates_pass_through():
    plan = Plan(baseline(max_lr=0.1), [], {}, 0)
    assert (plan.steers, plan.moves, plan.until, plan.rates(0, [0.3])) == (False, False, math.inf, [0.3])


def test_a_plan_lasts_until_something_starts_or_ends():
    ramp = override("set", 0.5, start=10, over=5, duration=20)
    plans = [Plan(baseline(), [ramp], {}, step) for step in (0, 10, 15, 30)]
    assert [plan.until for plan in plans] == [10, 15, 30, math.inf]
    assert [(plan.steers, plan.moves) for plan in plans] == [
        (False, False),
        (True, True),
        (True, False),
        (False, False),
    ]


def test_a_link_above_the_socket_hides_it_until_that_link_ends():
    chain = baseline(Warmup(length=4), File(), Socket(), Constant())
    early, late = (Plan(chain, [override("set", 0.125, start=0)], {}, step) for step in (2, 4))
    assert (early.steers, early.until, rate(early, 2)) == (False, 4, chain.schedule.rate(2))
    assert rate(late, 4) == 0.125


@pytest.mark.parametrize(
    ("links", "expected"), [([Plateau(), File(), Socket()], 0.125), ([File(), Socket(), Plateau()], 0.25)]
)
def test_a_plateau_link_cuts_a_set_only_from_above(links, expected):
    chain = baseline(*links, Constant())
    chain.schedule.progress.cut = 0.5
    assert rate(Plan(chain, [override("set", 0.25, start=0)], {}, 0), 0) == expected


def test_a_set_keeps_the_ratios_that_an_override_beneath_it_made():
    held = [override("scale", 0.5, start=0, group=0), override("set", 0.5, start=1)]
    assert Plan(baseline(ratios=(1, 1)), held, {}, 1).rates(1, [1, 1]) == [0.25, 0.5]


def test_max_lr_clamps_an_override():
    plan = Plan(baseline(max_lr=2), [override("scale", 3, start=0)], {}, 0)
    assert (plan.rates(0, [1]), plan.rates(0, [1], clamp=False)) == ([2], [3])


def test_every_link_is_explained_and_one_wins():
    links = Plan(baseline(), [override("scale", 0.5, start=0)], {}, 0).explain(0, [0.5])
    assert [(link.kind, link.lr, link.won) for link in links] == [
        ("file", None, False),
        ("socket", 0.25, True),
        ("optimizer", 0.5, False),
    ]
