"""The real daemon and the real lrctl, with the rate read from the weights."""

import json
import re
import subprocess
import sys

import pytest
from torch.optim import lr_scheduler as schedulers

from lrd import Refused
from lrd.chain import Chain, File, MultiStep, Socket, Warmup
from support.daemon import lrctl
from support.trainer import Trainer, untouched, weight
from support.waiting import until

EVERY_SCHEDULER = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.93),
    "StepLR": lambda o: schedulers.StepLR(o, 4, 0.7),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [7, 12, 20], 0.3),
    "ConstantLR": lambda o: schedulers.ConstantLR(o, 0.3, 9),
    "LinearLR": lambda o: schedulers.LinearLR(o, 0.1, 1, 22),
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o: schedulers.PolynomialLR(o, 40, 2),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 37),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 7),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 6),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.5, total_steps=40),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, factor=0.5, patience=3),
    "SequentialLR": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, 0.1, 1, 8), schedulers.ExponentialLR(o, 0.9)], [8]
    ),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(o, 0.5, 9), schedulers.ExponentialLR(o, 0.9)]
    ),
}
exponential = EVERY_SCHEDULER["ExponentialLR"]


class ByHand:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self):
        self.optimizer.param_groups[0]["lr"] *= 0.95


def test_the_table_has_every_scheduler_of_torch():
    assert set(EVERY_SCHEDULER) == set(schedulers.__all__) - {"LRScheduler"}


def test_an_override_holds_over_every_scheduler_and_clear_leaves_no_trace(daemon):
    for name, scheduler in {**EVERY_SCHEDULER, "by-hand": ByHand}.items():
        run = Trainer(scheduler=scheduler, run=name)
        run.update(5)
        run.send(daemon.control.set, 1e-4, run=name)
        run.update(10)
        run.send(daemon.control.clear, run=name)
        run.update(15)
        expected = untouched(scheduler, 30)
        assert run.rates == expected[:5] + [1e-4] * 10 + expected[15:], name


def test_file_beats_socket_beats_warmup_beats_multistep(daemon):
    run = Trainer(chain=Chain([Warmup(length=10**6), MultiStep(milestones=[2], gamma=0.5)]))
    run.update(4)
    assert run.rates == [0.1 * step / 10**6 for step in range(4)]
    assert run.during(lambda: lrctl("set", "1e-3")).returncode == 0
    assert run.update() == 1e-3
    run.write(daemon.signal_file(), "1e-5\n")
    assert run.update() == 1e-5
    status = json.loads(lrctl("status", "--json").stdout)
    assert (status["source"], status["lr"]) == ("file", 1e-5)
    rates = [(link["kind"], link["lr"]) for link in status["chain"]]
    warming = 0.1 * (len(run.rates) - 1) / 10**6
    assert rates == [("file", 1e-5), ("socket", 1e-3), ("warmup", warming), ("multistep", 0.05)]
    run.receive(daemon.signal_file().unlink)
    assert run.update() == 1e-3
    assert run.during(lambda: lrctl("clear")).returncode == 0
    assert run.update() == 0.1 * (len(run.rates) - 1) / 10**6


def test_multistep_takes_over_when_the_warmup_ends():
    run = Trainer(chain=Chain([Warmup(length=2), MultiStep(milestones=[1, 4], gamma=0.5)]))
    run.update(5)
    assert run.rates == [0.0, 0.05, 0.05, 0.05, 0.025]
    assert run.optimizer.param_groups[0]["lr"] == run.hook.lr == 0.025


def test_the_step_that_lrctl_prints_is_the_first_update_at_the_new_rate(daemon):
    run = Trainer()
    run.update()
    printed = run.during(lambda: lrctl("set", "1e-4")).stdout
    match = re.fullmatch(
        r"train: applied at step ([\d,]+), 1.00e-01 -> 1.00e-04 \(override \w+\)\n.*", printed, re.S
    )
    step = int(match[1].replace(",", ""))
    assert run.rates[step - 1 : step + 1] == [0.1, 1e-4]
    reply = json.loads(run.during(lambda: lrctl("clear", "--json")).stdout)
    assert (reply["outcome"], reply["previous_lr"], reply["lr"]) == ("applied", 1e-4, 0.1)
    assert run.rates[reply["step"] - 1 : reply["step"] + 1] == [1e-4, 0.1]


def test_scale_never_compounds(daemon):
    run = Trainer(scheduler=exponential)
    run.update()
    run.send(daemon.control.scale, 0.5, duration=10)
    run.update(15)
    plain = untouched(exponential, 16)
    assert run.rates == [plain[0], *(rate * 0.5 for rate in plain[1:11]), *plain[11:]]


def test_overrides_stack_in_order(daemon):
    run = Trainer()
    run.update()
    seen = []
    for verb, *value in ("scale", 0.5), ("scale", 0.5), ("set", 1e-4), ("scale", 0.5), ("undo",), ("undo",):
        run.send(getattr(daemon.control, verb), *value)
        seen.append(run.update())
    assert seen == [0.05, 0.025, 1e-4, 5e-5, 1e-4, 0.025]


@pytest.mark.parametrize("chain", [None, Chain()], ids=["own", "chain"])
def test_groups_keep_their_ratios_also_when_added_later(daemon, chain):
    run = Trainer([0.0125, 0.1], chain=chain, names=["backbone", "head"])
    run.update()
    run.send(daemon.control.set, 1e-3)
    run.update()
    assert run.group_rates[-1] == [1e-3 / 8, 1e-3]
    assert [(g.name, g.lr) for g in daemon.control.status().groups] == [
        ("backbone", 1e-3 / 8),
        ("head", 1e-3),
    ]
    assert "backbone" in lrctl("status").stdout
    run.optimizer.add_param_group({"params": [weight()], "lr": 0.2, "name": "new"})
    run.update()
    assert run.group_rates[-1] == [1e-3 / 16, 1e-3 / 2, 1e-3]
    run.send(daemon.control.clear)
    run.update()
    assert run.group_rates[-1] == run.hook.lrs == [0.0125, 0.1, 0.2]


def test_ratios_come_from_the_initial_rates_when_all_are_zero(daemon):
    run = Trainer([0.05, 0.1], lambda o: schedulers.StepLR(o, 1, 0.0))
    run.update(2)
    run.send(daemon.control.set, 1e-3)
    run.update()
    assert run.group_rates[-2:] == [[0.0, 0.0], [5e-4, 1e-3]]


def test_a_big_drop_applies_with_a_note(daemon):
    run = Trainer(1.0)
    run.update()
    assert "10,000 times lower" in run.during(lambda: lrctl("set", "1e-4")).stdout
    assert run.update() == 1e-4


def test_attaching_twice_keeps_step_and_overrides_and_scales_once(daemon):
    run = Trainer(scheduler=exponential)
    run.update(2)
    run.send(daemon.control.scale, 0.5)
    run.update(2)
    run.options = {}
    assert run.attach().step_count == 4
    run.update(3)
    plain = untouched(exponential, 7)
    assert run.rates == plain[:2] + [rate * 0.5 for rate in plain[2:]]
    assert [(summary.run, summary.state) for summary in daemon.control.runs()] == [("train", "running")]


def test_a_set_during_a_long_evaluation_is_pending_and_history_shows_when_it_applied(daemon):
    run = Trainer()
    run.update(3)
    result = run.receive(lambda: lrctl("set", "1e-3", "--timeout", "0.2", "--json"))
    reply = json.loads(result.stdout)
    assert (result.returncode, reply["outcome"], reply["step"]) == (3, "pending", None)
    repeated = lrctl("set", "1e-3", "--no-wait", "--json")
    assert (repeated.returncode, json.loads(repeated.stdout)["id"]) == (0, reply["id"])
    assert run.update() == 1e-3
    applied = until(lambda: [event for event in daemon.control.history() if event.event == "applied"])
    assert [(event.id, event.step) for event in applied] == [(reply["id"], 3)]


def test_a_request_sent_again_applies_once(daemon):
    run = Trainer()
    run.update()
    request = {"op": "scale", "factor": 0.5, "id": "once"}
    first = run.during(lambda: daemon.ask(request))
    daemon.kill()
    daemon.start()
    assert run.during(lambda: daemon.ask(request))["id"] == first["id"]
    run.during(lambda: daemon.control.scale(1))
    assert run.update() == 0.05


def test_a_higher_set_outranks_and_a_higher_scale_does_not(daemon):
    run = Trainer()
    run.update()
    run.write(daemon.signal_file(), "1e-5\n")
    result = run.during(lambda: lrctl("set", "1e-3"))
    assert result.returncode == 3
    assert f"Delete or edit {daemon.signal_file()}" in result.stdout
    assert [override.state for override in daemon.control.status().overrides] == ["active", "outranked"]
    run.write(daemon.signal_file(), "scale 0.5\n")
    reply = run.during(lambda: daemon.control.set(1e-2))
    assert (reply.outcome, reply.lr, run.update()) == ("applied", 5e-3, 5e-3)


def test_live_links_lie_where_the_chain_puts_them(daemon):
    run = Trainer(chain=Chain([Warmup(length=4), Socket(), File()]))
    run.update()
    run.write(daemon.signal_file(), "1e-5\n")
    run.send(daemon.control.scale, 0.5)
    run.update(5)
    assert run.rates == [0.1 * step / 4 for step in range(4)] + [5e-6, 5e-6]
    assert [e.message for e in daemon.control.history() if e.event == "outranked"] == [
        "the warmup link hides it"
    ] * 2


def test_a_chain_overrules_another_writer_with_one_warning(caplog):
    run = Trainer(scheduler=exponential, chain=Chain())
    run.update(4)
    assert run.rates == [0.1] * 4
    assert caplog.text.count("overrules") == 1


def test_a_daemon_started_later_takes_control(stopped_daemon, caplog):
    run = Trainer()
    assert run.update(3) == 0.1
    assert "no daemon answers" in caplog.text
    control = stopped_daemon.start().control
    until(control.runs, between=run.update)
    assert run.during(lambda: control.set(1e-3)).outcome == "applied"
    assert run.update() == 1e-3


def test_with_no_daemon_a_script_trains_and_exits_and_lrctl_says_how_to_start_one(tmp_path):
    script = tmp_path / "my model.py"
    script.write_text(
        "import torch, lrd_client\n"
        "w = torch.zeros(1, requires_grad=True); w.grad = torch.ones(1)\n"
        "o = torch.optim.SGD([w], lr=0.5); lrd_client.attach(o)\n"
        "for _ in range(4): o.step()\n"
        "print(w.item())\n"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "-2.0\n")
    assert re.fullmatch(r"lrd: run my-model, .*no daemon.*my-model\.lr.*\n", result.stderr)
    result = lrctl("set", "1e-4")
    assert result.returncode == 4
    assert "Start one with `lrd`" in result.stderr


def test_training_goes_on_while_the_daemon_is_frozen_or_dead(daemon):
    daemon.freeze()
    run = Trainer()
    assert run.update(50) == 0.1
    daemon.thaw()
    until(daemon.control.runs)
    run.during(lambda: daemon.control.set(1e-3))
    daemon.kill()
    assert run.update(50) == 1e-3


def test_every_acknowledged_override_survives_kill_9(daemon):
    run = Trainer()
    run.update()
    run.during(lambda: daemon.control.set(1e-2))
    run.hook.close()
    until(lambda: daemon.control.status().state == "finished")
    assert daemon.control.scale(0.5, run="train").outcome == "pending"
    daemon.kill()
    assert [o.text for o in daemon.start().control.status().overrides] == ["set 0.01", "scale 0.5"]
    run.attach()
    assert run.update() == 5e-3


def test_several_runs_need_a_name(daemon):
    first, second = Trainer(run="generator"), Trainer(run="critic")
    first.update(), second.update()
    result = lrctl("set", "1e-3")
    assert result.returncode == 1
    assert "critic, generator" in result.stderr
    assert second.during(lambda: lrctl("set", "1e-3", LRD_RUN="critic")).returncode == 0
    assert (first.update(), second.update()) == (0.1, 1e-3)
    with pytest.raises(Refused, match="Did you mean 'critic'"):
        daemon.control.set(1e-3, run="critik")
    runs = json.loads(lrctl("runs", "--json").stdout)
    assert [(entry["run"], entry["state"]) for entry in runs] == [
        ("critic", "running"),
        ("generator", "running"),
    ]


def test_a_name_used_again_closes_the_earlier_hook(daemon, caplog):
    first = Trainer(chain=Chain(lr=0.5))
    first.update()
    second = Trainer()
    second.update()
    assert "used again" in caplog.text
    second.send(daemon.control.set, 1e-3)
    assert (first.update(), second.update(), first.hook.step_count) == (0.5, 1e-3, 1)


def test_the_hook_prints_one_line_at_the_start_and_one_for_each_change(daemon, capsys):
    run = Trainer()
    run.update(3)
    run.send(daemon.control.set, 1e-3)
    run.update(3)
    assert capsys.readouterr().err.splitlines() == [
        f"lrd: run train, from step 0: the daemon answered; signal file {daemon.signal_file()}; "
        "rate 1.00e-01, with no override",
        "lrd: train: step 3, 1.00e-01 -> 1.00e-03: set 1e-3 (socket)",
    ]


def test_lrd_never_imports_torch():
    code = (
        "import importlib, pkgutil, sys, lrd\n"
        "names = [m.name for m in pkgutil.walk_packages(lrd.__path__, 'lrd.') if '__main__' not in m.name]\n"
        "[importlib.import_module(name) for name in names]\n"
        "print(len(names) > 20, [name for name in ('torch', 'lrd_client') if name in sys.modules])\n"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "True []\n"
