import copy
import math
import pickle
import weakref

import pytest
import torch
from torch import nn

from lrd import Refused
from lrd_client import attach, build_optimizer
from support.aids import assert_identical, close, weights

CLIPPED = {"name": "SGD", "lr": 1.0, "clip_norm": 5, "l1": 0.5}
# Gradients of (30, 40) are clipped to (3, 4), and then the regulariser adds (0.5, -0.5).
AFTER_CLIPPED_UPDATE = pytest.approx([1 - 3.5, -1 - 3.5], rel=1e-6)


def pair():
    return weights(a=[1.0], b=[-1.0]).float()


def steep_loss(model):
    return (30 * model["a"] + 40 * model["b"]).sum()


def values(model):
    return [weight.item() for weight in model.parameters()]


def grouped(model, optimizer):
    names = {id(weight): name for name, weight in model.named_parameters()}
    return {group["name"]: [names[id(p)] for p in group["params"]] for group in optimizer.param_groups}


CLASSES = [kind for kind in vars(torch.optim).values() if isinstance(kind, type)]


@pytest.mark.parametrize("kind", [kind for kind in CLASSES if kind is not torch.optim.Optimizer])
def test_every_torch_class_is_built_by_name_with_each_of_its_settings(kind):
    model = nn.Linear(2, 2, bias=False)
    expected = kind(model.parameters()).defaults
    settings = kind.__init__.__annotations__.keys() & expected.keys()
    as_text = {
        key: value if isinstance(value := expected[key], tuple | None) else str(value) for key in settings
    }
    optimizer = build_optimizer(model, {"name": kind.__name__.lower(), **as_text})
    assert type(optimizer) is kind
    assert optimizer.defaults == expected
    assert not optimizer._optimizer_step_pre_hooks  # nothing to pay for per step


def test_clipping_comes_before_the_regulariser():
    model = pair()
    optimizer = build_optimizer(model, CLIPPED)
    optimizer.step()  # with no gradients yet
    steep_loss(model).backward()
    optimizer.step()
    assert values(model) == AFTER_CLIPPED_UPDATE


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("hooked", [False, True])
def test_the_gradients_of_a_closure_are_the_ones_clipped(by_keyword, hooked):
    model = pair()
    optimizer = build_optimizer(model, CLIPPED)
    if hooked:
        attach(optimizer)

    def closure():
        optimizer.zero_grad()
        loss = steep_loss(model)
        loss.backward()
        return loss

    assert (optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)) == -10
    assert values(model) == AFTER_CLIPPED_UPDATE


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscaled_by_hand", [False, True])
def test_under_grad_scaler_the_unscaled_gradients_are_clipped(fused, unscaled_by_hand):
    model = pair()
    optimizer = build_optimizer(model, CLIPPED, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for factor in math.inf, 1:  # the first update overflows, and must be skipped
        optimizer.zero_grad()
        scaler.scale(steep_loss(model) * factor).backward()
        if unscaled_by_hand:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    assert values(model) == AFTER_CLIPPED_UPDATE


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda things: pickle.loads(pickle.dumps(things))])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_copy_still_clips_and_leaves_the_original_alone(clone, hooked):
    original = pair()
    built = build_optimizer(original, CLIPPED)
    if hooked:
        attach(built)
    model, optimizer = clone(clone((original, built)))
    steep_loss(model).backward()
    optimizer.step()
    assert type(optimizer) is torch.optim.SGD
    assert values(model) == AFTER_CLIPPED_UPDATE
    assert values(original) == [1, -1]


def test_a_plain_optimizers_checkpoint_loads_and_clipping_stays_on():
    model = pair()
    optimizer, by_hand = build_optimizer(model, CLIPPED), torch.optim.SGD(model.parameters(), lr=1.0)
    assert optimizer.state_dict() == by_hand.state_dict()
    optimizer.load_state_dict(by_hand.state_dict())
    steep_loss(model).backward()
    optimizer.step()
    assert values(model) == AFTER_CLIPPED_UPDATE


def test_a_dropped_optimizer_is_freed_at_once():
    dropped = weakref.ref(build_optimizer(pair(), CLIPPED))
    assert dropped() is None


def test_l2_goes_through_the_gradient_even_where_weight_decay_does_not():
    ours, theirs = pair(), pair()
    built = build_optimizer(ours, {"name": "AdamW", "weight_decay": 0, "l2": 50})
    for model, optimizer in (ours, built), (theirs, torch.optim.Adam(theirs.parameters(), weight_decay=50)):
        steep_loss(model).backward()
        optimizer.step()
    assert_identical(ours.state_dict(), theirs.state_dict())


def test_a_regulariser_shrinks_the_weights_under_maximize_too():
    model = pair()
    optimizer = build_optimizer(model, {"name": "SGD", "lr": 1, "maximize": True, "l1": 0.25, "l2": 0.5})
    (0 * steep_loss(model)).backward()
    optimizer.step()
    assert values(model) == [0.25, -0.25]


def test_sparse_gradients_are_clipped_by_their_true_norm():
    model = nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=True)
    optimizer = build_optimizer(model, {"name": "SGD", "lr": 1, "clip_norm": 1})
    model(torch.tensor([0, 0, 0, 1, 1, 1, 1])).sum().backward()
    optimizer.step()
    assert model.weight.flatten().tolist() == pytest.approx([-0.6, -0.8])


class LlamaRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))


class WeightNormLinear(nn.Linear):
    pass


def test_biases_and_norms_go_in_a_named_group_of_their_own():
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(2, 2),
            "batch": nn.BatchNorm1d(2),
            "layer": nn.LayerNorm((2, 2), bias=False),
            "own": LlamaRMSNorm(),
            "odd": WeightNormLinear(2, 2, bias=False),
            "cell": nn.RNNCell(2, 2),
            "head": nn.Linear(2, 2),
        }
    )
    model["head"].weight = model["embed"].weight
    assert grouped(model, build_optimizer(model, {"name": "AdamW", "exempt_bias_and_norm": True})) == {
        "decay": ["embed.weight", "odd.weight", "cell.weight_ih", "cell.weight_hh"],
        "no_decay": [
            *("batch.weight", "batch.bias", "layer.weight", "own.weight"),
            *("cell.bias_ih", "cell.bias_hh", "head.bias"),
        ],
    }


@pytest.mark.parametrize("decay", ["weight_decay", "l1", "l2"])
def test_exempt_weights_do_not_decay(decay):
    model = weights(weight=[1.0], bias=[1.0])
    optimizer = build_optimizer(model, {"name": "SGD", "lr": 1, decay: 0.25, "exempt_bias_and_norm": True})
    (0 * sum(model.parameters())).backward()
    optimizer.step()
    assert (model["weight"].item(), model["bias"].item()) == close((0.75, 1))


def test_no_group_is_empty():
    lora = nn.ModuleDict({"base": nn.Linear(2, 2).requires_grad_(False), "a": nn.Linear(2, 1, bias=False)})
    config = {"name": "AdamW", "exempt_bias_and_norm": True}
    assert grouped(lora, build_optimizer(lora, config)) == {"decay": ["a.weight"]}
    norm = nn.LayerNorm(2)
    assert grouped(norm, build_optimizer(norm, config)) == {"no_decay": ["weight", "bias"]}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"name": "Adamm"}, "no optimizer 'Adamm'. Did you mean 'Adam'"),
        ({"name": "Optimizer"}, "no optimizer"),
        ({"name": "lr_scheduler"}, "no optimizer"),
        ({"name": "SGD", "momentun": 0.9}, "Did you mean 'momentum'"),
        ({"name": "SGD", "clipnorm": 1}, "Did you mean 'clip_norm'"),
        ({"name": "SGD", "params": []}, "no setting 'params'"),
        ({"name": "SGD", "lr": math.nan}, "lr must be a finite number"),
        ({"name": "SGD", "l1": -1}, "l1 must be 0 or more"),
        ({"name": "SGD", "clip_norm": 0}, "clip_norm must be above 0"),
        ({"name": "SGD", "nesterov": "maybe"}, "Write true or false"),
        ({"name": "SGD", "nesterov": True}, "SGD rejects this: Nesterov"),
        ({"name": "SGD", "l2": 0.1, "weight_decay": 0.1}, "both decay"),
        ({"name": "AdamW", "l2": 0.1}, "both decay"),
        ({"name": "Adam", "betas": 0.9}, "betas takes 2 numbers"),
        ({"name": "Muon"}, "Muon rejects this" if hasattr(torch.optim, "Muon") else "has no optimizer"),
        ({"name": "LBFGS", "clip_norm": 1}, "LBFGS cannot be used with clip_norm"),
        ({"lr": 0.1}, "no optimizer section"),
        (None, "a path or a mapping"),
    ],
)
def test_a_wrong_config_is_refused_by_name(config, message):
    with pytest.raises(Refused, match=message):
        build_optimizer(nn.Linear(2, 2), config)


def test_a_model_that_cannot_be_served_is_refused():
    with pytest.raises(Refused, match="no trainable parameters"):
        build_optimizer(nn.Linear(1, 1).requires_grad_(False), {"name": "SGD"})
    with pytest.raises(Refused, match="'0' has sparse gradients"):
        build_optimizer(nn.Sequential(nn.Embedding(2, 2, sparse=True)), {"name": "SGD", "l1": 0.1})
    with pytest.raises(Refused, match=r"torch\.nn\.Module"):
        build_optimizer(nn.Linear(1, 1).parameters(), {"name": "SGD"})
