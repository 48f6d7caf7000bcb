"""Actions by the means of transformers' `Trainer`. They run at the end of a step.

A callback can ask for a save by setting a flag. But an error in that save would end the training, and the
ranks could not learn of it from each other. So these call what the Trainer calls when it sees the flag.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lrd_client._actions.performance import Function
from lrd_client._frameworks.evaluation import metrics_text, same_dice


def functions(trainer: Any) -> dict[str, Function]:
    offered: dict[str, Function] = {"save": partial(_save, trainer)}
    if trainer.eval_dataset is not None:
        offered["eval"] = partial(_evaluate, trainer)
    return offered


def _save(trainer: Any) -> str:
    trial = getattr(trainer, "_trial", None)  # of a hyperparameter search, which has a folder for each
    with _flags_kept(trainer):
        trainer._save_checkpoint(trainer.model_wrapped, trial)
        trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
    folder = os.path.join(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")  # noqa: PTH118
    return os.path.abspath(folder)  # noqa: PTH100


def _evaluate(trainer: Any) -> str:
    with _flags_kept(trainer), same_dice():
        metrics = trainer.evaluate()
    timings = "_runtime", "_per_second", "_preparation_time", "epoch"
    return metrics_text({name: value for name, value in metrics.items() if not name.endswith(timings)})


@contextmanager
def _flags_kept(trainer: Any) -> Iterator[None]:
    """The logging, evaluation and save that were planned for this step still follow."""
    planned = {
        name: getattr(trainer.control, name) for name in ("should_log", "should_evaluate", "should_save")
    }
    try:
        yield
    finally:
        vars(trainer.control).update(planned)
