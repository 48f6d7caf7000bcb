"""A tiny MLP's whole loop, with a daemon, an override and `record`, in wall time."""

import statistics

import torch
from measuring import FAR, chain, interleaved, private_daemon, sequential, show, timed

from lrd_client import attach


def loop(daemon, name, *, scheduled, hooked):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
    optimizer, inputs, targets = (
        torch.optim.SGD(model.parameters(), 0.01),
        torch.randn(32, 16),
        torch.randn(32, 1),
    )
    scheduler = sequential(optimizer, FAR) if scheduled else None
    daemon.signal_file(name).write_text("scale 0.5\n")
    hook = attach(optimizer, None if scheduled else chain(FAR), run=name) if hooked else None

    def update():
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
        if hook is not None:
            hook.record(loss=loss)

    return timed(update, 100)


def main():
    with private_daemon() as daemon:
        times = interleaved(
            301,
            plain=loop(daemon, "plain", scheduled=True, hooked=False),
            twin=loop(daemon, "twin", scheduled=True, hooked=False),
            chained=loop(daemon, "chained", scheduled=False, hooked=True),
            kept=loop(daemon, "kept", scheduled=True, hooked=True),
        )
        assert [len(daemon.control.status(run).overrides) for run in ("chained", "kept")] == [1, 1]
    for what, side, limit in [
        ("a chain in place of the scheduler", "chained", 1.03),
        ("the scheduler kept, and the hook on top", "kept", 1.03),
        ("no lrd on either side, which shows the noise", "twin", None),
    ]:
        ratio = statistics.median(
            ours / plain for ours, plain in zip(times[side], times["plain"], strict=True)
        )
        show(what, statistics.median(times[side]), statistics.median(times["plain"]), limit, ratio=ratio)
