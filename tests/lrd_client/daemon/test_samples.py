"""A loss that is recorded before its update stays with that update, whenever the background thread looks."""

import time

from lrd_client._daemon.samples import Samples


def update(step):
    return step, [0.1], [0.1]


def losses(points):
    return [(point.step, point.loss) for point in points]


def test_the_first_loss_after_a_resume_is_not_given_to_the_checkpoints_last_step():
    samples = Samples()
    samples.stream.append(2.0)
    samples.collect(update(9))
    samples.end_stretch(update(10))
    assert losses(samples.collect(update(10))) == [(9, None), (10, 2.0)]


def test_a_loss_after_a_long_wait_is_not_given_to_the_step_before(monkeypatch):
    samples, later = Samples(), time.monotonic() + 60
    samples.stream.append(1.0)
    samples.end_stretch(update(0))
    samples.collect(update(0))
    monkeypatch.setattr(time, "monotonic", lambda: later)
    samples.stream.append(2.0)
    samples.collect(update(0))
    samples.end_stretch(update(1))
    assert losses(samples.collect(update(1))) == [(0, 1.0), (1, 2.0)]
