"""The ranks' side of test_deepspeed.py: `torchrun deepspeed_script.py FOLDER`."""

import json
import os
import sys
import traceback
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState

from lrd import Control, Refused
from lrd.chain import Chain, Exponential
from lrd_client import Rescue, attach

PEAK, SLOW = 2.0**-4, 2.0**-2  # the second group's ratio


class Net(torch.nn.Module):
    """Every gradient is 1, so under SGD an update moves each weight by its group's rate."""

    def __init__(self):
        super().__init__()
        self.fast, self.slow = (torch.nn.Parameter(torch.zeros(4)) for _ in range(2))

    def forward(self, factor):
        return (self.fast.sum() + self.slow.sum()).float() * factor


def sgd(net):
    return torch.optim.SGD([{"params": [net.fast]}, {"params": [net.slow], "lr": PEAK * SLOW}], lr=PEAK)


def cosine(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 400)


def config(stage, accumulation=1, **more):
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 64, "allgather_bucket_size": 64}
        | ({"stage3_prefetch_bucket_size": 64} if stage == 3 else {}),
        **more,
    }


class Plain:
    def __init__(self, name, stage, accumulation=1, chain=None, way="engine", **more):
        self.net, self.accumulation, self.manual = Net(), accumulation, way == "manual"
        optimizer = sgd(self.net)
        if way == "before":
            self.hook = attach(optimizer, chain, run=name)
        self.engine, wrapped, _, _ = deepspeed.initialize(
            model=self.net,
            optimizer=optimizer,
            lr_scheduler=None if chain else cosine,
            config=config(stage, accumulation, **more),
        )
        if way != "before":
            given = {"engine": self.engine, "manual": wrapped, "after": optimizer}[way]
            self.hook = attach(given, chain, run=name, manual=self.manual)
        self.save, self.load = self.engine.save_checkpoint, self.engine.load_checkpoint

    def train(self, factor):
        for _ in range(self.accumulation):
            self.engine.backward(self.engine(factor))
            self.manual and self.hook.before_step()
            self.engine.step()
            self.manual and self.hook.after_step()

    def weights(self):
        read = deepspeed.utils.safe_get_full_fp32_param
        return [(p if read(p) is None else read(p))[0].item() for p in (self.net.fast, self.net.slow)]

    def update(self, factor=1.0):
        before = self.weights()
        self.train(factor)
        return [old - new for old, new in zip(before, self.weights(), strict=True)]


class Accelerated(Plain):
    def __init__(self, name, way):
        AcceleratorState._reset_state()  # a process may have only one Accelerator with a plugin
        plugin = DeepSpeedPlugin(hf_ds_config=config(2, 2))
        self.accelerator = Accelerator(
            deepspeed_plugin=plugin, gradient_accumulation_steps=2, step_scheduler_with_optimizer=False
        )
        self.net = Net()
        optimizer = sgd(self.net)
        if way == "before":
            self.hook = attach(optimizer, run=name)
        self.model, self.optimizer, self.scheduler = self.accelerator.prepare(
            self.net, optimizer, cosine(optimizer)
        )
        if way == "after":
            self.hook = attach(self.optimizer, run=name)
        self.save, self.load = self.accelerator.save_state, self.accelerator.load_state

    def train(self, factor):
        for _ in range(2):
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.model(factor))
                self.optimizer.step()
        self.scheduler.step()


CASES = {
    "stage0": lambda name: Plain(name, 0, 2),
    "stage1": lambda name: Plain(name, 1),
    "stage2": lambda name: Plain(name, 2, 4),
    "stage3": lambda name: Plain(name, 3, 2),
    "chain": lambda name: Plain(name, 2, chain=Chain([Exponential(gamma=0.99)])),
    "bf16": lambda name: Plain(name, 1, bf16={"enabled": True}),
    "overflow": lambda name: Plain(name, 2, bf16={"enabled": True, "check_grad_overflow": True}),
    "before": lambda name: Plain(name, 2, way="before"),
    "before3": lambda name: Plain(name, 3, way="before"),
    "after": lambda name: Plain(name, 1, way="after"),
    "manual0": lambda name: Plain(name, 0, 4, way="manual"),
    "manual2": lambda name: Plain(name, 2, 4, way="manual"),
    "accelerate-before": lambda name: Accelerated(name, "before"),
    "accelerate-after": lambda name: Accelerated(name, "after"),
}


def steer(name):
    """Each update's rates, and the step at which each command was said to apply."""
    run, rates, applied = CASES[name](name), [], []

    def send(verb, *arguments):
        box = [None]
        while box[0] is None or box[0].outcome == "pending":
            if dist.get_rank() == 0:
                box[0] = getattr(Control(name), verb)(*arguments, wait=False, request_id=f"{name} {verb}")
            dist.broadcast_object_list(box)
            rates.append(run.update())
        applied.append(box[0].step)

    rates.append(run.update())
    send("set", PEAK / 2)
    skipped = run.update(float("inf")) if name == "overflow" else None
    send("scale", 0.5)
    run.save(folder := str(FOLDER / name))
    run.hook.close()
    run = CASES[name](name)
    run.load(folder)
    resumed_at = run.hook.step_count, len(rates)
    rates.append(run.update())
    send("clear")
    problems = Control(name).status().problems
    dist.barrier()
    run.hook.close()
    steps = run.hook.step_count
    return {
        "rates": rates,
        "applied": applied,
        "resumed_at": resumed_at,
        "steps": steps,
        "skipped": skipped,
        "problems": problems,
    }


def refusals_of_rescue():
    said = []
    for attaches_first in False, True:
        optimizer = sgd(net := Net())
        try:
            if attaches_first:
                attach(optimizer, run="rescue", rescue=Rescue(net))
            engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config(2))
            if not attaches_first:
                attach(engine, run="rescue", rescue=Rescue(engine))
        except Refused as refusal:
            said.append(str(refusal))
    return said


if __name__ == "__main__":
    deepspeed.init_distributed("gloo")
    FOLDER = Path(sys.argv[1])
    for case in sys.argv[2:] or CASES:
        try:
            result = steer(case)
        except Exception:
            result = {"error": traceback.format_exc()}
        (FOLDER / f"{case}.{dist.get_rank()}").write_text(json.dumps(result))
    (FOLDER / f"rescue.{dist.get_rank()}").write_text(json.dumps(refusals_of_rescue()))
    dist.destroy_process_group()
