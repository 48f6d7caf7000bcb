"""EMA.update() against torch's AveragedModel on the same model: python tests/benchmarks/ema.py

Rounds are interleaved and timed in CPU time on one thread, so that other load hits both sides alike.
Exits 1 if a case takes more than 1.1 times as long as torch, or 1.3 times in bfloat16.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from lrd_client import EMA

DECAY = 0.999
ROUNDS = 31
CALLS = 5
LIMITS = {torch.float32: 1.1, torch.bfloat16: 1.3}  # torch's bfloat16 average is less work, and loses updates


def transformer() -> nn.Module:
    return nn.Sequential(*(nn.TransformerEncoderLayer(512, 8) for _ in range(8)))


def convolutions(channels: int, blocks: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Sequential(nn.Conv2d(channels, channels, 3), nn.BatchNorm2d(channels)) for _ in range(blocks))
    )


def milliseconds(update: Callable[[], None]) -> float:
    began = time.process_time()
    for _ in range(CALLS):
        update()
    return (time.process_time() - began) / CALLS * 1000


def compare(model: nn.Module) -> tuple[float, float]:
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    times: dict[Callable[[], None], list[float]] = {
        EMA(model, DECAY).update: [],
        partial(averaged.update_parameters, model): [],
    }
    for update in times:
        milliseconds(update)  # the first update only copies
    for round_number in range(ROUNDS):
        for update in reversed(times) if round_number % 2 else times:
            times[update].append(milliseconds(update))
    ours, theirs = map(statistics.median, times.values())
    return ours, theirs


def main() -> int:
    torch.set_num_threads(1)
    cases = {
        "transformer": transformer,
        "convolutions with BatchNorm": partial(convolutions, 128, 50),
        "many tiny tensors": partial(convolutions, 4, 200),
        "transformer in bfloat16": lambda: transformer().bfloat16(),
    }
    print(f"{'model':30}{'weights':>12}{'EMA':>11}{'torch':>11}{'ratio':>7}")
    too_slow = False
    for name, build in cases.items():
        model = build()
        ours, theirs = compare(model)
        weights = sum(weight.numel() for weight in model.parameters())
        print(f"{name:30}{weights:12,}{ours:8.2f} ms{theirs:8.2f} ms{ours / theirs:7.2f}")
        too_slow |= ours > LIMITS[next(model.parameters()).dtype] * theirs
    return int(too_slow)


if __name__ == "__main__":
    sys.exit(main())
