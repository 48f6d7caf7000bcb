"""The callbacks' actions, by each framework's own means."""

import os
import signal
import threading
from pathlib import Path

import pytest
import torch

from lrd.chain import Chain, Plateau
from lrd_client import lightning, transformers
from scenarios.frameworks import lightning_rig, transformers_rig
from scenarios.frameworks.rig import data, state_of
from support.trainer import receive
from support.waiting import until

pytestmark = pytest.mark.trainers


def ask(verb, *arguments, **options):
    return lambda hook: receive(hook, lambda: verb(*arguments, wait=False, **options))


def script(daemon):
    """A save at 2, an evaluation at 3, a pause at 5, and a cooldown that ends in a stop at 10."""
    control = daemon.control

    def unpause():
        with type(control)() as own:
            until(lambda: own.status().health == "paused")
            own.unpause()

    def pause(hook):
        ask(control.pause)(hook)
        threading.Thread(target=unpause).start()

    return {
        2: ask(control.save),
        3: ask(control.do, "eval"),
        5: pause,
        6: ask(control.cooldown, 4, then="stop"),
    }


def results(daemon):
    return {(e.action, e.step): e.result for e in daemon.control.history("train") if e.event == "done"}


def fit(module, *callbacks, **options):
    return lightning_rig.fit(module, *callbacks, **({"batches": 8, "validate": True} | options))


def test_lightning_saves_evaluates_pauses_and_stops(daemon):
    module = lightning_rig.Module(script(daemon), gamma=0.9)
    trainer = fit(module, lightning.LrdCallback(run="train"), min_epochs=3, accumulate_grad_batches=2)
    assert (trainer.global_step, state_of(daemon, "train"), module.meter.rates[-1]) == (10, "finished", 0)
    done = results(daemon)
    assert list(done) == [("save", 2), ("eval", 3), ("pause", 5), ("unpause", 5), ("stop", 10)]
    assert done["eval", 3] == "val_loss 1"
    assert torch.load(done["stop", 10], weights_only=False)["global_step"] == 10

    resumed, twin = lightning_rig.Module(gamma=0.9), lightning_rig.Module(gamma=0.9)
    fit(resumed, lightning.LrdCallback(run="train"), ckpt_path=done["save", 2], accumulate_grad_batches=2)
    fit(twin, accumulate_grad_batches=2)
    assert resumed.meter.rates == twin.meter.rates[2:]
    assert resumed.net.weight == twin.net.weight


def test_transformers_saves_evaluates_pauses_and_stops(daemon):
    run = transformers_rig.Run(transformers.LrdCallback(run="train"), script=script(daemon))
    assert (len(rates := run.train()), state_of(daemon, "train"), rates[-1]) == (10, "finished", 0)
    assert run.reporter.rates == rates  # no log was lost to an action
    done = results(daemon)
    assert list(done) == [("save", 2), ("eval", 3), ("pause", 5), ("unpause", 5), ("stop", 10)]
    assert "eval_flat 1" in done["eval", 3]
    assert [done["save", 2], done["stop", 10]] == [
        str(Path(f"out/checkpoint-{n}").absolute()) for n in (2, 10)
    ]

    resumed, twin = transformers_rig.Run(transformers.LrdCallback(run="train")), transformers_rig.Run()
    assert resumed.train(2) == twin.train()[2:]
    assert resumed.net.weight == twin.net.weight


def test_a_failed_save_does_not_end_either_training(daemon):
    def spoil(hook):
        for path in "checkpoints", "out/checkpoint-2":
            Path(path).parent.mkdir(exist_ok=True)
            Path(path).touch()
        ask(daemon.control.stop)(hook)

    assert fit(lightning_rig.Module({2: spoil}), lightning.LrdCallback(run="train")).global_step == 24
    assert len(transformers_rig.Run(transformers.LrdCallback(run="train"), script={2: spoil}).train()) == 12
    assert [e.event for e in daemon.control.history("train") if e.action] == ["accepted", "failed"] * 2


def test_an_evaluation_on_command_changes_no_rate_and_draws_no_number(daemon):
    looks = dict.fromkeys(range(1, 4), ask(daemon.control.do, "eval"))
    draws = []
    for script_ in looks, {}:
        script_ = script_ | {4: lambda hook: draws.append(torch.rand(1).item())}
        chain = Chain([Plateau(patience=0)])
        run = transformers_rig.Run(
            transformers.LrdCallback(chain, monitor="flat", run="train"), script=script_
        )
        assert set(run.train()) == {0.1}
        torch.manual_seed(0)
        module = lightning_rig.Module(script_)
        fit(module, lightning.LrdCallback(chain, monitor="val_loss", run="train"), max_epochs=1)
        assert set(module.meter.rates) == {0.1}
    assert draws[:2] == draws[2:]
    assert len([e for e in daemon.control.history("train") if e.event == "done"]) == 6


def test_sigterm_saves_and_stops_either_with_no_daemon():
    def preempt(hook):
        for pid in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
            if int(pid) in workers():
                os.system(f"kill -TERM {pid}")  # from another process, as a scheduler's is
        signal.raise_signal(signal.SIGTERM)

    def workers():
        return [child.pid for child in torch.multiprocessing.active_children()]

    before = signal.getsignal(signal.SIGTERM)
    callback = lightning.LrdCallback(stop_on=[signal.SIGTERM])
    trainer = lightning_rig.lightning.Trainer(callbacks=[callback], max_epochs=3, **lightning_rig.QUIET)
    loader = torch.utils.data.DataLoader(data(50), num_workers=1)
    trainer.fit(lightning_rig.Module({3: preempt}), loader)
    assert [path.name for path in Path("checkpoints").iterdir()] == ["epoch=0-step=3-lrd.ckpt"]

    callback = transformers.LrdCallback(stop_on=[signal.SIGTERM])
    assert len(transformers_rig.Run(callback, script={3: preempt}, dataloader_num_workers=1).train()) == 3
    assert Path("out/checkpoint-3/optimizer.pt").exists()
    assert signal.getsignal(signal.SIGTERM) == before
