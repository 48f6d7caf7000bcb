from transformers import Trainer, TrainerCallback, TrainingArguments

from scenarios.frameworks.rig import Meter, Net, data


class Reporter(TrainerCallback):
    """It runs before LrdCallback, as TensorBoard's and W&B's reporters do."""

    def __init__(self):
        self.rates = []

    def on_log(self, args, state, control, logs, **_):
        if "learning_rate" in logs:
            self.rates.append(logs["learning_rate"])


class Evaluated(Net):
    def forward(self, x, labels=None):
        return super().forward(x) | {"logits": x}


class Run:
    def __init__(self, *callbacks, script=None, lr=0.1, examples=4, eval_dataset=None, **options):
        self.net, self.meter, self.reporter = Evaluated(), Meter(script), Reporter()
        defaults = {
            "use_cpu": True,
            "num_train_epochs": 3,
            "per_device_train_batch_size": 1,
            "max_grad_norm": 0,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
            "report_to": [],
        }
        self.trainer = Trainer(
            self.net,
            TrainingArguments("out", **(defaults | options)),
            train_dataset=data(examples),
            eval_dataset=eval_dataset or data(1),
            compute_metrics=lambda predictions: {"flat": 1.0, "word": "fine"},
            optimizers=(self.meter.optimizer_for(self.net, lr), None),
            callbacks=[self.reporter, *callbacks],
        )

    def train(self, step=None):
        self.trainer.train(resume_from_checkpoint=step and f"out/checkpoint-{step}")
        return self.meter.rates
