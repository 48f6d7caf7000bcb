"""No unforced override takes a run above three times its peak."""

import pytest
from torch.optim import lr_scheduler

from lrd import Refused
from lrd.chain import Chain, Warmup
from support.daemon import lrctl
from support.trainer import Trainer


def test_three_times_the_peak_passes_and_more_needs_force(daemon):
    run = Trainer()
    run.update()
    for words in (
        ["set", "0.31"],
        ["scale", "3.1"],
        ["set", "1", "--over", "9999"],
        ["set", "1", "--at", "50"],
    ):
        result = lrctl(*words)
        assert result.returncode == 1
        assert "Nothing changed" in result.stderr
        assert "--force" in result.stderr
    assert run.update() == 0.1
    run.send(daemon.control.scale, 3)
    assert run.update() == 0.1 * 3
    with pytest.raises(Refused, match="6 times"):
        daemon.control.scale(2)
    run.send(daemon.control.set, 5, force=True)
    assert run.update() == 5


def test_a_missing_minus_sign_is_pointed_out(daemon):
    run = Trainer()
    run.update()
    with pytest.raises(Refused, match=r"100,000 times this run's peak \(1.00e-01\).*Did you mean 1e-4\?"):
        daemon.control.set("1e4")


@pytest.mark.parametrize(
    "options",
    [
        {"chain": Chain([Warmup(length=1000)], lr=1.0)},
        {"scheduler": lambda o: lr_scheduler.OneCycleLR(o, 1.0, total_steps=1000)},
        {"lr": 1.0, "scheduler": lambda o: lr_scheduler.LinearLR(o, 1e-6, total_iters=1000)},
    ],
)
def test_the_peak_of_a_run_that_is_still_warming_up_is_known(daemon, options):
    run = Trainer(**options)
    run.update()
    run.send(daemon.control.set, 3.0)
    assert run.update() == 3.0
    with pytest.raises(Refused):
        daemon.control.set(3.1)


def test_a_rate_seen_raises_the_peak_and_an_override_does_not(daemon):
    run = Trainer()
    run.update()
    run.optimizer.param_groups[0]["lr"] = 1.0
    run.update()
    run.optimizer.param_groups[0]["lr"] = 0.1
    run.send(daemon.control.set, 3.0)  # before the trainer's next routine report
    assert run.update(2) == 3.0
    with pytest.raises(Refused):
        daemon.control.set(4.0)


def test_the_guard_ends_a_scale_when_the_window_beneath_it_ends(daemon):
    run = Trainer()
    run.update()
    run.send(daemon.control.set, 1e-4, duration=400)
    run.update()
    run.send(daemon.control.scale, 1000)
    run.update(402)
    assert run.rates[2:] == [1e-4 * 1000] * 399 + [0.1] * 3
    status = daemon.control.status()
    assert status.overrides == []
    assert "ended by the guard at step 401" in status.problems[0]


def test_the_guard_ends_a_scale_when_the_set_beneath_it_is_cleared(daemon):
    run = Trainer()
    run.update()
    low = run.send(daemon.control.set, 1e-4)
    run.update()
    run.send(daemon.control.scale, 100)
    run.update()
    assert daemon.control.clear(low.id, dry_run=True).lr == 0.1
    reply = run.during(lambda: daemon.control.clear(low.id))
    assert set(run.rates) == {0.1, 1e-4, 1e-4 * 100}
    assert reply.lr == 0.1
    assert "guard" in reply.notes[0]


def test_max_lr_clamps_even_a_forced_override_and_the_reply_says_so(daemon):
    run = Trainer(lr=[0.05, 0.1], max_lr=0.2)
    run.update()
    reply = run.during(lambda: daemon.control.set(9, force=True))
    assert run.group_rates[-1] == [0.1, 0.2]
    assert (reply.lr, reply.notes) == (0.2, ("max_lr clamps the rate to 2.00e-01",))


def test_max_lr_leaves_a_group_alone_that_no_override_touches(daemon):
    run = Trainer(lr=[0.1, 0.04], max_lr=0.05)
    run.update()
    run.send(daemon.control.scale, 2, group=1)
    run.update()
    assert run.group_rates[-1] == [0.1, 0.05]


def test_not_even_force_makes_a_rate_infinite(daemon):
    run = Trainer()
    run.update()
    run.send(daemon.control.scale, 1e300, force=True)
    with pytest.raises(Refused, match="infinite"):
        daemon.control.scale(1e299, force=True)
