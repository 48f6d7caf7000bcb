import pytest

from lrd._steering.guard import offenders
from support.daemons.pure import override


def ended(*acting, fresh=(), ratios=(1.0,)):
    return offenders(acting, fresh, 0, 0.1, ratios)


@pytest.mark.parametrize(
    ("kind", "value", "fields", "passes"),
    [
        ("set", 0.1 * 3, {}, True),
        ("set", 0.31, {}, False),
        ("set", 0.31, {"force": True}, True),
        ("set", 0.31, {"over": 1000}, False),
        ("scale", 3, {}, True),
        ("scale", 3.1, {}, False),
    ],
)
def test_the_limit_is_three_times_the_peak(kind, value, fields, passes):
    assert (not ended(override(kind, value, start=0, **fields))) == passes


def test_scales_count_together():
    first, second = override("scale", 2, start=0), override("scale", 2, start=0)
    assert list(ended(first, second)) == [second.id]


def test_a_forced_rate_may_be_scaled_down_but_not_up():
    forced = override("set", 5, start=0, force=True)
    assert not ended(forced, override("scale", 0.9, start=0))
    assert ended(forced, override("scale", 1.1, start=0))


def test_a_newcomer_that_pushes_an_older_override_too_high_takes_the_blame():
    new, old = override("set", 0.2, start=0), override("scale", 2, start=0)
    assert list(ended(new, old, fresh={new.id})) == [new.id]
    assert list(ended(new, old)) == [old.id]


def test_a_slow_group_may_be_scaled_further():
    assert not ended(override("scale", 10, start=0, group=0), ratios=(0.1, 1))
    assert ended(override("scale", 10, start=0, group=1), ratios=(0.1, 1))


def test_force_does_not_allow_an_infinite_rate():
    (refusal,) = ended(*(override("scale", 1e300, start=0, force=True) for _ in range(2))).values()
    assert "infinite" in refusal.cause


def test_a_missing_minus_sign_is_pointed_out():
    (refusal,) = ended(override("set", 1e4, start=0)).values()
    assert refusal.remedy.startswith("Did you mean 1e-4?")
