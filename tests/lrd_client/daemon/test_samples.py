"""A recorded value stays with its update, whenever the background thread looks."""

import math
import random
import time

import pytest

from lrd._records.points import thin
from lrd_client._daemon.samples import Samples


def update(step):
    return step, [0.1], [0.1]


def losses(points):
    return [(point.step, point.loss) for point in points]


def curve(steps, before, after, looks=lambda: False):
    """The points of a loop that records its step under some names before each update, and others after."""
    samples, points, last, mark_at = Samples(), [], (-1, [], []), 0

    def look(final=False):
        if final or looks():
            points.extend(samples.collect(last, final=final))
            samples.sent()

    for step in range(steps):
        for name in before:
            samples.stream.extend((name, float(step)))
            look()
        if step >= mark_at:
            mark_at = samples.mark(update(step))
        look()  # the update is in the stream, and not yet on the board
        last = update(step)
        look()
        for name in after:
            samples.stream.extend((name, float(step)))
            look()
    look(final=True)
    return thin(points, len(points))


SIDES = pytest.mark.parametrize(
    ("before", "after"),
    [(["loss", "grad_norm"], []), ([], ["loss", "grad_norm"]), (["grad_norm"], ["loss"])],
    ids=["before", "after", "both"],
)


@SIDES
@pytest.mark.parametrize("often", [0, 0.1, 0.5, 1])
def test_each_step_has_its_own_values(before, after, often):
    chance = random.Random(0)
    points = curve(200, before, after, lambda: chance.random() < often)
    assert [(point.step, point.loss, point.metrics) for point in points] == [
        (step, step, {"grad_norm": step}) for step in range(200)
    ]


@SIDES
def test_a_stretch_has_the_values_of_its_own_steps(before, after):
    points, first = curve(1100, before, after), 0
    assert points[-1].step - points[-2].step == 4
    for point in points:
        mean = (first + point.step) / 2
        assert (point.loss, point.highest_loss, point.metrics) == (mean, point.step, {"grad_norm": mean})
        first = point.step + 1


def test_the_first_loss_after_a_resume_is_not_given_to_the_checkpoints_last_step():
    samples = Samples()
    samples.stream.append(2.0)
    samples.collect(update(9))
    samples.mark(update(10))
    assert losses(samples.collect(update(10))) == [(9, None), (10, 2.0)]


def test_a_loss_waits_for_a_slow_update(monkeypatch):
    samples, now = Samples(), time.monotonic()
    for step in range(3):
        samples.stream.append(float(step))
        for _ in range(30):
            now += 1
            monkeypatch.setattr(time, "monotonic", lambda now=now: now)
            samples.collect(update(step - 1) if step else (-1, [], []))
        samples.mark(update(step))
    assert losses(samples.collect(update(2))) == [(0, 0.0), (1, 1.0), (2, 2.0)]


@pytest.mark.parametrize(
    ("loss", "seconds", "final"), [(math.nan, 0, False), (3.0, 61, False), (3.0, 0, True)]
)
def test_a_loss_whose_update_never_comes_is_still_shown(monkeypatch, loss, seconds, final):
    samples = Samples()
    samples.stream.append(1.0)
    samples.mark(update(0))
    samples.stream.append(loss)
    samples.collect(update(0))
    later = time.monotonic() + seconds
    monkeypatch.setattr(time, "monotonic", lambda: later)
    (point,) = samples.collect(update(0), final=final)
    assert point.non_finite if math.isnan(loss) else point.highest_loss == loss
