"""Find a rate for a small classifier, then train with it: python find_rate.py [GRAPH.png]"""

import math
import sys

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lrd.chain import Chain, MultiStep, Warmup
from lrd_client import EMA, attach, build_optimizer, find_lr

ARMS = 3
EPOCHS = 20


def spirals(count: int) -> tuple[Tensor, Tensor]:
    """Points on interleaved spiral arms, and the arm that each is on."""
    arm = torch.randint(ARMS, (count,))
    radius = 0.1 + torch.rand(count)
    angle = 2 * math.pi * (arm / ARMS + radius) + 0.25 * torch.randn(count)
    return 2 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), arm


torch.manual_seed(0)
loader = DataLoader(TensorDataset(*spirals(2560)), batch_size=128, shuffle=True)
model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, ARMS))
optimizer = build_optimizer(model, {"name": "AdamW", "weight_decay": 0.01, "exempt_bias_and_norm": True})
chain = Chain([Warmup(length="1ep"), MultiStep(milestones=["15ep"], gamma=0.1)])
hook = attach(optimizer, chain, steps_per_epoch=len(loader))
ema = EMA(model, decay=0.95, optimizer=optimizer)


def train_step(batch: list[Tensor]) -> Tensor:
    points, arms = batch
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(points), arms)
    torch.autograd.backward(loss)
    optimizer.step()
    return loss


graph = sys.argv[1] if len(sys.argv) > 1 else None
result = find_lr(model, optimizer, loader, train_step, start=1e-5, end=100, beta=0.9, plot=graph)
if result.lr is None:
    sys.exit(result.reason)
print(f"peak rate: {result.lr:.2e}")

for _ in range(EPOCHS):
    for batch in loader:
        train_step(batch)

points, arms = spirals(1000)
with ema.applied(), torch.no_grad():
    accuracy = (model(points).argmax(dim=1) == arms).float().mean()
print(f"accuracy on new points after {hook.step_count} updates: {accuracy:.1%}")
