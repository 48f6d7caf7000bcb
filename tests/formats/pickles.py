"""One of everything that a user can pickle."""

import pickle

import torch

import lrd
from lrd import chain as links
from lrd_client import EMA, KeyframeLR, attach, build_optimizer, find_lr

LINKS = [
    links.Constant(0.05),
    links.Warmup(length=4),
    links.MultiStep(milestones=[3], gamma=0.5),
    links.Polynomial(10),
    links.Exponential(gamma=0.5),
    links.Cosine(end="100%"),
    links.CosineRestarts(4),
    links.InverseSqrt(2),
    links.WarmupStableDecay(2, 4, 10),
    links.OneCycle(10),
    links.Keyframes([[0, 0.5], "cos", ["end", 0.1]], end=10),
    links.Plateau(patience=2),
    links.Torch("StepLR", [2]),
]
CHAINS = [links.Chain([link], lr=0.1, total_steps=10) for link in LINKS]


def model():
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    return layer


def answers(control):
    """What `Control` returns and raises, for a run that holds an override."""
    try:
        control.set(1e4)
    except lrd.Refused as error:
        refusal = error
    return {
        "reply": control.scale(0.5, dry_run=True),
        "status": control.status(),
        "runs": control.runs(),
        "history": control.history(),
        "refusal": refusal,
        "errors": [kind("a cause", "A remedy.") for kind in (lrd.LrdError, lrd.Refused, lrd.Unreachable)],
    }


def training_objects():
    from lrd_client import lightning, transformers

    layer = model()
    optimizer = build_optimizer(layer, {"name": "SGD", "lr": 0.5, "clip_norm": 1.0})

    def train_step(batch):
        optimizer.zero_grad()
        (loss := layer(batch).square().sum()).backward()
        optimizer.step()
        return loss

    found = find_lr(layer, optimizer, [torch.ones(1)], train_step, start=1e-3, steps=20)
    optimizer.param_groups[0]["lr"] = 0.125
    ema = EMA(layer, 0.5)
    with attach(optimizer, run="pickled") as hook:
        for _ in range(2):
            train_step(torch.ones(1))
            ema.update()
        attached = {"hook": pickle.dumps(hook), "optimizer": pickle.dumps(optimizer)}
    keyframes = KeyframeLR(torch.optim.SGD(model().parameters()), [[0, 0.5], ["end", 0.1]], end=4)
    callbacks = [module.LrdCallback(CHAINS[1], run="pickled") for module in (lightning, transformers)]
    others = {"found": found, "ema": ema, "ema_state": ema.state_dict(), "keyframes": keyframes}
    return attached | dumps(others | {"chains": CHAINS, "callbacks": callbacks})


def dumps(things):
    return {name: pickle.dumps(thing) for name, thing in things.items()}
