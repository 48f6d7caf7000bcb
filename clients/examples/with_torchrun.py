"""Two ranks that share one rate: torchrun --nproc-per-node 2 with_torchrun.py [STEPS]

Start `lrd` first. While this runs, try `lrctl status`, `lrctl scale 0.5` and `lrctl clear`.
"""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn

from lrd.chain import Chain, Cosine, Warmup
from lrd_client import attach

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

# Every rank attaches. Rank 0 talks to the daemon.
with attach(optimizer, Chain([Warmup(length="5%"), Cosine(end="100%")]), total_steps=steps) as hook:
    for step in range(steps):
        x = torch.randn(64, 4)
        loss = nn.functional.mse_loss(model(x), x.sum(dim=1, keepdim=True).sin())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        hook.record_loss(loss)
        if step % 100 == 0:
            print(f"rank {dist.get_rank()}  step {step}  lr {hook.lr:.2e}  loss {loss.item():.4f}")
        time.sleep(0.02)  # leaves you time to steer

dist.destroy_process_group()
