"""Tiny real training runs, healthy and diverging, that the detector is measured on.

Each yields (loss, gradient norm) for every update. They take about a CPU minute for each seed.
"""

import math
from functools import cache, partial
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, CONTEXT = 32, 16


@cache
def text():
    return torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(128, WIDTH), nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(WIDTH) for _ in range(3))
        self.qkv, self.out, self.head = (nn.Linear(WIDTH, size) for size in (3 * WIDTH, WIDTH, 128))
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, tokens):
        x = self.embed(tokens) + self.place
        heads = self.qkv(self.norm1(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return self.head(self.norm3(x + self.mlp(self.norm2(x))))


def mlp(*sizes):
    layers = [part for pair in zip(sizes, sizes[1:]) for part in (nn.Linear(*pair), nn.SiLU())]  # noqa: B905, RUF007
    return nn.Sequential(*layers[:-1])


def adam(model):
    return torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), weight_decay=0, fused=True)


def update(optimizer, loss, lr, clip=1.0):
    (group,) = optimizer.param_groups
    optimizer.zero_grad()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(group["params"], clip, foreach=True)
    group["lr"] = lr
    optimizer.step()
    return loss.item(), norm.item()


def language(rate, steps=1500, batch=16, model=None, characters=None, damage_at=None):
    model = model or Transformer()
    optimizer, data = adam(model), text()[:characters]
    for step in range(steps):
        if step == damage_at:
            model.mlp[2].weight.data[0, 0] = 3e4
        tokens = data[torch.randint(len(data) - CONTEXT - 1, (batch, 1)) + torch.arange(CONTEXT + 1)]
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        yield update(optimizer, loss, rate(step))


def fine_tuning():
    model = Transformer()
    list(language(lambda _: 1e-2, 400, model=model))
    return language(lambda _: 1e-3, batch=1, model=model, characters=3000)


def classifier(rate, steps=3000, batch=32, examples=512, sgd=False):
    """It can learn its few examples by heart, so its loss falls towards 0."""
    inputs = torch.randn(examples, 16)
    labels = mlp(16, 32, 10)(inputs * 8).argmax(1)
    model = mlp(16, 64, 64, 10)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9) if sgd else adam(model)
    for step in range(steps):
        rows = torch.randint(examples, (batch,))
        yield update(optimizer, F.cross_entropy(model(inputs[rows]), labels[rows]), rate(step), math.inf)


def ring(count):
    angle = torch.randint(8, (count, 1)) * math.pi / 4
    return 2 * torch.cat([angle.cos(), angle.sin()], 1) + 0.05 * torch.randn(count, 2)


def diffusion():
    optimizer = adam(model := mlp(3, 64, 64, 2))
    for _ in range(3000):
        level, noise = torch.rand(4, 1), torch.randn(4, 2)
        noisy = (1 - level).sqrt() * ring(4) + level.sqrt() * noise
        yield update(optimizer, F.mse_loss(model(torch.cat([noisy, level], 1)), noise), 2e-3)


def gan(side):
    maker, judge = mlp(4, 32, 32, 2), mlp(2, 32, 32, 1)
    makers, judges = (
        torch.optim.Adam(m.parameters(), betas=(0.5, 0.999), fused=True) for m in (maker, judge)
    )
    for _ in range(3000):
        fake = maker(torch.randn(64, 4))
        judged = (F.softplus(-judge(ring(64))) + F.softplus(judge(fake.detach()))).mean()
        both = (
            update(judges, judged, 2e-3, math.inf),
            update(makers, F.softplus(-judge(fake)).mean(), 1e-3, math.inf),
        )
        yield both[side]


def likelihood():
    """A Gaussian's negative log-likelihood: it goes below 0, and its norm grows as the variance shrinks."""
    optimizer = adam(model := mlp(1, 32, 32, 2))
    for _ in range(3000):
        x = torch.rand(64, 1) * 4
        mean, spread = model(x).chunk(2, 1)
        error = x.sin() + 0.02 * torch.randn(64, 1) - mean
        yield update(optimizer, (spread + (error / spread.exp()) ** 2 / 2).mean(), 2e-3)


def policy():
    """REINFORCE with no baseline: the loss rises as rewards come, and falls as the policy gets sure."""
    optimizer = adam(model := mlp(8, 32, 8))
    for _ in range(3000):
        states = torch.randn(32, 8)
        choices = torch.distributions.Categorical(logits=model(states))
        actions = choices.sample()
        rewards = 10.0 * (actions == states.argmax(1))
        yield update(optimizer, -(choices.log_prob(actions) * rewards).mean(), 5e-4)


def restarts(peak, period):
    return lambda step: peak * (1 + math.cos(math.pi * (step % period) / period)) / 2


def jump(rate, factor, at=700):
    return lambda step: rate * (factor if step >= at else 1)


HEALTHY = {
    "language": partial(language, lambda step: 1e-2 * min(1, step / 100)),
    "batches of one": partial(language, lambda _: 3e-3, batch=1),
    "fine-tuning": fine_tuning,
    "warm restarts": partial(language, restarts(2e-2, 400)),
    "early explosion": partial(language, lambda step: 1.0 if step < 15 else 1e-2),
    "one weight at 3e4, which heals": partial(language, lambda _: 1e-2, 1100, damage_at=700),
    "towards 0": partial(classifier, lambda _: 3e-3),
    "towards 0, batches of two": partial(classifier, lambda _: 2e-3, 6000, batch=2, examples=128),
    "SGD with warm restarts": partial(classifier, restarts(0.15, 700), examples=4096, sgd=True),
    "diffusion": diffusion,
    "GAN, discriminator": partial(gan, 0),
    "GAN, generator": partial(gan, 1),
    "negative": likelihood,
    "policy gradient": policy,
}
# name -> the step at which the trouble is brought on, and the run
DIVERGING = {
    "rate 100 times higher": (700, partial(language, jump(1e-2, 100), 1100)),
    "rate 30 times higher": (700, partial(language, jump(1e-2, 30), 1100)),
    "SGD to NaN": (700, partial(classifier, jump(0.05, 100), 1100, examples=4096, sgd=True)),
    "classifier, rate 100 times higher": (700, partial(classifier, jump(3e-3, 100), 1100)),
    "warm-up to 0.3": (0, partial(language, lambda step: 0.3 * step / 1500)),
    "warm-up to 1": (0, partial(language, lambda step: (step / 1500) ** 2)),
}


def train(run, seed=0):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    return list(run())
