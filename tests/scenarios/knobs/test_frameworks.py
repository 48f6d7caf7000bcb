"""`clip` under Lightning and transformers, against twins that write the framework's own setting."""

import pytest

from scenarios.frameworks.rig import send
from support.daemon import lrctl

pytestmark = [pytest.mark.trainers, pytest.mark.filterwarnings("ignore")]

# `send` runs after that many updates. The next has read its `clip` by the time that it takes the news.
SET, CLEARED = 3, 7
STEERED = range(SET + 1, CLEARED + 1)


def under_lightning(*, clip, by_hand=None, script=None, accumulate=1, **keywords):
    lightning = pytest.importorskip("lightning")
    from lrd_client.lightning import LrdCallback
    from scenarios.frameworks.lightning_rig import Module, fit

    class ByHand(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            trainer.gradient_clip_val = by_hand if trainer.global_step in STEERED else clip

    module, callback = Module(script), LrdCallback(**keywords) if by_hand is None else ByHand()
    trainer = fit(
        module, callback, batches=4 * accumulate, gradient_clip_val=clip, accumulate_grad_batches=accumulate
    )
    assert trainer.gradient_clip_val == clip
    return module.meter.rates, module.net.weight.item()


def under_transformers(*, clip, by_hand=None, script=None, accumulate=1, **keywords):
    transformers = pytest.importorskip("transformers")
    from lrd_client.transformers import LrdCallback
    from scenarios.frameworks.transformers_rig import Run

    class ByHand(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            args.max_grad_norm = by_hand if state.global_step in STEERED else clip or 0

    callback = LrdCallback(**keywords) if by_hand is None else ByHand()
    options = {"max_grad_norm": clip or 0, "gradient_accumulation_steps": accumulate}
    run = Run(callback, script=script, examples=4 * accumulate, **options)
    rates = run.train()
    assert run.trainer.args.max_grad_norm == (clip or 0)
    return rates, run.net.weight.item()


@pytest.mark.parametrize("train", [under_lightning, under_transformers])
@pytest.mark.parametrize(("own", "value", "accumulate"), [(2.0, 0.5, 1), (None, 0.5, 2), (1.0, 0, 1)])
def test_clip_matches_its_twin_live_and_in_a_replay(
    daemon, tmp_path, monkeypatch, train, own, value, accumulate
):
    monkeypatch.chdir(tmp_path)
    options, control = {"clip": own, "accumulate": accumulate}, daemon.control
    script = {SET: send(control.set, knobs={"clip": value}), CLEARED: send(control.clear, "clip")}
    twin = train(by_hand=value, **options)
    assert train(script=script, run="train", **options) == twin != train(by_hand=own or 0, **options)
    moves = [(event.step, event.knobs) for event in control.history("train") if event.knobs]
    assert moves == [(STEERED.start, {"clip": value}), (STEERED.stop, {"clip": own or 0})]
    (tmp_path / "export.json").write_text(lrctl("export", "--run", "train").stdout)
    assert train(replay="export.json", **options) == twin


def test_clip_holds_from_the_first_update_of_a_resume(tmp_path, monkeypatch):
    pytest.importorskip("lightning"), pytest.importorskip("transformers")
    from lrd_client import lightning, transformers
    from scenarios.frameworks.lightning_rig import Module, fit
    from scenarios.frameworks.transformers_rig import Run

    monkeypatch.chdir(tmp_path)
    script = {2: lambda hook: hook.set(knobs={"clip": 0.25})}
    whole = Module(script)
    fit(whole, lightning.LrdCallback(), gradient_clip_val=1.0)
    fit(Module(script), lightning.LrdCallback(), gradient_clip_val=1.0, max_epochs=1).save_checkpoint(
        "one.ckpt"
    )
    fit(resumed := Module(), lightning.LrdCallback(), gradient_clip_val=1.0, ckpt_path="one.ckpt")
    assert resumed.meter.rates == whole.meter.rates[4:]
    assert whole.meter.rates[4] < whole.meter.rates[0] / 3

    options = {"max_grad_norm": 1.0, "save_strategy": "steps", "save_steps": 4}
    rates = Run(transformers.LrdCallback(), script=script, **options).train()
    assert Run(transformers.LrdCallback(), **options).train(4) == rates[4:]
    assert rates[4] < rates[0] / 3
