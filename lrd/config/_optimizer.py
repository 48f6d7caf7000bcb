"""The optimizer sections of lrd's, PaddleDetection's, DBNet's and MolCRAFT's files, in torch's terms.

Each foreign section is first translated into the settings of lrd's own, and all are then checked alike.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lrd._errors import Refused, suggest
from lrd._text import non_negative, number, plain, quoted
from lrd.config._document import Tagged, read_document

_Settings = dict[str, Any]

_HOW = 'Write an [optimizer] section with a line such as name = "AdamW".'
_PADDLE_TYPES: dict[str, tuple[str, _Settings]] = {  # torch's class, and Paddle's keys with their defaults
    "Momentum": ("SGD", {"momentum": 0.9, "use_nesterov": False}),
    "SGD": ("SGD", {}),
    "Adam": ("Adam", {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}),
    "RMSProp": ("RMSprop", {"rho": 0.95, "epsilon": 1e-6, "momentum": 0.0, "centered": False}),
}
_TORCH_KEYS = {"use_nesterov": "nesterov", "epsilon": "eps", "rho": "alpha"}
_RMSPROP_DIFFERS = (
    "torch's RMSprop adds epsilon after the square root, and Paddle's RMSProp before it, "
    "so the updates differ where gradients are small."
)


@dataclass(frozen=True)
class OptimizerConfig:
    name: str
    options: _Settings  # keywords for the torch class, which only the builder can check
    clip_norm: float | None
    l1: float
    l2: float
    exempt_bias_and_norm: bool
    warnings: list[str]


def read_optimizer(
    config: Mapping[str, Any] | str | os.PathLike[str], overrides: Mapping[str, Any]
) -> OptimizerConfig:
    if isinstance(config, Mapping):
        return _read(config, overrides)
    if not isinstance(config, str | os.PathLike):
        raise Refused(f"config must be a path or a mapping, not {quoted(config)}", 'Try {"name": "AdamW"}.')
    document = read_document(config)
    try:
        return _read(document, overrides)
    except Refused as refusal:
        raise refusal._at(plain(os.fspath(config))) from None


def truth(value: object, name: str) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise Refused(f"{name} cannot be {quoted(value)}", "Write true or false.")
    return word in ("true", "1")


def _read(document: Mapping[str, Any], overrides: Mapping[str, Any]) -> OptimizerConfig:
    warnings: list[str] = []
    train = document.get("train")
    if isinstance(document.get("optimizer"), Mapping):
        settings = _own(document)
    elif "OptimizerBuilder" in document:
        settings = _paddle(document, warnings)
    elif document.keys() & {"define", "optimizer_args", "learning_rate"} and "name" not in document:
        settings = _dbnet(document)
    elif isinstance(train, Mapping) and "optimizer" in train:
        settings = _molcraft(train, overrides, warnings)
    elif "name" in document or "name" in overrides:
        settings = dict(document)
    else:
        raise Refused("there is no optimizer section, and no optimizer's name", _HOW)
    return _checked({**settings, **overrides}, warnings)


def _checked(settings: _Settings, warnings: list[str]) -> OptimizerConfig:
    for key, value in settings.items():
        if isinstance(value, Tagged):
            raise Refused(
                f"{plain(key)} is the placeholder {quoted(value)}",
                f"Write a value there, or pass {plain(key)}=... to build_optimizer.",
            )
    name = settings.pop("name", None)
    if not isinstance(name, str):
        raise Refused("the optimizer has no name" if name is None else f"name is {quoted(name)}", _HOW)
    for key in "lr", "weight_decay", "l1", "l2":
        if settings.get(key) is not None:
            non_negative(settings[key], key)
    clip_norm, l1, l2, exempt = (
        None if _is_none(value := settings.pop(key, None)) else check(value, key)
        for key, check in (
            ("clip_norm", _clip_norm),
            ("l1", number),
            ("l2", number),
            ("exempt_bias_and_norm", truth),
        )
    )
    return OptimizerConfig(name.strip(), settings, clip_norm, l1 or 0.0, l2 or 0.0, bool(exempt), warnings)


def _clip_norm(value: object, name: str) -> float:
    limit = number(value, name)
    if limit <= 0:
        raise Refused(f"{name} must be above 0, not {limit:g}", "Leave it out for no clipping.")
    return limit


def _own(document: Mapping[str, Any]) -> _Settings:
    settings = dict(document["optimizer"])
    peak, own = document.get("lr"), settings.get("lr")
    if own is None and peak is None:
        for key in document:  # torch's default rate would stand in without a word
            if key != "lr" and str(key).strip().lower() in ("lr", "learning_rate", "base_lr"):
                raise Refused(f"{quoted(key)} is not read as the rate", "Name it lr.")
    elif own is None:
        settings["lr"] = peak
    elif peak is not None and number(peak, "lr") != number(own, "lr"):
        raise Refused(
            f"lr is {quoted(peak)} at the top but {quoted(own)} under optimizer",
            "Keep one: it serves both the optimizer and the chain.",
        )
    return settings


def _paddle(document: Mapping[str, Any], warnings: list[str]) -> _Settings:
    builder = _section(document, "OptimizerBuilder", ["optimizer", "regularizer", "clip_grad_by_norm"])
    rates = _section(document, "LearningRate", ["base_lr", "schedulers"])
    if "_BASE_" in document and not ("base_lr" in rates and {"optimizer", "regularizer"} <= builder.keys()):
        raise Refused(
            "it takes settings from its _BASE_ files, which are not read",
            "Copy base_lr, optimizer and regularizer into it, or use the file that has them.",
        )
    given = _section(builder, "optimizer")
    kind = _choice(given.pop("type", "Momentum"), _PADDLE_TYPES, "optimizer type")
    name, defaults = _PADDLE_TYPES[kind]
    _check_keys(given, defaults, kind)
    settings = {_TORCH_KEYS.get(key, key): value for key, value in (defaults | given).items()}
    if kind == "Adam":
        settings["betas"] = settings.pop("beta1"), settings.pop("beta2")
    if kind == "RMSProp":
        warnings.append(_RMSPROP_DIFFERS)
    if not _is_none(builder.get("regularizer", {})):
        regularizer = _section(builder, "regularizer", ["type", "factor"])
        norm = _choice(regularizer.get("type", "L2"), ["L1", "L2"], "regularizer type")
        # In these three classes torch's weight_decay is L2, and costs no pass of its own.
        key = "l1" if norm == "L1" else "weight_decay"
        settings[key] = non_negative(regularizer.get("factor", 1e-4), "the regularizer's factor")
    if not _is_none(builder.get("clip_grad_by_norm")):
        settings["clip_norm"] = _clip_norm(builder["clip_grad_by_norm"], "clip_grad_by_norm")
    return {**settings, "name": name, "lr": non_negative(rates.get("base_lr", 0.01), "base_lr")}


def _dbnet(document: Mapping[str, Any]) -> _Settings:
    entries = document.get("define")
    found = [document] if "optimizer" in document else []
    for entry in entries if isinstance(entries, list | tuple) else []:
        train = entry.get("train") if isinstance(entry, Mapping) else None
        scheduler = train.get("scheduler") if isinstance(train, Mapping) else None
        if isinstance(scheduler, Mapping) and "optimizer" in scheduler:
            found.append(scheduler)
    if len(found) != 1:
        raise Refused(
            f"it names {len(found) or 'no'} optimizers",
            "Give one, as optimizer and optimizer_args under train.scheduler. Imports are not followed.",
        )
    return {**_section(found[0], "optimizer_args"), "name": found[0]["optimizer"]}


def _molcraft(train: Mapping[str, Any], overrides: Mapping[str, Any], warnings: list[str]) -> _Settings:
    settings = _section(train, "optimizer", ["type", "lr", "weight_decay", "beta1", "beta2"])
    kind = settings.pop("type", "adam")
    settings["name"] = kind if isinstance(kind, Tagged) else _choice(kind, ["adam"], "optimizer type")
    settings["betas"] = settings.pop("beta1", 0.9), settings.pop("beta2", 0.999)
    limit = train.get("max_grad_norm")
    if not _is_none(limit) and "clip_norm" not in overrides:
        if isinstance(limit, Tagged) or limit == "Q":  # Q is MolCRAFT's adaptive limit
            warnings.append(
                f"max_grad_norm is {quoted(limit)}, not a number, so gradients are not clipped. "
                "Pass clip_norm=... to build_optimizer."
            )
        else:
            settings["clip_norm"] = _clip_norm(limit, "max_grad_norm")
    return settings


def _section(parent: Mapping[str, Any], name: str, keys: Iterable[str] | None = None) -> _Settings:
    section = parent.get(name)
    if section is None:
        return {}
    if not isinstance(section, Mapping):
        raise Refused(f"{name} cannot be {quoted(section)}", "Write keys with values under it.")
    if keys is not None:
        _check_keys(section, keys, name)
    return dict(section)


def _check_keys(section: Mapping[str, Any], keys: Iterable[str], name: str) -> None:
    known = list(keys)
    for key in section:
        if key not in known:
            remedy = suggest(key, known) if known else "It takes none."
            raise Refused(f"{name} has no setting {quoted(key)}", remedy)


def _choice(value: object, choices: Iterable[str], name: str) -> str:
    for choice in choices:
        if isinstance(value, str) and value.strip().lower() == choice.lower():
            return choice
    raise Refused(f"the {name} cannot be {quoted(value)}", suggest(value, choices))


def _is_none(value: object) -> bool:
    return value is None or value is False or (isinstance(value, str) and value.strip().lower() == "none")
