"""Both callbacks under the real DeepSpeed: `torchrun deepspeed_script.py CASE...`."""

import json
import os
import sys
from functools import partial
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import lightning
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from lightning.pytorch.callbacks import LambdaCallback, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from lrd import Control, Refused
from lrd.chain import Chain, Exponential
from lrd_client import EMA, find_lr
from lrd_client.lightning import LrdCallback as ForLightning
from lrd_client.transformers import LrdCallback as ForTransformers
from scenarios.frameworks.lightning_rig import Recorder, fit
from scenarios.frameworks.rig import send
from scenarios.frameworks.transformers_rig import Reporter
from scenarios.optimizers.deepspeed_script import PEAK, Net, config, sgd

SET_AT, SCALE_AT, SAVED_AT, END = 50, 53, 56, 108  # ranks take up a change within 48 updates
FROM_THE_CONFIG = {
    "optimizer": {"type": "SGD", "params": {"lr": PEAK}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": PEAK, "warmup_max_lr": PEAK}},
}


class Operator:
    """Reads each update's rates from the weights. It sends its commands after the first of a training."""

    def __init__(self, name, callback, net):
        self.name, self.callback, self.net, self.rates = name, callback, net, []

    def begin(self):
        self.weights, self.step = self._read(), self.callback.hook.step_count

    def look(self):
        hook = self.callback.hook
        if hook.step_count == self.step:
            return
        before, self.weights, self.step = self.weights, self._read(), hook.step_count
        self.rates.append([old - new for old, new in zip(before, self.weights, strict=True)])
        if torch.distributed.get_rank() == 0 and len(self.rates) == 1:
            with Control() as control:
                first = [send(control.set, PEAK / 2, at=SET_AT), send(control.scale, 0.5, at=SCALE_AT)]
                for action in first if self.step == 1 else [send(control.clear)]:
                    action(hook)

    def _read(self):
        read = deepspeed.utils.safe_get_full_fp32_param
        return [(p if read(p) is None else read(p))[0].item() for p in (self.net.fast, self.net.slow)]


class OnTheCpu(DeepSpeedStrategy):
    """Lightning's own refuses any device but a GPU."""

    setup_environment = DDPStrategy.setup_environment

    root_device = torch.device("cpu", 0)  # DeepSpeed needs an index

    def setup_distributed(self):
        self.set_world_ranks()


class Module(lightning.LightningModule):
    def __init__(self, chained):
        super().__init__()
        self.net, self.chained = Net(), chained

    def training_step(self, batch):
        return self.net(2.0)  # Lightning and DeepSpeed each divide it by the accumulation

    def configure_optimizers(self):
        optimizer = sgd(self.net)
        if self.chained:
            return optimizer
        return [optimizer], [{"scheduler": falling(optimizer), "interval": "step"}]


def falling(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / END)


def with_lightning(name, stage, chain, resume):
    module, callback, logger = Module(chain), ForLightning(chain, run=name), Recorder()
    operator = Operator(name, callback, module.net)
    settings = config(stage)
    del settings["gradient_accumulation_steps"]  # Lightning wants it as its own argument
    watcher = LambdaCallback(
        on_train_start=lambda *_: operator.begin(), on_train_batch_end=lambda *_: operator.look()
    )
    saver = ModelCheckpoint(name, "{step}", save_top_k=-1, every_n_train_steps=SAVED_AT)
    fit(
        module,
        *(callback, watcher, saver, LearningRateMonitor("step")),
        batches=4 * SAVED_AT,
        ckpt_path=f"{name}/step={SAVED_AT}.ckpt" if resume else None,
        max_steps=END if resume else SAVED_AT,
        accumulate_grad_batches=2,
        strategy=OnTheCpu(config=settings),
        devices=2,
        logger=logger,
        log_every_n_steps=1,
        enable_checkpointing=True,
    )
    logs = [[rate for _, rate in logger.series(series)] for series in ("lrd/lr", "lr-SGD/pg1")]
    return operator.rates, logs


class Model(Net):
    def forward(self, x, labels=None):
        return {"loss": super().forward(1.0)}


class Watcher(transformers.TrainerCallback):
    def __init__(self, operator, stop):
        self.operator, self.stop = operator, stop

    def on_train_begin(self, *_, **__):
        self.operator.begin()

    def on_step_end(self, args, state, control, **_):
        self.operator.look()
        control.should_training_stop = state.global_step == self.stop


def with_transformers(name, stage, chain, resume):
    configured = name.endswith("config")
    AcceleratorState._reset_state()  # a process may have only one Accelerator with a plugin
    arguments = transformers.TrainingArguments(
        name,
        deepspeed=config(stage, 2, **(FROM_THE_CONFIG if configured else {})),
        learning_rate=PEAK,
        use_cpu=False,
        ddp_backend="gloo",
        max_steps=END,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_grad_norm=0,
        logging_steps=1,
        save_steps=SAVED_AT,
        disable_tqdm=True,
        report_to=[],
    )
    model, callback, reporter = Model(), ForTransformers(chain, run=name), Reporter()
    operator = Operator(name, callback, model)

    class Trainer(transformers.Trainer):
        def create_optimizer(self, *_):
            self.optimizer = sgd(model)
            return self.optimizer

    callbacks = [reporter, callback, Watcher(operator, END if resume else SAVED_AT)]
    kind = transformers.Trainer if configured else Trainer
    trainer = kind(model, arguments, train_dataset=[{"x": 0.0}] * 8, callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(f"{name}/checkpoint-{SAVED_AT}" if resume else None)
    return operator.rates, [reporter.rates]


def aids(stage):
    """How many updates an EMA makes in three of the engine's, and what it and the finder refuse."""
    net = Net()
    engine = deepspeed.initialize(model=net, optimizer=sgd(net), config=config(stage, 2))[0]
    with pytest.raises(Refused, match=r"before deepspeed\.initialize"):
        find_lr(net, engine, [1.0], print, process_group=False)
    try:
        ema = EMA(net, 0.0, optimizer=engine)
    except Refused as refusal:
        return refusal.cause
    for _ in range(6):
        engine.backward(engine(1.0))
        engine.step()
    state = ema.state_dict()
    return [state["updates"], *(average[0].item() for average in state["averages"].values())]


def steer(name):
    framework, stage, *chained = name.split("-")
    if framework == "aids":
        return aids(int(stage))
    train = partial(globals()[f"with_{framework}"], name, int(stage))
    chain = Chain([Exponential(gamma=0.99)]) if chained == ["chain"] else None
    (rates, logs), (later_rates, later_logs) = train(chain, resume=False), train(chain, resume=True)
    return {"rates": rates + later_rates, "logs": [a + b for a, b in zip(logs, later_logs, strict=True)]}


if __name__ == "__main__":
    deepspeed.init_distributed("gloo")
    for case in sys.argv[1:]:
        Path(f"{case}.{torch.distributed.get_rank()}").write_text(json.dumps(steer(case)))
    torch.distributed.destroy_process_group()
