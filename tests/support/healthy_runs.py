"""Tiny real runs that are healthy, though their losses or weights may not look it.

Each takes `guard`, calls it with its model and optimizers, and gets the function that records a loss. It
returns how badly the trained model does on unseen data: a positive number, and lower is better.
"""

import copy
import logging
import math
import re
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, disable_fake_quant, enable_fake_quant
from torch.nn import functional as F
from torch.nn.utils import prune

from lrd_client import Rescue, attach


def mlp(*sizes):
    pairs = zip(sizes, sizes[1:])  # noqa: B905, RUF007
    return nn.Sequential(*[part for pair in pairs for part in (nn.Linear(*pair), nn.Tanh())][:-1])


def adam(model, rate=3e-3, **options):
    return torch.optim.AdamW(model.parameters(), rate, fused=True, **options)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


class Classes:
    """Eight classes, with labels that are a little noisy."""

    def __init__(self):
        self.truth = torch.randn(16, 8)

    def batch(self, size=64, noise=1.0):
        inputs = torch.randn(size, 16)
        return inputs, (inputs @ self.truth + noise * torch.randn(size, 8)).argmax(1)

    def loss(self, model, size=64, noise=1.0):
        inputs, labels = self.batch(size, noise)
        return F.cross_entropy(model(inputs), labels)

    def score(self, model):
        return self.loss(model.eval(), 8000).item()


def classifier(guard, before=lambda model, step: None, model=None, steps=600, size=64, rate=None):
    """`before` is what the script does to its model ahead of each step."""
    task, model = Classes(), model or mlp(16, 48, 8)
    record = guard(model, optimizer := adam(model))
    for step in range(steps):
        before(model, step)
        if rate:
            optimizer.param_groups[0]["lr"] = rate(step)
        record(loss=update(optimizer, task.loss(model, size)))
    return task.score(model)


def pruning(model, step):
    if step in (150, 300, 450):
        for layer in model[0], model[2]:
            prune.l1_unstructured(layer, "weight", 0.5)


def pruning_through_data(model, step):
    if step in (300, 560):
        for weight in model[0].weight, model[2].weight:
            weight.data.mul_(weight.abs() > weight.abs().quantile(0.8))


def new_head(model, step):
    if step == 400:
        model[2].load_state_dict(nn.Linear(48, 8).state_dict())


def head_filled_anew(model, step):
    if step == 400:
        nn.init.normal_(model[2].weight, std=2)


def classes_masked(model, step):
    """Written again at every update, as the optimizer moves it."""
    if step >= 100:
        with torch.no_grad():
            model[2].bias[:2] = -1e4


def units_masked(model, step):
    """One value alone, which looks just like a flipped one."""
    if step >= 110:
        with torch.no_grad():
            model[0].bias[0] = -1e4


def rescaled(guard):
    """For int8, the first layer grows 200-fold and the second makes up for it."""

    @torch.no_grad()
    def rescale(model, step):
        if step == 400:
            torch._foreach_mul_([model[0].weight, model[0].bias, model[2].weight], [200, 200, 1 / 200])

    model = nn.Sequential(nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 8))
    return classifier(guard, rescale, model, rate=lambda step: 3e-3 if step < 400 else 1e-6)


def codebook_from_data(guard):
    """A VQ-VAE on raw pixels trains as a plain autoencoder first."""
    encoder, decoder = model = nn.ModuleList([nn.Linear(16, 4), nn.Linear(4, 16)])
    model.codes, mixing = nn.Parameter(torch.randn(32, 4) / 32), 100 * torch.randn(4, 16)
    record = guard(model, optimizer := adam(model))

    def loss(size, quantised):
        codes = encoder(pixels := torch.randn(size, 4) @ mixing)
        nearest = model.codes[torch.cdist(codes, model.codes).argmin(1)] if quantised else codes
        return F.mse_loss(decoder(codes + (nearest - codes).detach()), pixels) + F.mse_loss(nearest, codes)

    for step in range(700):
        if step == 200:
            with torch.no_grad():
                model.codes.copy_(encoder(torch.randn(32, 4) @ mixing))
        record(loss=update(optimizer, loss(128, step >= 200)))
    return loss(8000, True).item()


def quantisation(guard):
    model = nn.Sequential(FakeQuantize(quant_min=0, quant_max=3), *mlp(16, 48, 8)).apply(disable_fake_quant)
    return classifier(guard, lambda model, step: step == 400 and model.apply(enable_fake_quant), model)


def restarts(step):
    return 0.05 * (1 + math.cos(math.pi * (step % 200) / 200))


def masked_micro_batches(guard):
    """An example whose labels are all masked has a NaN loss, and a gradient of 0."""
    task, model = Classes(), mlp(16, 48, 8)
    record = guard(model, optimizer := adam(model))
    for _ in range(150):
        for _ in range(16):
            inputs, labels = task.batch(1)
            loss = F.cross_entropy(model(inputs), labels.masked_fill(torch.rand(()) < 0.15, -100))
            (loss / 16).backward()
            record(loss=loss)
        optimizer.step()
        optimizer.zero_grad()
    return task.score(model)


def noisier_data(guard, every, steps):
    model = mlp(4, 32, 1)
    record = guard(model, optimizer := torch.optim.SGD(model.parameters(), 0.02))

    def loss(size, noise):
        inputs = torch.randn(size, 4)
        return F.mse_loss(model(inputs), inputs.sum(1, keepdim=True) + noise * torch.randn(size, 1))

    for step in range(steps):
        value = update(optimizer, loss(64, 0.2 if step < 0.6 * steps else 1.0))
        if step % every == 0:
            record(loss=value)
    return loss(8000, 1.0).item()


def sorted_batches(guard):
    """Each epoch goes from short examples to long ones, and the loss is a sum over the length."""
    task, model = Classes(), mlp(16, 48, 8)
    record = guard(model, optimizer := adam(model))
    for step in range(900):
        length = 2 + step % 450 // 30
        record(loss=update(optimizer, length * task.loss(model, 16 * length)))
    return task.score(model)


def hard_batches(guard):
    """Each epoch ends with a few batches whose labels are nearly random."""
    task, model = Classes(), mlp(16, 48, 8)
    record = guard(model, optimizer := adam(model))
    for step in range(900):
        record(loss=update(optimizer, task.loss(model, noise=20 if step % 200 >= 194 else 1)))
    return task.score(model)


class Adapted(nn.Module):
    """A frozen layer with LoRA, whose B starts at 0."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer.requires_grad_(False)
        self.a = nn.Parameter(torch.randn(layer.in_features, 4) / 4)
        self.b = nn.Parameter(torch.zeros(4, layer.out_features))

    def forward(self, inputs):
        return self.layer(inputs) + inputs @ self.a @ self.b


def lora_then_unfreezing(guard):
    model = nn.Sequential(Adapted(nn.Linear(16, 48)), nn.Tanh(), Adapted(nn.Linear(48, 8)))
    return classifier(guard, lambda model, step: step == 300 and model.requires_grad_(), model)


def averaged_batch_norm(guard):
    task, model = Classes(), nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 8))
    average = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
    record = guard(model, optimizer := torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    for step in range(400):
        record(loss=update(optimizer, task.loss(model)))
        if step >= 200 and step % 10 == 0:
            average.update_parameters(model)
    return task.score(average)


def large_targets(guard, since=0):
    """Prices that nobody has normalised, so the weights grow 100,000-fold in a few updates."""
    model, truth = nn.Linear(8, 1), 5e4 * torch.randn(8, 1)
    record = guard(model, optimizer := torch.optim.SGD(model.parameters(), 0.05))

    def loss(size, unit=1):
        inputs = torch.randn(size, 8)
        return F.mse_loss(model(inputs), (3e5 + inputs @ truth + 1e4 * torch.randn(size, 1)) / unit)

    for step in range(since + 300):
        record(loss=update(optimizer, loss(64, 1e5 if step < since else 1)))
    return loss(8000).item()


def ring(size):
    angle = torch.randint(8, (size, 1)) * math.pi / 4
    return 2 * torch.cat([angle.cos(), angle.sin()], 1) + 0.05 * torch.randn(size, 2)


def diffusion(guard):
    record = guard(model := mlp(3, 48, 48, 2), optimizer := adam(model))

    def loss(size):
        level, noise = torch.rand(size, 1), torch.randn(size, 2)
        noisy = (1 - level).sqrt() * ring(size) + level.sqrt() * noise
        return F.mse_loss(model(torch.cat([noisy, level], 1)), noise)

    for _ in range(600):
        record(loss=update(optimizer, loss(4)))
    return loss(8000).item()


def likelihood(guard):
    """A Gaussian's negative log-likelihood, which goes below 0 and has spikes as the variance shrinks."""
    record = guard(model := mlp(1, 32, 32, 2), optimizer := adam(model, 2e-3))

    def loss(size):
        inputs = torch.rand(size, 1) * 4
        mean, spread = model(inputs).chunk(2, 1)
        error = inputs.sin() + 0.05 * torch.randn(size, 1) - mean
        return (spread + (error / spread.exp()) ** 2 / 2).mean()

    for _ in range(700):
        record(loss=update(optimizer, loss(64)))
    return loss(8000).exp().item()


def gan(guard, recorded, clipped=False):
    """`recorded` is 0 for the discriminator's loss, and 1 for the generator's. `clipped` makes it a WGAN."""
    maker, judge = (
        nn.Sequential(*(nn.LeakyReLU(0.2) if isinstance(part, nn.Tanh) else part for part in mlp(*sizes)))
        for sizes in [(4, 32, 32, 2), (2, 32, 32, 1)]
    )
    judges, makers = (adam(model, 2e-3, betas=(0.5, 0.999)) for model in (judge, maker))
    record = guard(nn.ModuleList([maker, judge]), [judges, makers])
    cost = (lambda score: score) if clipped else F.softplus
    for _ in range(700):
        fake = maker(torch.randn(64, 4))
        first = update(judges, (cost(-judge(ring(64))) + cost(judge(fake.detach()))).mean())
        for weight in judge.parameters() if clipped else ():
            weight.data.clamp_(-0.1, 0.1)
        record(loss=(first, update(makers, cost(-judge(fake)).mean()))[recorded])
    return torch.cdist(maker(torch.randn(1000, 4)), ring(1000)).min(0).values.mean().item()


def missed_reward(model, truth):
    states = torch.randn(8000, len(truth))
    return 1 - model(states).softmax(1).gather(1, (states @ truth).argmax(1, True)).mean().item()


def grpo(guard, beta=0.04, rate=lambda step: 1e-3):
    """The loss is beta times a KL divergence, so it starts at 0 and rises with the reward."""
    truth, model = torch.randn(8, 6), mlp(8, 32, 6)
    reference = copy.deepcopy(model).requires_grad_(False)
    record = guard(model, optimizer := adam(model, 1e-3))
    for step in range(600):
        optimizer.param_groups[0]["lr"] = rate(step)
        states = torch.randn(16, 8)
        chances = model(states).log_softmax(1)
        actions = torch.multinomial(chances.exp(), 8, True)
        rewards = (actions == (states @ truth).argmax(1, True)).float()
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
        chosen = chances.gather(1, actions)
        gap = reference(states).log_softmax(1).gather(1, actions) - chosen
        loss = (beta * (gap.exp() - gap - 1) - (chosen - chosen.detach()).exp() * advantages).mean()
        record(loss=update(optimizer, loss))
    return missed_reward(model, truth)


def actor_critic(guard):
    """The critic's loss rises as rewards begin to come, and falls as they become sure."""
    truth, actor, critic = torch.randn(8, 12), mlp(8, 32, 12), mlp(8, 32, 1)
    record = guard(model := nn.ModuleList([actor, critic]), optimizer := adam(model))
    for _ in range(600):
        states = torch.randn(128, 8)
        chances = actor(states).log_softmax(1)
        actions = torch.multinomial(chances.exp(), 1)
        advantages = 10.0 * (actions == (states @ truth).argmax(1, True)) - critic(states)
        loss = (advantages.square() / 2 - chances.gather(1, actions) * advantages.detach()).mean()
        record(loss=update(optimizer, loss))
    return missed_reward(actor, truth)


def q_learning(guard, with_target=True):
    """A walk along a line, with a reward at its end. Each copy to the target network makes the loss jump."""
    online = mlp(1, 32, 32, 2)
    target = copy.deepcopy(online).requires_grad_(False)
    record = guard(nn.ModuleList([online, target]) if with_target else online, optimizer := adam(online))
    for step in range(900):
        if step % 60 == 0:
            target.load_state_dict(online.state_dict())
        places, actions = torch.rand(64, 1) * 2 - 1, torch.randint(2, (64, 1))
        reached = (places + 0.4 * actions - 0.2).clamp(-1, 1)
        aims = reached.clamp(min=0) + 0.8 * target(reached).amax(1, True)
        record(loss=update(optimizer, F.mse_loss(online(places).gather(1, actions), aims)))
    return 1 + abs(online(torch.ones(1, 1)).max().item() / 5 - 1)  # the true value there is 5


def one_cycle(step):
    """The loss rises with the rate, and ends the better for it."""
    return 0.2 * min(0.01 + step / 250, (600 - step) / 350)


def tasks_in_turn(guard):
    """Continual learning: every 200 updates there is a new task, and the script says nothing of it."""
    record = guard(model := mlp(16, 48, 8), optimizer := adam(model, 1e-2))
    for _ in range(4):
        task = Classes()
        for _ in range(200):
            record(loss=update(optimizer, task.loss(model)))
    return task.score(model)


def two_tasks(guard, is_second, weight=1.0, steps=800):
    """Each has its own head. The second's loss is `weight` times as large."""
    tasks, model = (Classes(), Classes()), nn.ModuleList([mlp(16, 48, 32), mlp(32, 8), mlp(32, 8)])
    heads = [nn.Sequential(model[0], head) for head in model[1:]]
    record = guard(model, optimizer := adam(model))
    for step in range(steps):
        which = int(is_second(step))
        record(loss=update(optimizer, weight**which * tasks[which].loss(heads[which])))
    return sum(task.score(head) for task, head in zip(tasks, heads, strict=True))


def warm_up_by_epoch(step):
    """As timm's: the first epoch's rate is next to nothing, and the second's is 300 times that."""
    return max(3e-6, 3e-3 * min(step // 100, 3) / 3)


def second_phase(step):
    return 2e-3 if step < 400 else 0.05 * (600 - step) / 200


def annealed_vae(guard):
    """The weight of the KL term goes from 0 to 1 three times."""
    encoder, decoder = model = nn.ModuleList([mlp(2, 32, 4), mlp(2, 32, 2)])
    record = guard(model, optimizer := adam(model, 5e-3))

    def loss(size, weight):
        mean, spread = encoder(points := ring(size)).chunk(2, 1)
        error = decoder(mean + spread.exp() * torch.randn_like(mean)) - points
        return 2 * error.square().mean() + weight * ((mean**2 + (2 * spread).exp() - 1) / 2 - spread).mean()

    for step in range(600):
        record(loss=update(optimizer, loss(64, min(1, step % 200 / 100))))
    return loss(8000, 1).item()


def reinforce(guard):
    """With no baseline, so the loss rises with the reward, and falls as the policy becomes sure."""
    truth, model = torch.randn(8, 20), mlp(8, 32, 20)
    record = guard(model, optimizer := adam(model, 1e-2))
    for step in range(600):
        optimizer.param_groups[0]["lr"] = 1e-2 * min(1, (step + 1) / 150)
        chances = model(states := torch.randn(256, 8)).log_softmax(1)
        actions = torch.multinomial(chances.exp(), 1)
        rewards = 10.0 * (actions == (states @ truth).argmax(1, True))
        record(loss=update(optimizer, -(chances.gather(1, actions) * rewards).mean()))
    return missed_reward(model, truth)


KINDS = {
    "GRPO": grpo,
    "GRPO with no KL term": partial(grpo, beta=0),
    "GRPO with a warm-up": partial(grpo, rate=lambda step: 3e-3 * min(1, (step + 1) / 300)),
    "REINFORCE with a warm-up": reinforce,
    "actor and critic": actor_critic,
    "Q-learning": q_learning,
    "Q-learning, the target outside the model": partial(q_learning, with_target=False),
    "GAN, the discriminator's loss": partial(gan, recorded=0),
    "GAN, the generator's loss": partial(gan, recorded=1),
    "WGAN with clipped weights": partial(gan, recorded=0, clipped=True),
    "masked micro-batches": masked_micro_batches,
    "noisier data, the loss every 50 updates": partial(noisier_data, every=50, steps=2500),
    "noisier data": partial(noisier_data, every=1, steps=600),
    "batches sorted by length": sorted_batches,
    "hard batches in each epoch": hard_batches,
    "pruning": partial(classifier, before=pruning),
    "pruning through .data": partial(classifier, before=pruning_through_data),
    "quantisation switched on": quantisation,
    "a new head is loaded": partial(classifier, before=new_head),
    "a head is filled anew": partial(classifier, before=head_filled_anew),
    "classes are masked": partial(classifier, before=classes_masked),
    "one unit is masked": partial(classifier, before=units_masked),
    "layers are rescaled": rescaled,
    "a codebook is filled from the data": codebook_from_data,
    "LoRA, then unfreezing": lora_then_unfreezing,
    "warm restarts": partial(classifier, rate=restarts),
    "one cycle": partial(classifier, rate=one_cycle),
    "tasks in turn": tasks_in_turn,
    "two tasks of unequal loss": partial(two_tasks, is_second=lambda step: step // 20 % 2, weight=30),
    "a rare task": partial(two_tasks, is_second=lambda step: step % 200 >= 190),
    "a short last phase": partial(two_tasks, is_second=lambda step: step >= 500, steps=530),
    "a second phase at 25 times the rate": partial(classifier, rate=second_phase),
    "a warm-up by epochs": partial(classifier, rate=warm_up_by_epoch),
    "a VAE with an annealed KL term": annealed_vae,
    "targets that grow 100,000-fold": partial(large_targets, since=150),
    "batches of one": partial(classifier, size=1),
    "BatchNorm and a weight average": averaged_batch_norm,
    "targets of 300,000": large_targets,
    "diffusion": diffusion,
    "a likelihood below 0": likelihood,
}


class Twins(NamedTuple):
    ratio: float  # the rescued run's score over the unguarded one's
    is_identical: bool  # in every weight and buffer
    acts: list[str]  # what rescue said that it did


def beside_twin(kind, seed):
    models, acts = [], []

    def unguarded(model, optimizers):
        models.append(model)
        return lambda loss: None

    def rescued(model, optimizers):
        models.append(model)
        return stack.enter_context(attach(optimizers, run="healthy", rescue=Rescue(model))).record

    def listen(record):
        if re.search("(skipped|rewound) at step", text := record.getMessage()):
            acts.append(text)
        return True

    with ExitStack() as stack:
        (log := logging.getLogger("lrd")).addFilter(listen)
        stack.callback(log.removeFilter, listen)
        scores = []
        for guard in unguarded, rescued:
            torch.manual_seed(seed)
            scores.append(kind(guard))
    one, other = (model.state_dict() for model in models)
    is_identical = one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)
    return Twins(scores[1] / scores[0], is_identical, acts)
