"""A loop that keeps its own scheduler: python plain_loop.py [STEPS]

Start `lrd` first. While this runs, try `lrctl status`, `lrctl set 1e-3` and `lrctl clear`.
"""

import sys
import time

import torch
from torch import nn

from lrd_client import attach

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000

model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

with attach(optimizer) as hook:
    for step in range(steps):
        x = torch.randn(64, 4)
        loss = nn.functional.mse_loss(model(x), x.sum(dim=1, keepdim=True).sin())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        scheduler.step()
        hook.record_loss(loss)
        if step % 100 == 0:
            print(f"step {step}  lr {hook.lr:.2e}  loss {loss.item():.4f}")
        time.sleep(0.02)  # leaves you time to steer
