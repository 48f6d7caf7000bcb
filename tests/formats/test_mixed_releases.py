"""The release's real processes, steering and steered by today's."""

from support.trainer import Trainer
from support.waiting import until

OLD_TRAINER = """
from support.trainer import Trainer
from support.waiting import until

run = Trainer()
until(lambda: run.update() == 0.05, timeout=100)
"""


def test_a_released_lrctl_and_daemon_steer_todays_trainer(released, stopped_daemon):
    daemon = released.start_daemon(stopped_daemon)
    run = Trainer()
    run.update()
    assert run.during(released.python("-m", "lrd.ctl", "scale", "0.5").wait) == 0
    assert (run.update(), daemon.control.status().lr) == (0.05, 0.05)


def test_todays_daemon_steers_a_released_trainer(released, daemon):
    with released.python("-c", OLD_TRAINER) as trainer:
        until(daemon.control.runs, timeout=100)
        assert daemon.control.scale(0.5).outcome == "applied"
    assert trainer.returncode == 0
