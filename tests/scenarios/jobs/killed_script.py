"""A real model under a ramp and a cooldown. Run as a script, it dies between two checkpoints."""

import os
import signal
import sys
from pathlib import Path

import torch

from lrd import Control
from lrd_client import attach
from support.trainer import receive


def train(checkpoint, dies_at=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
    parts, rates, data = [model, optimizer, scheduler], [], torch.randn(50, 8, 4)
    with attach(optimizer, run=checkpoint.name) as hook, Control(checkpoint.name) as control:
        if checkpoint.exists():
            rates, states = torch.load(checkpoint, weights_only=True)
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
        for step in range(len(rates), 50):
            if step == 5:
                receive(hook, lambda: control.scale(0.5, over=30, wait=False))
            if step == 20:
                receive(hook, lambda: control.cooldown(20, shape="sqrt", wait=False))
            if step == dies_at:
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            (model(data[step]) - 1).square().mean().backward()
            optimizer.step()
            scheduler.step()
            rates.append(hook.lr)
            if step == 25:
                torch.save([rates, [part.state_dict() for part in parts]], checkpoint)
    return {"rates": rates, "weights": [parameter.tolist() for parameter in model.parameters()]}


if __name__ == "__main__":
    train(Path(sys.argv[1]), dies_at=31)
