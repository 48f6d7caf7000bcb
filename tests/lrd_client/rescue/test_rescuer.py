import copy
import gc
import weakref
from functools import partial

import pytest
import torch

import lrd
from lrd_client import Rescue, attach, find_lr
from lrd_client._rescue import memory
from support.patient import Patient, adamw, batch, network, same


def test_the_first_line_states_the_memory(capsys):
    run = Patient(rescue={"snapshots": 10}).train_to(1)
    weights, states, _ = run.state()
    tensors = [*weights.values(), *(tensor for state in states[0].values() for tensor in state.values())]
    size = 10 * sum(tensor.nbytes for tensor in tensors)
    assert (
        f"rescue keeps 10 snapshots in {size / 1000:.1f} kB of host" in capsys.readouterr().err.split("\n")[0]
    )


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/task", {"job/memory.max": 9000, "job/memory.current": 6000, "job/task/memory.max": "max"}),
        (
            "4:memory:/job",
            {"memory/job/memory.limit_in_bytes": 9000, "memory/job/memory.usage_in_bytes": 6000},
        ),
    ],
)
def test_too_little_memory_in_a_control_group_is_refused_at_attach(line, files, tmp_path, monkeypatch):
    prefix = "total_" if "memory:" in line else ""
    stat = next(iter(files)).rpartition("/")[0] + "/memory.stat"
    for name, content in {
        **files,
        stat: f"{prefix}inactive_file 1000\n{prefix}active_file 500",
        "own": line,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    with pytest.raises(lrd.Refused, match=r"need 6.7 kB of host memory, and 4.5 kB is free.*snapshots=2\)"):
        Patient()
    assert Patient(rescue={"snapshots": 2}).train_to(3).hook.step_count == 3


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (lambda model, optimizer: Rescue(optimizer), "takes a torch.nn.Module"),
        (lambda model, optimizer: Rescue(model, snapshots=1), "snapshots"),
        (lambda model, optimizer: Rescue(model, every=0), "every"),
        (lambda model, optimizer: Rescue(model, automatic="no"), "True or False"),
        (lambda model, optimizer: attach(optimizer, rescue=True), r"rescue=Rescue\(model\)"),
        (lambda model, optimizer: attach(optimizer, rescue=Rescue(network())), "none of the optimizer's"),
        (lambda model, optimizer: attach(optimizer, rescue=Rescue(model), manual=True), "manual=True"),
        (lambda model, optimizer: attach(optimizer, rescue=Rescue(model)).before_step(), "before_step"),
        (lambda model, optimizer: attach(optimizer, rescue=Rescue(model)).join_hook(), "Join"),
    ],
)
def test_what_cannot_work_is_refused_by_name(wrong, words):
    model = network()
    with pytest.raises(lrd.Refused, match=words):
        wrong(model, adamw(model.parameters()))


def test_with_no_end_to_it_the_weights_are_good_when_it_raises():
    run = Patient(nan=range(70, 1000))
    good = run.train_to(50).weights()
    with pytest.raises(lrd.LrdError, match="rescue has given up on train at step 17"):
        run.train_to(1000)
    assert same(run.weights(), good)


@pytest.mark.parametrize("runs_actions", [True, False])
def test_a_script_that_reads_should_stop_is_stopped(runs_actions):
    saved = []
    run = Patient(actions={"save": lambda: saved.append(run.weights())})
    run.train_to(70).optimizers[0].param_groups[0]["lr"] = 1e6
    while not run.hook.should_stop:
        assert run.train_to(run.passes + 1).passes < 400
        if runs_actions:
            run.hook.run_actions()
    assert max(weight.abs().max() for weight in run.weights()) < 2
    assert same(saved, [run.weights()] if runs_actions else [])


def test_a_cut_and_its_end_survive_a_resume_from_just_before_the_cut():
    run = Patient().train_to(70)
    run.optimizers[0].param_groups[0]["lr"] = 2
    while run.passes == 70 or run.hook.lr == 2:
        checkpoint = copy.deepcopy([run.model.state_dict(), run.optimizers[0].state_dict()])
        assert run.train_to(run.passes + 1).passes < 100
    cut_at = run.passes - 1
    run.hook.close()

    resumed = Patient()
    resumed.model.load_state_dict(checkpoint[0])
    resumed.optimizers[0].load_state_dict(checkpoint[1])
    resumed.passes = cut_at
    assert resumed.train_to(cut_at + 1).hook.lr == 0.01
    resumed.optimizers[0].param_groups[0]["lr"] = 0.01
    assert resumed.train_to(cut_at + 2).hook.lr < 0.001
    assert resumed.train_to(cut_at + 30).hook.lr == 0.01
    assert resumed.is_well()


def test_on_an_opinion_with_no_end_it_stands_down_and_never_raises(capsys):
    run = Patient().train_to(100)
    plain = run.loss

    def loss():  # any update makes it worse, at any rate
        return plain() + 5 * (run.optimizers[0].state[run.model[3].bias]["step"] > 100)

    run.loss = loss
    assert run.train_to(500).hook.lr == 0.01
    output = capsys.readouterr().err
    assert output.count("stood_down at step") == 1
    assert "rewound" not in output.partition("stood_down at step")[2]
    assert run.is_well()
    assert not run.hook.should_stop


def test_a_load_drops_the_snapshots_of_the_weights_that_it_replaces():
    run = Patient(corrupt=[101])
    checkpoint = copy.deepcopy([run.train_to(60).model.state_dict(), run.optimizers[0].state_dict()])
    loaded = run.weights()
    run.train_to(100).model.load_state_dict(checkpoint[0])
    run.optimizers[0].load_state_dict(checkpoint[1])
    assert same(run.train_to(110).weights(), loaded)


def test_changed_data_is_said_once_and_is_no_divergence(capsys):
    run = Patient().train_to(200)
    baseline = run.loss
    run.loss = lambda: baseline() + 10
    run.train_to(400).hook.state_dict()
    output = capsys.readouterr().err
    assert (output.count("the data has changed"), "diverged" in output, run.hook.lr) == (1, False, 0.01)


def test_ten_nan_gradients_are_non_finite_though_the_loss_is_not(capsys):
    run = Patient().train_to(60)
    run.model[3].bias.register_hook(lambda gradient: gradient * torch.nan if run.passes <= 70 else None)
    assert run.train_to(120).is_well()
    assert capsys.readouterr().err.count("non_finite at step 71") == 1


def test_without_automatic_nothing_is_skipped():
    assert Patient(nan=[2], rescue={"automatic": False}).train_to(30).weights()[0].isnan().all()


def test_a_script_that_records_no_loss_is_told_and_still_gets_its_skips(capsys):
    run = Patient(nan=[3])
    run.hook.record = lambda loss: None
    assert run.train_to(110).is_well()
    assert "Call hook.record(loss=loss)" in capsys.readouterr().err


def test_a_sweep_that_explodes_is_not_rescued(capsys):
    run = Patient().train_to(40)
    before = run.weights()

    def train_step(pair):
        run.model.zero_grad()
        (loss := (run.model(pair[0]) - pair[1]).square().mean()).backward()
        run.optimizers[0].step()
        run.hook.record(loss=loss)
        return loss

    find_lr(run.model, run.optimizers[0], [batch(0)], train_step)
    assert same(run.weights(), before)
    assert run.train_to(60).hook.step_count == 60
    assert "rewound" not in capsys.readouterr().err


def test_it_keeps_no_optimizer_alive():
    run = Patient().train_to(30)
    optimizer, hook = weakref.ref(run.optimizers[0]), run.hook
    del run
    gc.collect()
    assert optimizer() is None
    assert "closed" in repr(hook)


def spoil(run, steps):
    """Harm that comes back after each rewind during `steps`, as from a rate that is a little too high."""
    plain = run.loss

    def loss():
        value = plain()
        if run.passes in steps and run.optimizers[0].state[run.model[3].bias]["step"] > steps.start:
            value = value + 5
        return value

    run.loss = loss
    return run


def train_to_rate(run, rate, before):
    while run.hook.lr != rate:
        assert run.train_to(run.passes + 1).passes < before
    run.loss = partial(Patient.loss, run)
    return run


def cut_twice(**options):
    return train_to_rate(spoil(Patient(**options), range(100, 300)), 0.0025, 300)


@pytest.mark.parametrize("group", [None, 0])
def test_easing_a_cut_never_lowers_a_rate_that_was_set_since(group):
    run = cut_twice(build=lambda weights: adamw([{"params": weights[:2]}, {"params": weights[2:]}]))
    run.hook.set(0.004, group=group, duration=120)
    assert {run.train_to(run.passes + 1).hook.lr for _ in range(120)} == {0.004}
    assert run.train_to(run.passes + 130).hook.lr == 0.01


def test_trouble_at_a_rate_that_was_set_over_a_cut_cuts_that_rate():
    run = cut_twice()
    run.hook.set(2, force=True)
    train_to_rate(run, 2 * 0.0013, run.passes + 40)


@pytest.mark.parametrize("automatic", [True, False])
def test_weights_that_it_protects_are_not_said_to_be_lost(automatic, capsys):
    Patient(nan=range(30, 45), rescue={"automatic": automatic}).train_to(45).hook.close()
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "non_finite at" in line)
    assert ("Rescue is on" in line, "probably lost" in line) == (automatic, not automatic)


def test_its_state_outlives_the_optimizer():
    run = Patient(corrupt=[70]).train_to(100)
    hook, state = run.hook, run.hook.state_dict()["rescue"]
    del run
    gc.collect()
    assert "closed" in repr(hook)
    assert hook.state_dict()["rescue"] == state
    assert state["memory"]["proofs"] == 1
