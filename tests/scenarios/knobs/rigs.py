"""Runs whose weights show their knobs, and an operator who acts between two updates."""

import time
from itertools import count
from types import SimpleNamespace

import torch

from lrd import protocol
from lrd.daemon.core import views
from lrd_client import attach
from support.trainer import Trainer, weight

UNTOUCHED = {"lr": 0.5, "decays": [0.1, 0.0, 0.05], "aux": 1.0, "depth": 4, "noisy": False}


class Probed(Trainer):
    """SGD in float64, with three groups and three declared knobs. `seen` has what each update used."""

    def __init__(self, declare=True, decays=(0.1, 0.0, 0.05), **options):
        self.probes = {name: weight() for name in ("lr", "aux", "depth", "noisy")}
        self.decayed = [weight() for _ in decays]
        groups = [{"params": [w], "weight_decay": d} for w, d in zip(self.decayed, decays, strict=True)]
        groups[0]["params"] += self.probes.values()
        groups[-1]["name"] = "head"
        self.optimizer, self.scheduler = torch.optim.SGD(groups, lr=0.5), None
        self.hook = attach(self.optimizer, **({"run": "train"} | options))
        self.knobs, self.seen = {}, {}
        if declare:
            self.declare()

    def declare(self, most=50):
        self.knobs = {
            "aux": self.hook.knob("aux", 1.0, min=0, max=most),
            "depth": self.hook.knob("depth", 4, min=1),
            "noisy": self.hook.knob("noisy", False),
        }

    def update(self, times=1):
        for _ in range(times):
            for probe in self.decayed:
                probe.detach().fill_(1)
                probe.grad = torch.zeros_like(probe)
            for name, probe in self.probes.items():
                probe.detach().zero_()
                probe.grad = torch.full_like(probe, self.knobs[name].value if name in self.knobs else 1)
            self.optimizer.step()
            lr = -self.probes["lr"].item()
            seen = {name: round(-probe.item() / lr, 10) for name, probe in self.probes.items()}
            seen |= {"lr": lr, "decays": [round((1 - probe.item()) / lr, 10) for probe in self.decayed]}
            self.seen[self.hook.step_count - 1] = seen
        return seen

    def series(self, name, times):
        """That value in each of the next updates. `decay` is the first group's."""
        updates = [self.update() for _ in range(times)]
        return [seen["decays"][0] if name == "decay" else seen[name] for seen in updates]


class Operator:
    """Sends requests to a wired daemon. `for_` is the protocol's `for`."""

    def __init__(self, wired):
        self.wired, self._numbers = wired, count()

    def send(self, op, **fields):
        fields = {name.rstrip("_"): value for name, value in fields.items()}
        self.last = {"op": op, "id": f"request {next(self._numbers)}", "wait": False, **fields}
        return self.outcome()

    def set(self, **knobs):
        return self.send("set_knobs", knobs=knobs)

    def outcome(self, request=None):
        """A request that is sent again gets its present answer."""
        return self.wired.ask(**(request or self.last))

    def write(self, content):
        (self.wired.folder / "train.lr").write_text(content)
        self.scan()

    def scan(self):
        self.wired.connection.wake()
        self.wired.scan()

    def status(self):
        self.wired.connection.wake()
        return views.status(self.wired.registry.by_name("train"), [], time.time())

    def export(self, path):
        path.write_bytes(protocol.encode(self.wired.ask(op="export", run="train")))
        return path


class Model:
    """A small network whose loss has a declared knob, trained on seeded batches."""

    def __init__(self, make, scheduler=None, *, attached=True, seed=0, **options):
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(*(torch.nn.Linear(n, m, bias=False) for n, m in ((4, 6), (6, 2))))
        self.optimizer = make(self.net.parameters())
        self.scheduler = scheduler and scheduler(self.optimizer)
        self.step, self.seed, self.aux, self.hook = 0, seed, SimpleNamespace(value=1.0), None
        if attached:
            self.hook = attach(self.optimizer, **({"run": "train"} | options))
            self.aux = self.hook.knob("aux", 1.0, min=0)

    @property
    def weights(self):
        return [parameter.tolist() for parameter in self.net.parameters()]

    @property
    def parts(self):
        return [part for part in (self.net, self.optimizer, self.scheduler) if part is not None]

    def update(self, times=1, **by_hand):
        """`by_hand` holds knobs that are written into the groups for these updates alone."""
        for _ in range(times):
            own = [dict(group) for group in self.optimizer.param_groups]
            self._write(by_hand)
            self.optimizer.step(self._closure)
            for group, values in zip(self.optimizer.param_groups, own if by_hand else (), strict=False):
                group.update(values)
            if self.scheduler is not None:
                self.scheduler.step()
            self.step += 1

    def _write(self, knobs):
        if self.hook is None:
            self.aux.value = knobs.get("aux", 1.0)
        for group in self.optimizer.param_groups:
            group.update({name: value for name, value in knobs.items() if name in group})
            if "betas" in group and knobs:
                group["betas"] = tuple(knobs.get(f"beta{n}", b) for n, b in enumerate(group["betas"], 1))

    def _closure(self):
        self.optimizer.zero_grad()
        batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(self.seed + self.step))
        output = self.net(batch)
        loss = (output - batch[:, :2].sin()).square().mean() + self.aux.value * output.abs().mean()
        loss.backward()
        if isinstance(self.optimizer, torch.optim.SparseAdam):
            for parameter in self.net.parameters():
                parameter.grad = parameter.grad.to_sparse()
        return loss


def one_cycle(optimizer, total_steps=1000):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=total_steps)
