"""`follow` with other projects' files, through a real daemon."""

import pytest

from support.daemon import lrctl
from support.trainer import Trainer
from support.waiting import until

BASE = """\
LearningRate:
  base_lr: 0.2
  schedulers: [!CosineDecay {max_epochs: 1}, !LinearWarmup {start_factor: 0.5, steps: 2}]
"""
MOLCRAFT = "train:\n  scheduler: {type: !SUB '${scheduler}', factor: 0.5, min_lr: 0}"


def test_follow_sends_what_a_file_inherits_and_reports_its_notes(daemon, write):
    run = Trainer(steps_per_epoch=4)
    run.update()
    base, child = write(BASE, "base.yml"), write("_BASE_: [base.yml]", "child.yml")
    replies = []
    run.receive(lambda: replies.append(daemon.control.follow(child, wait=False)))
    base.unlink()
    assert [run.update() for _ in range(3)] == pytest.approx([0.15, 0.2, 0.1])
    assert "the file has _BASE_" in replies[0].notes[0]
    run.receive(lambda: lrctl("follow", write(MOLCRAFT), "--set", "scheduler=expmin", "--no-wait"))
    assert run.update() == pytest.approx(0.1 * 0.5**4)


def test_a_signal_line_follows_bases_from_the_followed_file(daemon, write):
    run = Trainer(steps_per_epoch=4)
    run.update()
    write(BASE, "base.yml")
    run.write(daemon.signal_file(), f"follow {write('_BASE_: [base.yml]', 'child.yml')}\n")
    assert [run.update() for _ in range(3)] == pytest.approx([0.15, 0.2, 0.1])
    assert "the file has _BASE_" in str(until(lambda: daemon.log("schedule_note")))
