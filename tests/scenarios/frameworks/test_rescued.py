"""`rescue=True` on both callbacks, with no other code."""

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from lrd import Refused
from lrd_client import lightning as for_lightning
from lrd_client import transformers as for_transformers
from scenarios.frameworks.lightning_rig import QUIET
from scenarios.frameworks.rig import messages
from support.patient import adamw, batch, network, same

pytestmark = [pytest.mark.trainers, pytest.mark.filterwarnings("ignore:::lightning", "ignore:'pin_memory'")]
STEPS, ACCUMULATED = 110, 2


class Net(nn.Module):
    """With `accidents`, the update at step 30 has a NaN batch, and a weight is damaged at step 70."""

    def __init__(self, accidents):
        super().__init__()
        self.layers, self.accidents, self.passes = network(), accidents, 0
        self.weights = {}  # by the number of updates made

    def forward(self, x):
        (inputs, targets), (step, part) = batch(self.passes), divmod(self.passes, ACCUMULATED)
        self.passes += 1
        self.weights.setdefault(step, [weight.detach().clone() for weight in self.parameters()])
        if self.accidents and (step, part) == (70, 0):
            self.layers[3].weight.data[0, 0] = 3e4
        spoil = torch.nan if self.accidents and (step, part) == (30, 0) else 1
        return {"loss": (self.layers(inputs * spoil) - targets).square().mean()}


class Module(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return self.net(batch)["loss"]

    def configure_optimizers(self):
        return adamw(self.parameters())


def under_lightning(net, **keywords):
    callbacks = [for_lightning.LrdCallback(**keywords)]
    options = {"max_steps": STEPS, "accumulate_grad_batches": ACCUMULATED, "gradient_clip_val": 1}
    lightning.Trainer(callbacks=callbacks, **QUIET, **options).fit(Module(net), DataLoader(range(1000)))
    return net


def under_transformers(net, **keywords):
    quiet = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "report_to": []}
    options = {"max_steps": STEPS, "gradient_accumulation_steps": ACCUMULATED, "learning_rate": 0.01}
    callbacks = [for_transformers.LrdCallback(**keywords)]
    arguments = TrainingArguments("out", **quiet, **options)
    Trainer(net, arguments, train_dataset=[{"x": 0}] * 10_000, callbacks=callbacks).train()
    return net


each_framework = pytest.mark.parametrize("train", [under_lightning, under_transformers])


@each_framework
def test_a_healthy_run_is_bit_identical(train):
    assert same(*(train(Net(accidents=False), rescue=rescue).state_dict() for rescue in (True, False)))


@each_framework
def test_a_nan_batch_is_skipped_and_damage_is_rewound(train, caplog):
    net = train(Net(accidents=True), rescue=True)
    assert same(net.weights[31], net.weights[30])
    assert same(net.weights[80], net.weights[50])
    assert not torch.equal(net.weights[STEPS - 1][0], net.weights[50][0])
    assert all(tensor.abs().max() < 1000 for tensor in net.state_dict().values())
    assert [text.split()[1] for text in messages(caplog)] == ["skipped", "rewound", "skipped"]


def test_lightning_refuses_to_rewind_a_whole_module_for_one_of_its_optimizers():
    module = Module(Net(accidents=False))
    module.automatic_optimization = False
    module.configure_optimizers = lambda: [adamw([weight]) for weight in module.parameters()]
    callback = for_lightning.LrdCallback(optimizer=0, rescue=True)
    with pytest.raises(Refused, match=r"rescue=Rescue\(part\)"):
        lightning.Trainer(callbacks=[callback], max_steps=1, **QUIET).fit(module, DataLoader(range(9)))
