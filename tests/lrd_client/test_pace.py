import random

import pytest

from lrd_client._daemon.pace import Pace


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
