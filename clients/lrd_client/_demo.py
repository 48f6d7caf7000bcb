"""The trainer behind `lrctl demo`: a small network learns the next character of Python's language reference.

Its argument is a schedule file. Each line on stdin is a step to hurry to, and is answered with the step
reached. In between it trains slowly, so that a command lands near the same step on any machine.
"""

import os
import select
import sys
from pydoc_data.topics import topics

import torch
from torch import nn

from lrd_client import attach

_CHARACTERS, _CONTEXT, _EMBEDDING, _HIDDEN, _BATCH = 128, 6, 16, 256, 128
_IDLE_SECONDS = 0.05


def main(schedule: str) -> None:
    # torch asks CUDA questions even for a model on the CPU, and the driver then writes ~/.nv.
    os.environ.update(CUDA_VISIBLE_DEVICES="", CUDA_CACHE_DISABLE="1")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    windows = torch.tensor(list(text)).unfold(0, _CONTEXT + 1, 1)
    norm = nn.LayerNorm(_HIDDEN, elementwise_affine=False)
    model = nn.Sequential(
        nn.Embedding(_CHARACTERS, _EMBEDDING),
        nn.Flatten(),
        nn.Linear(_CONTEXT * _EMBEDDING, _HIDDEN),
        norm,
        nn.GELU(),
        norm,
        nn.Linear(_HIDDEN, _CHARACTERS),
    )
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)

    with attach(optimizer, schedule, run="demo") as hook:

        def update() -> None:
            batch = windows[torch.randint(len(windows), (_BATCH,))]
            loss = nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            hook.record_loss(loss)
            optimizer.step()

        while line := sys.stdin.readline():
            while hook.step_count < int(line):
                update()
            print(hook.step_count, flush=True)
            while not select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]:
                update()


if __name__ == "__main__":
    main(sys.argv[1])
