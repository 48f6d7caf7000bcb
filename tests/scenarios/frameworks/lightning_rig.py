import json
from pathlib import Path

import lightning
import torch
from lightning.pytorch.loggers import Logger
from torch.utils.data import DataLoader

from scenarios.frameworks.rig import Meter, Net, data

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Steps:
    """What a module does, apart from which of Lightning's two packages it belongs to."""

    def __init__(self, script=None, gamma=None):
        super().__init__()
        self.net, self.meter, self.gamma, self.lr = Net(), Meter(script), gamma, 0.1

    def training_step(self, batch, index):
        self.log("train_loss", 1.0, on_step=False, on_epoch=True, batch_size=1)
        return self.net(**batch)["loss"]

    def validation_step(self, batch, index):
        self.log("val_loss", 1.0, batch_size=1)

    def configure_optimizers(self):
        optimizer = self.meter.optimizer_for(self.net, self.lr)
        if self.gamma is None:
            return optimizer
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, self.gamma)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Module(Steps, lightning.LightningModule):
    pass


class Spawned(Module):
    def on_train_end(self):
        Path(f"{self.global_rank}.json").write_text(json.dumps([self.meter.rates, self.net.weight.item()]))


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows += [(name, step, value) for name, value in metrics.items()]

    def series(self, wanted):
        return [(step, value) for name, step, value in self.rows if name == wanted]


def fit(module, *callbacks, batches=4, validate=False, ckpt_path=None, **options):
    trainer = lightning.Trainer(callbacks=list(callbacks), **(QUIET | {"max_epochs": 3} | options))
    trainer.fit(
        module, DataLoader(data(batches)), DataLoader(data(1)) if validate else None, ckpt_path=ckpt_path
    )
    return trainer
