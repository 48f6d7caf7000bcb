"""Actions by the means of Lightning's `Trainer`. They run at the end of a training batch."""

import os
import signal
from collections.abc import Collection
from functools import partial
from typing import Any

from lrd_client._actions.performance import Function
from lrd_client._frameworks.evaluation import metrics_text, same_dice


def functions(trainer: Any) -> dict[str, Function]:
    offered: dict[str, Function] = {"save": partial(_save, trainer)}
    if trainer.enable_validation:
        offered["eval"] = partial(_validate, trainer)
    return offered


def stop(trainer: Any) -> None:
    """`should_stop` alone waits for `min_epochs` and validates first. A preempted job cannot."""
    loop = trainer.fit_loop
    trainer.should_stop, loop.min_epochs, loop.epoch_loop.min_steps = True, 0, None
    loop.epoch_loop._skip_next_val = True


def disarm(trainer: Any, signals: Collection[int]) -> None:
    """Lightning's own handler ends the job on SIGTERM, before the ranks can agree on where to save."""
    for number in signals:
        if (chained := getattr(signal.getsignal(number), "signal_handlers", None)) is not None:
            own = trainer._signal_connector
            chained[:] = [handler for handler in chained if getattr(handler, "__self__", None) is not own]


def _save(trainer: Any) -> str:
    """Beside the trainer's other checkpoints, and named as they are by default."""
    folder = getattr(trainer.checkpoint_callback, "dirpath", None)
    folder = folder or os.path.join(trainer.default_root_dir, "checkpoints")  # noqa: PTH118 (it may be a URL)
    path = f"{folder}/epoch={trainer.current_epoch}-step={trainer.global_step}-lrd.ckpt"
    trainer.save_checkpoint(path)
    return path


def _validate(trainer: Any) -> str:
    """As Lightning validates in the middle of an epoch."""
    loop, logs = trainer.fit_loop.epoch_loop.val_loop, trainer._logger_connector
    module = trainer.lightning_module
    modes = [(part, part.training) for part in module.modules()]
    earlier = logs._first_loop_iter, logs._current_fx, module._current_fx_name
    trainer.validating = True
    try:
        with same_dice():
            results = loop.run()
    finally:
        trainer.training = True
        logs._first_loop_iter, logs._current_fx, module._current_fx_name = earlier
        for part, training in modes:  # the loop puts them back only if it does not raise
            part.training = training
    return metrics_text({name: value for result in results for name, value in result.items()})
