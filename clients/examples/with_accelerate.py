"""Accelerate with gradient accumulation: python with_accelerate.py [STEPS], or through `accelerate launch`

Start `lrd` first. While this runs, try `lrctl status`, `lrctl set 1e-3` and `lrctl clear`.
"""

import sys
import time

import torch
from accelerate import Accelerator  # type: ignore[import-untyped]
from torch import nn

from lrd_client import attach

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000

accelerator = Accelerator(gradient_accumulation_steps=4)
model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))

with attach(optimizer) as hook:
    while hook.step_count < steps:  # it counts updates, not batches
        with accelerator.accumulate(model):
            x = torch.randn(16, 4, device=accelerator.device)
            loss = nn.functional.mse_loss(model(x), x.sum(dim=1, keepdim=True).sin())
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        hook.record_loss(loss)
        if accelerator.sync_gradients and hook.step_count % 100 == 0:
            accelerator.print(f"step {hook.step_count}  lr {hook.lr:.2e}  loss {loss.item():.4f}")
        time.sleep(0.005)  # leaves you time to steer

accelerator.end_training()
