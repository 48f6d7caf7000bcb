"""A steered run against a twin that writes each value by hand, compared bit for bit."""

import copy
from functools import partial

import pytest
import torch

from lrd.chain import Chain, Cosine
from lrd_client import attach, build_optimizer
from scenarios.knobs.rigs import Model, one_cycle
from support.patient import Patient, same
from support.trainer import weight

MAKERS = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and name != "Optimizer"
}
MAKERS |= {
    "SGD with momentum": partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1),
    "fused SGD": partial(torch.optim.SGD, fused=True),
    "fused AdamW": partial(torch.optim.AdamW, fused=True),
    "foreach Adam": partial(torch.optim.Adam, foreach=True),
    "RMSprop with momentum": partial(torch.optim.RMSprop, momentum=0.5),
    "LBFGS": partial(torch.optim.LBFGS, max_iter=6),
}
REFUSED = {
    "Adafactor": {"eps"},  # a pair, as are Muon's coefficients
    "Adagrad": {"initial_accumulator_value"},
    "LBFGS": {"history_size"},
    "Muon": {"ns_coefficients"},
    "RMSprop": {"momentum"},
    "Rprop": {"etas", "step_sizes"},
}
INERT = {("ASGD", "t0"), ("SGD", "dampening"), ("fused SGD", "dampening")}  # its average alone; no momentum


def other_values(group):
    """For each number in a group, another that is in range."""
    for name, value in group.items():
        if name == "betas":
            yield from (("beta1", 0.7), ("beta2", 0.8))
        elif isinstance(value, tuple):
            yield name, 0.5
        elif name in ("d", "eps", "tolerance_grad", "tolerance_change"):  # half would not reach the weights
            yield name, 2.0
        elif isinstance(value, int | float) and not isinstance(value, bool) and name != "lr":
            yield name, value // 2 if isinstance(value, int) and value > 1 else value / 2 or 0.25


@pytest.mark.parametrize("kind", MAKERS)
def test_each_number_of_each_torch_optimizer_matches_its_twin_or_is_refused(operator, kind):
    make, refused = partial(MAKERS[kind], lr=0.01), set()
    (untouched := Model(make, attached=False)).update(8)
    for name, value in other_values(make([torch.zeros(2, 2)]).defaults):
        run, twin = Model(make, run=name), Model(make, attached=False)
        run.update(3), twin.update(3)
        if operator.send("set_knobs", knobs={name: value}, for_=3, force=True, run=name).outcome == "refused":
            refused.add(name)
        run.update(3), twin.update(3, **({} if name in refused else {name: value}))
        assert name in refused or (operator.outcome().step, operator.outcome().knobs) == (3, {name: value})
        run.update(2), twin.update(2)
        assert run.weights == twin.weights, name
        assert (run.weights == untouched.weights) == (name in refused or (kind, name) in INERT), name
        run.hook.close()
    assert refused == REFUSED.get(kind, set())


@pytest.mark.parametrize(
    ("make", "knobs"),
    [
        (torch.optim.AdamW, {"beta1": 0.5, "beta2": 0.9, "weight_decay": 0.05}),
        (partial(torch.optim.SGD, momentum=0.9), {"momentum": 0.5}),
    ],
)
def test_after_clear_one_cycle_goes_on_bit_for_bit(operator, make, knobs):
    run, twin, untouched = (Model(make, one_cycle, attached=attached) for attached in (True, False, False))
    run.update(4), twin.update(4)
    operator.set(**knobs)
    run.update(5), twin.update(5, **knobs)
    operator.send("clear")
    run.update(6), twin.update(6), untouched.update(15)
    assert run.weights == twin.weights != untouched.weights
    groups = [model.optimizer.param_groups[0] | {"params": 0, "lrd": 0} for model in (run, untouched)]
    assert groups[0] == groups[1]


def test_a_scale_follows_the_momentum_that_one_cycle_moves():
    make = partial(torch.optim.SGD, momentum=0.9)
    run, twin = Model(make, one_cycle), Model(make, one_cycle, attached=False)
    run.hook.scale(knobs={"momentum": 0.5})
    for _ in range(10):
        run.update(), twin.update(momentum=twin.optimizer.param_groups[0]["momentum"] * 0.5)
    assert run.weights == twin.weights


def test_beneath_a_chain_too_the_groups_and_a_checkpoint_keep_the_scripts_value():
    run = Model(torch.optim.AdamW, chain=Chain([Cosine(end=100)]))
    twin = Model(torch.optim.AdamW, chain=Chain([Cosine(end=100)]), run="twin")
    saved = []
    run.optimizer.register_step_pre_hook(lambda *_: saved.append(run.optimizer.state_dict()))
    run.hook.set(knobs={"weight_decay": 0.05})
    run.update(6), twin.update(6, weight_decay=0.05)
    assert run.weights == twin.weights
    groups = [*run.optimizer.param_groups, *(state["param_groups"][0] for state in saved)]
    assert {group["weight_decay"] for group in groups} == {0.01}
    assert run.hook.knobs["weight_decay"] == 0.05


def test_several_optimizers_take_a_knob_in_one_step_and_can_be_aimed_at(operator):
    first, second = weight(), weight()
    members = {
        "sgd": torch.optim.SGD([first], lr=1, weight_decay=0.5),
        "adamw": torch.optim.AdamW([second], lr=1, weight_decay=0.25),
    }
    attach(members, run="train")

    def decays():
        for parameter, member in zip((first, second), members.values(), strict=True):
            parameter.detach().fill_(1)
            parameter.grad = torch.zeros_like(parameter)
            member.step()
        return [1 - first.item(), 1 - second.item()]

    assert decays() == [0.5, 0.25]
    operator.set(weight_decay=0.25, beta2=0.9)
    assert decays() == decays() == [0.25, 0.125]
    operator.send("set_knobs", knobs={"weight_decay": 0.75}, group="adamw")
    assert decays() == [0.25, 0.75]
    assert "that group has no beta2" in operator.send("set", knobs={"beta2": 0.5}, group="sgd").message


def test_a_built_optimizers_clip_norm_is_a_knob_and_a_copy_keeps_its_own(operator):
    net = torch.nn.Linear(1, 1, bias=False).double()
    optimizer = build_optimizer(net, {"name": "sgd", "lr": 1.0, "clip_norm": 2.0})
    attach(optimizer, run="train")

    def moved(optimizer):
        (parameter,) = (p for group in optimizer.param_groups for p in group["params"])
        parameter.detach().zero_()
        parameter.grad = torch.full_like(parameter, 100)
        optimizer.step()
        return round(-parameter.item(), 5)

    moved(optimizer)
    operator.set(clip_norm=0.5)
    assert ([moved(optimizer), moved(optimizer)], operator.outcome().step) == ([2, 0.5], 2)
    assert moved(copy.deepcopy(optimizer)) == 2
    assert operator.set(clip_norm=0).outcome == "refused"


def test_a_number_that_step_writes_is_refused(operator):
    class Counting(torch.optim.SGD):
        def __init__(self, parameters):
            super().__init__(parameters, lr=0.1)
            self.defaults["k"] = self.param_groups[0]["k"] = 0

        def step(self, closure=None):
            self.param_groups[0]["k"] += 1
            return super().step(closure)

    run = Model(Counting)
    run.update(2)
    operator.set(k=5)
    run.update()
    assert "own step() writes it" in operator.outcome().message
    assert run.optimizer.param_groups[0]["k"] == 3


def test_a_captured_graph_cannot_follow_so_the_change_is_refused(operator, monkeypatch):
    """Only the question to CUDA is replaced here."""
    run = Model(partial(torch.optim.SGD, lr=torch.tensor(0.1)))
    run.update()
    with monkeypatch.context() as patch:
        patch.setattr("lrd_client._step.stepper.is_capturing", lambda: True)
        run.optimizer.step()
    operator.set(momentum=0.9)
    run.update()
    assert (operator.outcome().outcome, "CUDA graph" in operator.outcome().message) == ("refused", True)


def test_weight_decay_is_not_switched_on_for_sparse_gradients(operator):
    table = torch.nn.Embedding(4, 2, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    attach(optimizer, run="train")
    for step in range(3):
        if step == 1:
            operator.set(weight_decay=0.1)
        optimizer.zero_grad()
        table(torch.tensor([1])).sum().backward()
        optimizer.step()
    assert (operator.outcome().outcome, "sparse" in operator.outcome().message) == ("refused", True)


class OwnAdamW(torch.optim.AdamW):
    """A rescue watches what other people's optimizers write into their groups, and rewinds that too."""


@pytest.mark.parametrize("kind", [torch.optim.AdamW, OwnAdamW])
def test_a_knob_holds_through_a_rescues_rewind_and_leaves_nothing_behind(operator, tmp_path, kind):
    def patient(**options):
        return Patient(partial(kind, lr=0.01), nan=[30], corrupt=[70], **options)

    twin = patient(run="twin").train_to(20)
    (group,) = twin.optimizers[0].param_groups
    group.update(weight_decay=0.05, betas=(0.9, 0.95))
    twin.train_to(60)
    group.update(weight_decay=0.08)  # after the snapshot that the rewind goes back to
    twin.train_to(90)
    group.update(weight_decay=0.01, betas=(0.9, 0.999))
    twin.train_to(100)

    run = patient().train_to(20)
    operator.send("set", knobs={"weight_decay": 0.05, "beta2": 0.95}, run="train")
    run.train_to(60)
    operator.send("set", knobs={"weight_decay": 0.08}, run="train")
    run.train_to(90)
    operator.send("clear", run="train")
    assert same(run.train_to(100).state(), twin.state())
    assert run.is_well()
    twin.hook.close()
    export = operator.export(tmp_path / "export.json")
    assert '"rewound"' in export.read_text()
    assert same(patient(replay=export).train_to(100).state(), twin.state())
