"""Training scripts that know nothing of lrd: `unedited.py FOLDER KIND...`.

Every gradient is 1, so each weight ends as minus the sum of its rates. With a checkpoint there, it resumes.
"""

import gc
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

LR, SAVED_AT, STEPS = 0.25, 3, 6


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fast, self.slow = (torch.nn.Parameter(torch.zeros(2)) for _ in range(2))

    def forward(self, batch=None, labels=None):
        return {"loss": self.fast.sum() + self.slow.sum()}


def sgds(net):
    return [torch.optim.SGD([net.fast], lr=LR), torch.optim.SGD([net.slow], lr=LR / 4)]


def one_sgd(net):
    return torch.optim.SGD([{"params": [net.fast]}, {"params": [net.slow], "lr": LR / 4}], lr=LR)


def plain(saved, steps):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model = torch.nn.parallel.DistributedDataParallel(net := Net())
    optimizers = sgds(net)

    def state():
        weights, first = get_state_dict(model, optimizers[0])
        return {"weights": weights, "first": first, "second": get_state_dict(model, optimizers[1])[1]}

    if saved.exists():
        dcp.load(loaded := state(), checkpoint_id=saved)
        for optimizer, key in zip(optimizers, ("first", "second"), strict=True):
            set_state_dict(
                model, optimizer, model_state_dict={**loaded["weights"]}, optim_state_dict=loaded[key]
            )
    for _ in range(steps - SAVED_AT, steps):
        model.zero_grad()
        model(torch.ones(1))["loss"].backward()
        for optimizer in optimizers:
            optimizer.step()
    dcp.save(state(), checkpoint_id=saved)
    return net


def deepspeed(saved, steps):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 64, "allgather_bucket_size": 64},
    }
    engine, *_ = deepspeed.initialize(model=(net := Net()), optimizer=one_sgd(net), config=config)
    if saved.exists():
        engine.load_checkpoint(saved)
    while engine.global_steps < steps:
        engine.backward(engine()["loss"])
        engine.step()
    engine.save_checkpoint(saved)
    return net


def transformers(saved, steps):
    from transformers import Trainer, TrainingArguments

    options = {"max_grad_norm": 0, "lr_scheduler_type": "constant", "use_cpu": True, "report_to": "none"}
    arguments = TrainingArguments(str(saved), max_steps=steps, save_steps=SAVED_AT, **options)
    examples = [{"batch": torch.ones(1), "labels": 0}] * 64
    trainer = Trainer(net := Net(), arguments, train_dataset=examples, optimizers=(one_sgd(net), None))
    trainer.train(resume_from_checkpoint=steps > SAVED_AT)
    return net


def lightning(saved, steps):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net()["loss"]

        def configure_optimizers(self):
            return one_sgd(self.net)

    trainer = lightning.Trainer(max_steps=steps, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(module := Module(), torch.ones(64, 1), ckpt_path=saved if saved.exists() else None)
    trainer.save_checkpoint(saved)
    return module.net


def accelerate(saved, steps):
    from accelerate import Accelerator

    accelerator, net = Accelerator(cpu=True), Net()
    model, *optimizers = accelerator.prepare(net, *sgds(net))
    if saved.exists():
        accelerator.load_state(saved)
    for _ in range(SAVED_AT):
        accelerator.backward(model()["loss"])
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    accelerator.save_state(saved)
    return net


def main(_, folder, kinds):
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    for kind in kinds:
        os.environ["LRD_RUN"] = f"job-{kind}"  # as --run would, had each kind its own process
        saved = folder / kind
        net = globals()[kind](saved, STEPS if saved.exists() else SAVED_AT)
        weights = [net.fast[0].item(), net.slow[0].item()]
        (folder / f"{kind}.{os.environ.get('RANK', 0)}.json").write_text(json.dumps(weights))
        gc.collect()  # so that the next kind finds no optimizer of this one


if __name__ == "__main__":
    if "--spawn" in sys.argv:
        torch.multiprocessing.spawn(main, (Path(sys.argv[1]), sys.argv[3:]))
    else:
        main(None, Path(sys.argv[1]), sys.argv[2:])
