import torch
from accelerate import Accelerator

from lrd_client import attach
from scenarios.frameworks.rig import Meter, Net


class Run:
    """Two batches make an update. `order` says whether lrd attaches before `prepare`, after it or never."""

    def __init__(self, order, script=None, run="acc"):
        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        self.net, self.meter = Net(), Meter(script)
        optimizer = self.meter.optimizer_for(self.net)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        if order == "before":
            self.hook = attach(optimizer, run=run)
        self.model, self.optimizer, self.scheduler = self.accelerator.prepare(self.net, optimizer, scheduler)
        if order == "after":
            self.hook = attach(self.optimizer, run=run)

    def update(self, times):
        for _ in range(2 * times):
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.model(3.0 + self.accelerator.process_index)["loss"])
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
        return self.meter.rates
