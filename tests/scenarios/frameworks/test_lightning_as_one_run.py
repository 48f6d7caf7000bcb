"""One callback for a module with several optimizers."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor

from lrd.chain import Chain, Polynomial, Warmup
from lrd_client.lightning import LrdCallback
from scenarios.frameworks.lightning_rig import Recorder, fit
from scenarios.frameworks.rig import Meter, Net, send, state_of

pytestmark = [pytest.mark.trainers, pytest.mark.filterwarnings("ignore:::lightning")]


class Pair(lightning.LightningModule):
    """Optimizers at 0.025 and 0.1. `script` acts before a batch, and `skips` leave the second one out."""

    def __init__(self, script=None, skips=()):
        super().__init__()
        self.automatic_optimization = False
        self.nets, self.meters = torch.nn.ModuleList([Net(), Net()]), (Meter(), Meter())
        self.script, self.skips = script or {}, skips

    def training_step(self, batch, index):
        if action := self.script.pop(index, None):
            action(self.trainer.callbacks[0].hook)
        for net, optimizer in list(zip(self.nets, self.optimizers(), strict=True))[
            : 2 - (index in self.skips)
        ]:
            optimizer.zero_grad()
            self.manual_backward(net(**batch)["loss"])
            optimizer.step()

    def configure_optimizers(self):
        parts = zip(self.meters, self.nets, (0.025, 0.1), strict=True)
        return [meter.optimizer_for(net, lr) for meter, net, lr in parts]


def test_both_take_a_change_in_one_step_log_it_and_resume(daemon):
    module, logger = Pair({2: send(daemon.control.set, 0.02)}), Recorder()
    options = {"logger": logger, "log_every_n_steps": 1}
    trainer = fit(module, LrdCallback(run="pair"), LearningRateMonitor(), max_epochs=1, **options)
    trainer.save_checkpoint("pair.ckpt")
    slow, fast = (meter.rates for meter in module.meters)
    assert (slow, fast) == ([0.025, 0.025, 0.005, 0.005], [0.1, 0.1, 0.02, 0.02])
    assert logger.series("lrd/lr") == logger.series("lr-SGD-1/pg1") == list(enumerate(fast))
    assert logger.series("lr-SGD/pg2") == list(enumerate(module.meters[0].slow_rates))
    assert state_of(daemon, "pair") == "finished"

    module, callback = Pair({2: send(daemon.control.clear)}), LrdCallback(run="pair")
    fit(module, callback, max_epochs=2, ckpt_path="pair.ckpt")
    assert [meter.rates for meter in module.meters] == [slow[::-1], fast[::-1]]
    assert callback.hook.step_count == 8


def test_a_chains_lengths_count_steps_of_the_run_also_where_one_optimizer_sits_out():
    module, chain = Pair(skips=[1]), Chain([Warmup("1ep"), Polynomial(start="1ep")])
    fit(module, LrdCallback(chain, steps_per_epoch=4, total_steps=8), max_epochs=2)
    factors = [0, 0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25]
    assert module.meters[0].rates == pytest.approx([0.025 * factor for factor in factors])
    assert module.meters[1].rates == pytest.approx([0.1 * factors[step] for step in (0, 2, 3, 4, 6, 7)])


def test_a_checkpoint_without_lrd_resumes_at_the_runs_step_and_not_at_lightnings():
    fit(Pair(), max_epochs=1).save_checkpoint("plain.ckpt")
    module = Pair()
    trainer = fit(module, LrdCallback(Chain([Warmup(10)])), max_epochs=2, ckpt_path="plain.ckpt")
    assert trainer.global_step == 16
    assert module.meters[1].rates == pytest.approx([0.04, 0.05, 0.06, 0.07])
