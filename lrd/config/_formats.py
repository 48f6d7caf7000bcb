"""Telling whose config a document is, by keys that only one project uses.

Nearly every trainer has an `optimizer` and a `learning_rate`, so those alone prove nothing.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lrd._errors import Refused
from lrd.config._source import Origin
from lrd.config._values import dig

_LAUNCH = "Keep the file for {tool}, and start the training with `lrctl run -- COMMAND` to steer it."
_CALLBACK = " In a script of your own, give the Trainer an lrd_client.transformers.LrdCallback."


class _Tool(NamedTuple):
    name: str
    # Any one mark is enough. A mark is one or more dotted paths, which must all be there.
    marks: tuple[str, ...]
    also: str = ""  # another way to use lrd there
    # Its keys are plain words at the top, which a user's own config may hold beside an [optimizer] section.
    flat: bool = False


_TOOLS = (
    _Tool("LLaMA-Factory", ("finetuning_type", "cutoff_len", "stage model_name_or_path"), flat=True),
    _Tool(
        "axolotl",
        ("base_model", "sequence_len micro_batch_size", "optimizer learning_rate lr_scheduler"),
        flat=True,
    ),
    _Tool(
        "transformers",
        ("per_device_train_batch_size", "lr_scheduler_type", "num_train_epochs", "model_name_or_path"),
        _CALLBACK,
        flat=True,
    ),
    _Tool("Accelerate", ("compute_environment", "distributed_type num_processes"), flat=True),
    _Tool("Ultralytics", ("lr0 lrf",), flat=True),
    _Tool("timm", ("opt sched",), flat=True),
    _Tool(
        "DeepSpeed",
        (
            *("zero_optimization", "train_micro_batch_size_per_gpu", "steps_per_print"),
            *("optimizer.type optimizer.params", "scheduler.type scheduler.params"),
            *("train_batch_size fp16.enabled", "train_batch_size bf16.enabled"),
        ),
        " In a script of your own, call attach(engine).",
    ),
    _Tool(
        "torchtitan",
        (
            *("job.dump_folder", "model.flavor", "parallelism.data_parallel_shard_degree"),
            *("lr_scheduler.warmup_steps training.steps", "optimizer.name training.max_norm"),
        ),
        " In a script of your own, call attach(container) on its optimizers.",
    ),
    _Tool("torchtune", ("optimizer._component_", "model._component_")),
    _Tool("Hydra", ("optimizer._target_", "model.optimizer._target_", "train.optimizer._target_")),
    _Tool(
        "Lightning",
        ("seed_everything trainer", "optimizer.class_path", "model.class_path"),
        " In a script of your own, give the Trainer an lrd_client.lightning.LrdCallback.",
    ),
    _Tool("NeMo", ("exp_manager", "model.optim.sched")),
    _Tool("Composer", ("max_duration global_train_batch_size", "scheduler.t_warmup")),
    _Tool("Detectron2", ("SOLVER.BASE_LR", "MODEL.META_ARCHITECTURE", "MODEL.WEIGHTS")),
    _Tool("MMEngine", ("optim_wrapper", "param_scheduler")),
)


def recognise(document: Mapping[str, Any]) -> Origin | None:
    """The format of `document`, or None if nothing marks one. Another tool's config is refused."""
    if "chain" in document:
        return "lrd"
    if "LearningRate" in document or "OptimizerBuilder" in document:
        return "PaddleDetection"
    if isinstance(document.get("define"), list | tuple) or _has(document, "learning_rate.class"):
        return "DBNet"
    for tool in _TOOLS:
        if tool.flat and isinstance(document.get("optimizer"), Mapping):
            continue
        if mark := next((mark for mark in tool.marks if _has(document, mark)), None):
            raise Refused(
                f"it is another tool's file: a config for {tool.name} (it has {mark.replace(' ', ', ')}), "
                "which lrd does not read",
                _LAUNCH.format(tool=tool.name) + tool.also,
            )
    if (
        "optimizer_args" in document
        or isinstance(document.get("learning_rate"), Mapping)
        or _has(document, "train.scheduler.learning_rate")
    ):
        return "DBNet"
    if _has(document, "train.scheduler") or _has(document, "train.optimizer"):
        return "MolCRAFT"
    return None


def _has(document: Mapping[str, Any], mark: str) -> bool:
    return all(dig(document, *path.split(".")) is not None for path in mark.split())
