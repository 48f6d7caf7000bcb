import pytest

from lrd._steering.held import HeldOverrides
from support.daemons.pure import baseline, override


@pytest.fixture
def held():
    return HeldOverrides(baseline(), 0)


def update(held, step, offered=None, beneath=1.0):
    """Its rate, and what it changed."""
    if offered is not None:
        held.adopt(offered, held.revision + 1, step)
    (rate,) = held.advance(step, [beneath], 1.0).rates(step, [beneath])
    return rate, held.commit(step, "salt")


def test_each_change_names_the_one_before_and_a_routine_update_makes_none(held):
    sent = override("set", 0.5)
    rate, first = update(held, 3, [sent])
    assert (rate, first.parent, first.put[0].start, first.started) == (0.5, None, 3, {sent.id: None})
    assert update(held, 4) == (0.5, None)
    rate, second = update(held, 5, [])
    assert (rate, second.parent, [drop.cause for drop in second.drop]) == (1, first.id, ["withdrawn"])


def test_a_window_that_has_ended_is_not_taken_again(held):
    window = override("set", 0.5, duration=1)
    update(held, 0, [window])
    assert update(held, 1)[1].drop[0].cause == "expired"
    assert update(held, 2, [window])[0] == 1


def test_a_second_snapshot_moves_no_start(held):
    delayed = override("set", 0.5, delay=2)
    assert [update(held, step, [delayed])[0] for step in range(3)] == [1, 1, 0.5]


def test_a_ramp_starts_from_the_rate_beneath_its_first_update(held):
    held.adopt([override("set", 0, over=4)], 1, 0)
    held.advance(0, [0.1], 1.0)  # an attempt that raised
    assert [update(held, step, beneath=beneath)[0] for step, beneath in enumerate([1, 9])] == [0.75, 0.5]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"value": 9}, "the limit is 3 times"), ({"at": 2}, "step 2 is past"), ({"group": 1}, "no group 1")],
)
def test_an_unusable_override_is_refused_before_it_acts(held, fields, cause):
    rate, change = update(held, 5, [override("set", **{"value": 0.5} | fields)])
    assert (rate, change.put, change.drop[0].cause) == (1, (), "refused")
    assert cause in change.drop[0].refusal[0]


def test_the_guard_ends_a_scale_once_the_set_beneath_it_has_gone(held):
    low, scale = override("set", 0.125), override("scale", 8)
    assert update(held, 0, [low, scale])[0] == 1
    rate, change = update(held, 1, [scale], beneath=0.5)
    assert (rate, [drop.cause for drop in change.drop]) == (0.5, ["withdrawn", "guard"])
