"""Proof of damage, and what the script does on purpose. Each is judged by the weights."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from lrd import LrdError
from lrd_client import EMA
from lrd_client._rescue import samples
from lrd_client._torch.magnitudes import Magnitudes
from support.patient import Patient, same
from support.snapshots import rescuer


def largest(run):
    return max(weight.abs().max() for weight in run.weights())


def sparsity(run):
    return (run.model[0].weight == 0).float().mean()


def snapshots(run):
    return run.hook._session.run_state.snapshots


@pytest.mark.parametrize("index", range(6))
@pytest.mark.parametrize("value", [3e4, -300, torch.nan])
def test_damage_in_any_tensor_is_rewound_with_no_loss_to_go_by(index, value, capsys):
    run = Patient()
    run.hook.record = lambda loss: None
    good = run.train_to(50).weights()
    name, weight = list(run.train_to(55).model.named_parameters())[index]
    weight.data.view(-1)[0] = value
    while "rewound" not in (output := capsys.readouterr().err):
        assert run.train_to(run.passes + 1).passes < 80
    assert same(run.weights(), good)
    assert "back to step 50: " in output
    assert name in output or value is torch.nan  # which spreads


@pytest.mark.parametrize(
    "accident",
    [
        lambda model: torch.no_grad()(model[0].weight.__setitem__)((0, 0), 3e4),
        lambda model: [torch.no_grad()(weight.mul_)(1e3) for weight in model.parameters()],
        lambda model: [weight.data.add_(3 * torch.randn_like(weight)) for weight in model.parameters()],
        lambda model: torch.no_grad()(model[3].weight.__setitem__)((0, 0), 15),
    ],
    ids=["one value, as torch counts it", "all weights", "noise that is no leap", "one value, and no leap"],
)
def test_an_accident_is_not_taken_for_purpose(accident):
    run = Patient()
    good = run.train_to(50).weights()
    accident(run.train_to(64).model)
    assert same(run.train_to(72).weights(), good)


def test_a_wild_write_that_the_newer_weights_do_better_with_stays(capsys):
    run = Patient().train_to(60)
    with torch.no_grad():
        run.model[0].weight.mul_(500)
    plain = run.loss
    run.loss = lambda: plain() + (3 if run.model[0].weight.abs().max() > 100 else 50)
    assert run.train_to(150).model[0].weight.abs().max() > 100
    assert capsys.readouterr().err.count("rewound") == 2


@pytest.mark.parametrize("every", [1, 7, 40])
@pytest.mark.parametrize("value", [-1e4, -torch.inf])
def test_a_mask_that_the_script_insists_on_never_stops_the_run(value, every, capsys):
    run = Patient()
    run.model.gate = gate = nn.Parameter(torch.zeros(20))
    run.optimizers[0].add_param_group({"params": [gate]})
    plain = run.loss
    run.loss = lambda: plain() * gate.softmax(0).sum()
    for step in range(80, 600):
        if run.train_to(step).passes % every == 0:
            with torch.no_grad():
                gate[0] = value
    assert gate[0] < -9000
    assert run.is_well()
    assert "if that was meant, write it with load_state_dict" in capsys.readouterr().err


def test_a_write_that_keeps_ruining_the_loss_is_no_mask():
    run = Patient().train_to(70)

    def train():
        for step in range(70, 300):
            with torch.no_grad():
                run.model[3].weight[0, 0] = 3e4
            run.train_to(step)

    with pytest.raises(LrdError, match="rescue has given up"):
        train()


def test_a_flip_in_a_tensor_whose_values_are_all_growing_is_no_fill():
    run = Patient()
    run.hook.record = lambda loss: None
    torch.no_grad()(run.train_to(20).model[1].weight.__setitem__)(0, 3e4)
    assert largest(run.train_to(24)) < 5


def test_three_flips_of_one_weight_that_the_loss_hardly_shows_are_each_rewound():
    run = Patient()
    for step in 70, 110, 150:
        torch.no_grad()(run.train_to(step).model[0].weight.__setitem__)((0, 0), 3e4)
        assert largest(run.train_to(step + 5)) < 5


def zero_a_unit(model):
    with torch.no_grad():
        model[0].weight[9].zero_()
        model[0].bias[9].zero_()


def load_with_a_unit_zeroed(model):
    zero_a_unit(other := copy.deepcopy(model))
    model.load_state_dict(other.state_dict())


@pytest.mark.parametrize("change", [zero_a_unit, load_with_a_unit_zeroed])
def test_a_change_that_the_sample_misses_stays_done(change, monkeypatch):
    monkeypatch.setattr(samples, "_RUN", 1)
    run = Patient(corrupt=[68]).train_to(60)
    change(run.model)
    assert largest(run.train_to(80)) < 5
    assert min(snapshots(run)) > 60


def test_a_size_that_was_rewound_away_does_not_hide_a_later_leap(capsys):
    run = Patient(corrupt={64: 15, 150: 100}).train_to(150)
    assert "leapt" not in capsys.readouterr().err
    run.train_to(160)
    assert "3.weight leapt from 0." in capsys.readouterr().err


def test_an_infinite_moment_is_rewound():
    run = Patient().train_to(30)
    state = run.optimizers[0].state[run.model[3].weight]
    state["exp_avg_sq"].fill_(torch.inf)
    assert run.train_to(70).optimizers[0].state[run.model[3].weight]["exp_avg_sq"].isfinite().all()


def test_an_unused_weight_that_was_never_finite_is_no_damage(capsys):
    run = Patient()
    run.optimizers[0].add_param_group({"params": [nn.Parameter(torch.full((3,), torch.nan))]})
    assert run.train_to(60).is_well()
    assert "rewound" not in capsys.readouterr().err


def test_a_variance_that_turns_infinite_is_mended_with_its_mean(capsys):
    run = Patient().train_to(60)
    norm = run.model[1]
    before = copy.deepcopy(norm)
    hook = run.model[0].register_forward_hook(lambda module, inputs, output: output + 1e25 * output.detach())
    run.train_to(61)
    hook.remove()
    assert same([norm.running_mean, norm.running_var], [before.running_mean, before.running_var])
    assert run.train_to(70).is_well()
    assert capsys.readouterr().err.count("the batch of step 60 made a buffer") == 1


def test_three_accidents_never_cut_the_rate():
    run = Patient(corrupt=[70, 95, 130])
    assert {run.train_to(step).hook.lr for step in range(1, 200)} == {0.01}
    assert run.is_well()


def test_accidents_with_no_end_make_it_give_up():
    run = Patient(corrupt=range(70, 1000))
    with pytest.raises(LrdError, match=r"rescue has given up.*3\.weight leapt.*after 9 rewinds"):
        run.train_to(300)
    assert largest(run) < 2


@pytest.mark.parametrize("delay", [2, 5, 30])
def test_an_accident_after_pruning_leaves_the_pruning_done(delay):
    run = Patient(corrupt=[60 + delay]).train_to(60)
    prune.l1_unstructured(run.model[0], "weight", 0.75)
    assert sparsity(run.train_to(120)) == 0.75
    assert largest(run) < 5
    assert min(snapshots(run)) > 60


def prune_in_place(run, layer):
    """It stays pruned only while its momentum stays 0."""
    weight = run.model[layer].weight
    mask = weight.abs() > weight.abs().median()
    weight.data.mul_(mask)
    weight.register_hook(mask.mul)
    run.optimizers[0].state[weight]["exp_avg"].mul_(mask)


def prune_further(run, layer):
    prune.l1_unstructured(run.model[layer], "weight", 1 / 3)


@pytest.mark.parametrize("change", [prune_in_place, prune_further])
@pytest.mark.parametrize("layer", [0, 3], ids=["the damaged layer", "another"])
@pytest.mark.parametrize("at", [54, 60, 75, 76], ids="at {}".format)
def test_damage_that_was_unseen_until_a_change_is_mended_and_the_change_stays(change, layer, at):
    run = Patient()
    weight = run.model[0].weight
    if change is prune_further:
        prune.l1_unstructured(run.model[layer], "weight", 0.25)
    run.train_to(53)
    weight.data.view(-1)[weight.abs().argmax()] = 3e4  # BatchNorm hides it from the loss
    change(run.train_to(at), layer)
    assert (run.train_to(100).model[layer].weight == 0).float().mean() == 0.5
    assert largest(run) < 5
    assert run.model[1].running_var.max() < 100
    assert min(snapshots(run)) > at


def test_a_save_just_after_the_change_keeps_it_too():
    run = Patient().train_to(53)
    run.model[0].weight.data[0, 0] = 3e4
    prune_in_place(run.train_to(60), 3)
    assert rescuer(run.train_to(61).hook).rewind_before_save(None, lambda _: None) == 50
    for step in 61, 100:
        assert largest(run.train_to(step)) < 5
        assert (run.model[3].weight == 0).float().mean() == 0.5


def test_damage_that_was_copied_to_a_target_network_is_mended_there_too():
    run = Patient()
    run.model[2].target = target = nn.Linear(4, 16).requires_grad_(False)
    run.model[2].other = other = nn.Linear(4, 16).requires_grad_(False)
    other.weight[1, 1] = 500
    run.train_to(53).model[0].weight.data[0, 0] = 3e4
    target.load_state_dict(run.train_to(60).model[0].state_dict())
    copied = target.weight[1:].clone()
    run.train_to(70)
    assert target.weight.abs().max() < 5
    assert same(target.weight[1:], copied)
    assert other.weight[1, 1] == 500


@pytest.mark.parametrize("delay", [1, 2, 3])
def test_damage_in_a_head_that_has_only_just_been_added_is_mended(delay):
    run = Patient(corrupt=[60 + delay]).train_to(60)
    run.model[3] = nn.Linear(16, 1)
    run.optimizers[0].add_param_group({"params": run.model[3].parameters()})
    assert run.train_to(250).is_well()
    assert largest(run) < 5


def test_a_leap_of_several_tensors_soon_after_a_change_is_not_taken_for_learning():
    run = Patient().train_to(60)
    run.model[3].reset_parameters()
    run.train_to(66)
    run.model[0].weight.data[0, 0] = run.model[0].bias.data[1] = 3e4  # the loss does not rise
    assert largest(run.train_to(130)) < 5


def test_nor_is_one_whose_loss_came_in_time_to_be_taken_for_the_changes_own():
    run = Patient(corrupt=[62]).train_to(60)
    run.model[1].weight.data.mul_(0.9)
    run.train_to(62).model[3].bias.data[0] = 3e4
    assert largest(run.train_to(130)) < 5


def test_damage_that_had_raised_the_loss_before_a_change_may_have_spread():
    run = Patient()
    run.hook.record = lambda loss, record=run.hook.record: record(loss=2.5 if run.passes > 60 else loss)
    good = run.train_to(50).weights()
    run.train_to(60).model[0].weight.data[0, 0] = 3e4
    prune_in_place(run.train_to(63), 3)
    assert same(run.train_to(68).weights(), good)


def test_statistics_that_the_script_has_loaded_stay_unless_they_are_the_damaged_ones():
    run = Patient()
    run.model[2].copies = target, frozen = nn.ModuleList(nn.BatchNorm1d(16) for _ in range(2)).eval()
    run.train_to(53).model[0].weight.data[0, 0] = 3e4
    target.load_state_dict(run.train_to(60).model[1].state_dict())
    frozen.running_var.fill_(7)
    run.train_to(70)
    assert target.running_var.max() < 5
    assert frozen.running_var.min() == 7


def test_a_load_stays_beside_older_damage():
    run = Patient().train_to(53)
    run.model[0].weight.data[0, 0] = 3e4
    run.train_to(60).model[1].load_state_dict({"weight": torch.ones(16) * 2}, strict=False)
    assert largest(run.train_to(65)) < 5
    assert run.model[1].weight.min() > 1.9


@pytest.mark.parametrize("before_a_save", [False, True])
def test_damage_that_ruins_the_loss_at_a_change_takes_the_change_along_and_says_so(before_a_save, capsys):
    run = Patient(corrupt=[60])
    good = run.train_to(50).weights()
    prune_in_place(run.train_to(60), 0)
    if before_a_save:
        rescuer(run.train_to(61).hook).rewind_before_save(None, lambda _: None)
    assert same(run.train_to(61 if before_a_save else 65).weights(), good)
    assert "what it wrote into older tensors is undone too" in capsys.readouterr().err


def test_a_weight_that_has_changed_its_shape_goes_back_with_all_the_others(capsys):
    run = Patient()
    run.optimizers[0].add_param_group({"params": [extra := nn.Parameter(torch.ones(2))]})
    good = run.train_to(50).weights()
    run.train_to(53).model[0].weight.data[0, 0] = 3e4
    prune_in_place(run.train_to(60), 3)
    extra.data = torch.ones(3)
    assert same(run.train_to(63).weights(), good)
    assert "is undone too" in capsys.readouterr().err


def test_a_high_loss_at_its_last_update_does_not_take_back_a_change():
    def patient():
        run = Patient().train_to(70)
        run.optimizers[0].param_groups[0]["lr"] = 2
        return run

    probe = patient()
    while not rescuer(probe.hook)._effects.rewound_at:
        assert probe.train_to(probe.passes + 1).passes < 90
    probe.hook.close()
    prune_in_place(run := patient().train_to(probe.passes - 1), 0)
    assert sparsity(run.train_to(probe.passes + 30)) == 0.5


@pytest.mark.parametrize("at", [69, 70, 72])
def test_a_leap_of_the_rate_beside_a_change_is_not_blamed_on_the_data(at, capsys):
    run = Patient()
    for step in range(90):
        run.train_to(step).optimizers[0].param_groups[0]["lr"] = 2 if step >= 70 else 0.01
        if step == at:
            prune_in_place(run, 0)
    output = capsys.readouterr().err
    assert "stood_down" in output
    assert "the data has changed" not in output.partition("stood_down")[0]
    assert sparsity(run) == 0.5


@pytest.mark.parametrize("through_data", [False, True])
def test_no_rewind_crosses_a_copy_to_a_target_network(through_data):
    run = Patient(corrupt=[66])
    run.model[2].target = target = nn.Linear(4, 16)
    run.train_to(60)
    if through_data:
        target.weight.data.copy_(run.model[0].weight.data)
    else:
        target.load_state_dict(run.model[0].state_dict())
    copied = target.weight.clone()
    assert largest(run.train_to(90)) < 5
    assert same(target.weight, copied)


def test_loaded_weights_stay_however_large_they_are():
    run = Patient().train_to(60)
    run.model[0].load_state_dict({name: 500 * value for name, value in run.model[0].state_dict().items()})
    assert run.train_to(100).model[0].weight.abs().max() > 100
    assert b"lrd" not in pickle.dumps(run.model)


def test_a_load_stays_done_among_writes_at_every_update():
    run = Patient(corrupt=[66])
    run.model[2].target = target = nn.Linear(4, 16)
    for step in range(1, 90):
        if step == 60:
            target.load_state_dict({name: value + 7 for name, value in target.state_dict().items()})
        with torch.no_grad():
            for weight in target.parameters():
                weight.mul_(0.999)
        run.train_to(step)
    assert largest(run) < 10
    assert target.weight.min() > 5


def test_writes_at_every_update_and_weights_that_are_put_back_cost_no_snapshot():
    run = Patient()
    ema = EMA(run.model, 0.9, optimizer=run.optimizers)
    for step in range(1, 60):
        run.train_to(step).model[0].weight.data.mul_(0.99)
        with torch.no_grad():
            run.model[3].weight.clamp_(-5, 5)
        if step == 40:
            with ema.applied():
                pass
    assert snapshots(run) == (0, 25, 50)


def test_magnitudes_read_any_kind_of_tensor():
    tensors = [
        torch.tensor([1, -6e4], dtype=torch.float16),
        torch.tensor([3e37, 3e37]),
        torch.tensor([1, -torch.inf], dtype=torch.bfloat16),
        torch.tensor([1.0, -2.0]).to(torch.float8_e4m3fn),
        torch.tensor([0.0, -3.0]).to_sparse(),
        torch.tensor([1 - 4j]),
        torch.tensor([7]),
        nn.Parameter(torch.tensor(-5.0)),
    ]
    assert Magnitudes(tensors).values() == pytest.approx([6e4, 3e37, torch.inf, 2, 3, 4, 0, 5])
