import pytest
import torch

from scenarios.frameworks.accelerate_rig import Run
from scenarios.frameworks.rig import messages, send

pytestmark = pytest.mark.trainers


@pytest.mark.parametrize("order", ["before", "after"])
def test_an_override_holds_and_the_step_counts_updates(daemon, caplog, order):
    run = Run(order, {3: send(daemon.control.set, 1e-4, duration=4)})
    plain = Run("never").update(12)
    assert run.update(12) == plain[:3] + [1e-4] * 4 + plain[7:]
    assert run.hook.step_count == 12
    assert not messages(caplog)


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_resumed_run_equals_its_twin_with_the_daemon_and_without(daemon, tmp_path, caplog, order):
    twin = Run(order, {2: send(daemon.control.scale, 0.5, over=8)})
    twin.update(5)
    twin.accelerator.save_state(tmp_path / "state")
    assert twin.update(7)[-1] == Run("never").update(12)[-1] / 2
    twin.hook.close()
    for _ in "with the daemon", "without":
        run = Run(order)
        run.accelerator.load_state(tmp_path / "state")
        assert run.update(7) == twin.meter.rates[5:]
        assert torch.equal(run.net.weight, twin.net.weight)
        run.hook.close()
        daemon.stop()
    assert not messages(caplog)
