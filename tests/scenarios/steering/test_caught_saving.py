"""A save empties the file for a moment. A first look that falls into that moment must not end its lines."""

import os
import time

import pytest

from support.trainer import Trainer

LINE = "set 0 --over 10\n"
RAMP = [0.1 * (1 - k / 10) for k in range(1, 7)]


def backdate(path):
    os.utime(path, (time.time() - 600,) * 2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "train.lr"


@pytest.fixture
def run(wired, path, monkeypatch):
    """Three updates into a ramp from a file that was written long ago."""
    monkeypatch.setattr("lrd.daemon.signals.files.SETTLE_SECONDS", 300)
    path.write_text(LINE)
    backdate(path)
    run = Trainer()
    run.update(3)
    return run


def test_a_daemon_that_restarts_does_not_trust_the_age_of_an_empty_file(wired, path, run):
    path.write_text("")
    backdate(path)  # a file system may shorten a file before it sets the time
    wired.restart()
    run.update()
    path.write_text(LINE)
    wired.scan()
    run.update(2)
    assert run.rates == pytest.approx(RAMP)


def test_a_resume_does_not_trust_a_file_that_is_emptied_as_it_is_read(wired, path, run, monkeypatch):
    checkpoint, fstat = run.save(), os.fstat
    run.hook.close()

    def emptying(descriptor):
        if os.path.samestat(status := fstat(descriptor), path.stat()):
            path.write_text("")
        return status

    resumed = Trainer().load(checkpoint)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", emptying)
        resumed.update()
    assert path.read_text() == ""
    path.write_text(LINE)
    wired.scan()
    resumed.update(2)
    assert resumed.rates == pytest.approx(RAMP[3:])


def test_a_file_emptied_long_ago_is_gone_from_a_resumes_first_update(path, run):
    checkpoint = run.save()
    run.hook.close()
    path.write_text("")
    backdate(path)
    assert Trainer().load(checkpoint).update() == 0.1
