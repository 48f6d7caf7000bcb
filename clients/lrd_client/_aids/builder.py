"""A torch optimizer from a mapping or a config file."""

import inspect
import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lrd._errors import Refused, suggest
from lrd._positions import count
from lrd._text import number, plain, quoted
from lrd.config._door import OptimizerConfig, read_optimizer, truth
from lrd_client._aids.gradient_rule import GradientRule

_OWN_SETTINGS = ("clip_norm", "l1", "l2", "exempt_bias_and_norm")
_NORM_CLASS = re.compile(r"Norm(?![a-z])")


def build_optimizer(
    model: nn.Module, config: Mapping[str, Any] | str | os.PathLike[str], **settings: Any
) -> Optimizer:
    """A plain torch optimizer for `model`'s trainable parameters.

    `config` is a file or a mapping: lrd's `[optimizer]` section, a document that holds one, or a
    PaddleDetection, DBNet or MolCRAFT config. `settings`, named as in lrd's section, win over it.
    """
    if not isinstance(model, nn.Module):
        raise Refused(f"build_optimizer takes a torch.nn.Module, not {quoted(model)}", "Pass the model.")
    wanted = read_optimizer(config, settings)
    try:
        optimizer = _build(model, wanted)
    except Refused as refusal:
        raise refusal if isinstance(config, Mapping) else refusal._at(plain(os.fspath(config))) from None
    for message in wanted.warnings:
        warnings.warn(message, stacklevel=2)
    return optimizer


def _build(model: nn.Module, wanted: OptimizerConfig) -> Optimizer:
    kind = _optimizer_class(wanted.name)
    options = _options(kind, wanted.options)
    _check_pairings(model, kind, wanted, options)
    groups = _groups(model, kind, wanted.exempt_bias_and_norm)
    try:
        optimizer = kind(groups, **options)
    except (ValueError, RuntimeError, TypeError) as error:
        raise Refused(
            f"{kind.__name__} rejects this: {plain(str(error)).rstrip('.')}",
            f"See the documentation of torch.optim.{kind.__name__}.",
        ) from None
    if wanted.clip_norm is not None or wanted.l1 or wanted.l2:
        exempt = len(groups) - 1 if groups[-1].get("name") == "no_decay" else None
        GradientRule(wanted.clip_norm, wanted.l1, wanted.l2, exempt).install(optimizer)
    return optimizer


def _optimizer_class(name: str) -> type[Optimizer]:
    classes = {
        known: kind
        for known, kind in vars(torch.optim).items()
        if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
    }
    for known, kind in classes.items():
        if known.lower() == name.lower().removeprefix("torch.optim."):
            return kind
    raise Refused(f"torch.optim has no optimizer {quoted(name)}", suggest(name, sorted(classes)))


def _options(kind: type[Optimizer], given: Mapping[str, Any]) -> dict[str, Any]:
    """The class's keywords, each in the type that it expects: a file's `1e-8` or `false` may be text."""
    accepted = dict(inspect.signature(kind).parameters)
    del accepted["params"]
    options = {}
    for name, value in given.items():
        if name not in accepted:
            remedy = suggest(name, [*accepted, *_OWN_SETTINGS])
            raise Refused(f"{kind.__name__} has no setting {quoted(name)}", remedy)
        if value is not None:
            options[name] = _typed(value, accepted[name])
    return options


def _typed(value: Any, parameter: inspect.Parameter) -> Any:
    name, default = parameter.name, parameter.default
    types = re.findall(r"\w+", str(parameter.annotation))
    if isinstance(default, tuple):
        if not isinstance(value, list | tuple) or len(value) != len(default):
            raise Refused(
                f"{name} takes {len(default)} numbers, not {quoted(value)}", f"Write it like {list(default)}."
            )
        pairs = zip(value, default, strict=True)
        return tuple(None if part is None and usual is None else number(part, name) for part, usual in pairs)
    if "bool" in types:
        return truth(value, name)
    if "str" in types:
        return str(value)
    if "int" in types:
        return count(value, name)
    checked = number(value, name)
    return value if isinstance(value, torch.Tensor) else checked  # a compiled step wants a tensor rate


def _check_pairings(
    model: nn.Module, kind: type[Optimizer], wanted: OptimizerConfig, options: Mapping[str, Any]
) -> None:
    """Refuse now what would otherwise go wrong in the middle of training."""
    used = [name for name in _OWN_SETTINGS if getattr(wanted, name)]
    if kind is torch.optim.LBFGS and used:
        raise Refused(
            f"LBFGS cannot be used with {used[0]}: it needs one group, and the true gradient of its loss",
            f"Drop {used[0]}. A penalty can be added to the loss in the closure.",
        )
    own = inspect.signature(kind).parameters.get("weight_decay")
    decay = options.get("weight_decay", own.default if own else 0)
    if wanted.l2 and decay:
        raise Refused(
            f"l2 and {kind.__name__}'s weight_decay of {decay:g} would both decay the weights",
            "Drop l2, or set weight_decay to 0.",
        )
    if wanted.l1 or wanted.l2 or decay:
        for name, module in model.named_modules():
            embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
            if embedding and module.sparse and any(p.requires_grad for p in module.parameters()):
                raise Refused(
                    f"{quoted(name or 'the model')} has sparse gradients, which cannot be regularised",
                    "Build it with sparse=False, or drop l1, l2 and weight_decay.",
                )


def _groups(model: nn.Module, kind: type[Optimizer], exempt_bias_and_norm: bool) -> list[dict[str, Any]]:
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    if not trainable:
        raise Refused("the model has no trainable parameters", "Set requires_grad on those to train.")
    if not exempt_bias_and_norm:
        return [{"params": trainable}]
    exempt = {
        id(weight)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if "bias" in name.split("_") or _belongs_to_norm(module, weight)
    }
    decay = {"name": "decay", "params": [weight for weight in trainable if id(weight) not in exempt]}
    rest: dict[str, Any] = {"name": "no_decay", "params": [w for w in trainable if id(w) in exempt]}
    if "weight_decay" in inspect.signature(kind).parameters:
        rest["weight_decay"] = 0.0
    return [group for group in (decay, rest) if group["params"]]


def _belongs_to_norm(module: nn.Module, weight: nn.Parameter) -> bool:
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return True
    # Libraries write their own, such as LlamaRMSNorm. The shape rules out the likes of WeightNormConv.
    named_so = any(_NORM_CLASS.search(base.__name__) for base in type(module).__mro__)
    return named_so and (nn.parameter.is_lazy(weight) or sum(size > 1 for size in weight.shape) <= 1)
