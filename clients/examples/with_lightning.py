"""A Lightning run whose schedule is a chain: python with_lightning.py [STEPS]

Start `lrd` first. While this runs, try `lrctl status`, `lrctl scale 0.5` and `lrctl clear`.
"""

import sys
import time

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lrd.chain import Chain, Cosine, Warmup
from lrd_client.lightning import LrdCallback


class Regressor(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        loss = nn.functional.mse_loss(self.net(x), y)
        self.log("loss", loss, prog_bar=True)
        time.sleep(0.02)  # leaves you time to steer
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


x = torch.randn(64_000, 4)
loader = DataLoader(TensorDataset(x, x.sum(dim=1, keepdim=True).sin()), batch_size=64, shuffle=True)
trainer = lightning.Trainer(
    max_steps=int(sys.argv[1]) if len(sys.argv) > 1 else 10_000,
    callbacks=[LrdCallback(Chain([Warmup(length="5%"), Cosine(end="100%")]))],
    devices=1,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Regressor(), loader)
