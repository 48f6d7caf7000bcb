import random
import time
from datetime import datetime

import pytest

from lrd import Refused, protocol
from lrd._steering import timing
from lrd._steering.pace import Pace

FACTS = protocol.Facts(step=100, pace=0.5)
NOON = datetime.fromisoformat("2031-03-08T12:00+00:00").timestamp()


@pytest.fixture
def zone(monkeypatch):
    def use(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    yield use
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("given", "spelling", "steps"),
    [
        ("90s", "90s", 180),
        (" 30 Min ", "30min", 3600),
        ("1.5h", "90min", 10_800),
        ("1h 30min", "90min", 10_800),
        ("7200 seconds", "2h", 14_400),
        ("1d", "24h", 172_800),
        ("2k", 2000, 2000),
        ("1.1K steps", 1100, 1100),
        ("500 steps", 500, 500),
    ],
)
def test_a_length_has_one_spelling_and_becomes_steps(given, spelling, steps):
    assert timing.read_length(given, "--for") == spelling
    assert timing.steps_in(spelling, "--for", FACTS) == steps
    assert bool(protocol.Scale(factor=1, over=given).needs()) == (given != "500 steps")


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ("+30m", "ambiguous.*30min"),
        ("2M", "ambiguous"),
        ("2h", r"Write \+2h"),
        ("+-2h", "cannot be"),
        ("1.0005k", "cannot be"),
        ("+99999999h", "30 years"),
        ("24:10", "like 23:10"),
        ("13:00pm", "like 23:10"),
        ("2031-02-30 10:00", "like 23:10"),
        ("2020-01-01 10:00", "is past"),
    ],
)
def test_a_bad_start_is_refused(given, says):
    with pytest.raises(Refused, match=says):
        timing.read_start(given).fit(FACTS, NOON)


@pytest.mark.parametrize(("pace", "remedy"), [(0.0, "Count in steps, or wait"), (None, "upgrade lrd")])
def test_a_time_needs_the_pace(pace, remedy):
    with pytest.raises(Refused, match=remedy):
        timing.steps_in("2h", "--for", protocol.Facts(pace=pace, step_seconds=0.1))


@pytest.mark.parametrize(("clock", "hours"), [("9:00", 2), ("6:00am", 22)])
def test_a_clock_time_is_the_next_one_in_the_senders_zone(zone, clock, hours):
    zone("EST5EDT,M3.2.0,M11.1.0")  # it is 07:00 there, and that night is an hour short
    sent = timing.with_zone(clock, NOON)
    zone("JST-9")
    assert timing.read_start(sent).fit(FACTS, NOON) == (100 + hours * 7200, 0)


def paces(seconds_of_update, updates):
    """The pace after each look, which comes every second or so."""
    pace, jitter, clock, look, found = Pace(), random.Random(1), 0.0, 1.0, []
    for step in range(updates):
        clock += seconds_of_update(step)
        while look < clock:
            if step:
                pace.look(step, look)
            found.append(pace.seconds)
            look += 1 + jitter.random() / 50
    return found


@pytest.mark.parametrize("seconds", [0.01, 0.7, 1.3, 2.5, 40])
def test_a_steady_pace_is_found_however_it_falls_between_the_looks(seconds):
    assert paces(lambda step: seconds, int(200 + 60 / seconds))[-1] == pytest.approx(seconds, rel=0.03)


def test_a_compile_and_one_evaluation_never_show():
    found = paces(lambda step: {0: 60, 1: 30, 400: 120}.get(step, 0.02), 1000)
    assert found[0] == 0 < found[-1]
    assert all(pace == pytest.approx(0.02, rel=0.05) for pace in found if pace)


def test_evaluations_that_recur_take_their_share_until_they_stop():
    def seconds(step):
        return 0.1 + 10 * (step % 500 == 499 and step < 3000)

    assert paces(seconds, 2800)[-1] == pytest.approx(0.12, rel=0.03)
    assert paces(seconds, 4500)[-1] == pytest.approx(0.1, rel=0.01)


@pytest.mark.parametrize("later", [0.02, 0.5])
def test_a_new_pace_is_followed_within_half_a_minute(later):
    found = paces(lambda step: 0.1 if step < 5000 else later, 5000 + int(30 / later))
    assert found[-1] == pytest.approx(later, rel=0.05)
