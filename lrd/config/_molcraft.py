"""MolCRAFT's `train.scheduler` section as a chain."""

from typing import Any

from lrd._errors import Refused
from lrd._fields import at, check_keys, one_of, share, table, whole
from lrd._positions import count
from lrd._text import non_negative, plain
from lrd.chain import Chain, Constant, Cosine, Exponential, Link, Plateau, Warmup
from lrd.config._source import ScheduleFile
from lrd.config._values import Tagged, dig

_NEEDS = {
    "cosine": ("max_iters", "min_lr"),
    "expmin": ("factor", "min_lr"),
    "expmin_milestone": ("factor", "milestone", "min_lr"),
    "plateau": ("factor", "patience", "min_lr"),
    "warmup_plateau": ("multiplier", "total_epoch", "factor", "patience", "min_lr"),
}
# People switch types and leave the other types' keys in place.
_KEYS = ("type", *dict.fromkeys(key for keys in _NEEDS.values() for key in keys))


def read(document: dict[str, Any]) -> ScheduleFile | None:
    if (found := dig(document, "train", "scheduler")) is None:
        return None
    section = table(found, "train.scheduler")
    with at("train.scheduler"):
        check_keys(section, _KEYS, required=["type"])
        kind = one_of(*_NEEDS)(_filled(section, "type"), "type")
        check_keys(section, _KEYS, required=_NEEDS[kind])
        links = _links(kind, {key: _filled(section, key) for key in _NEEDS[kind]})
    lr = dig(document, "train", "optimizer", "lr")
    peak = None if lr is None or _is_placeholder(lr) else non_negative(lr, "train.optimizer.lr")
    return ScheduleFile(Chain(links, lr=peak), "MolCRAFT", dig(document, "train", "optimizer"))


def _is_placeholder(value: object) -> bool:
    return isinstance(value, Tagged) and value.tag == "SUB"


def _filled(section: dict[str, Any], key: str) -> Any:
    if _is_placeholder(section[key]):
        placeholder = plain(repr(section[key])[:80])
        raise Refused(f"{key} is the placeholder {placeholder}", "Write its value into the file.")
    return section[key]


def _links(kind: str, fields: dict[str, Any]) -> list[Link]:
    min_lr = fields["min_lr"]
    if kind == "cosine":
        return [Cosine(count(fields["max_iters"], "max_iters"), min_lr)]
    if kind.startswith("expmin"):
        every = count(fields.get("milestone", 1), "milestone")
        return [Exponential(share(fields["factor"], "factor"), min_lr, every)]
    length = whole(fields.get("total_epoch", 0), "total_epoch")
    plateau = Plateau(fields["factor"], fields["patience"], min_lr=min_lr, start=length)
    if kind == "plateau":
        return [plateau]
    multiplier = non_negative(fields["multiplier"], "multiplier")
    return [
        Warmup(length, start_factor=1, end_factor=multiplier, offset=1),
        plateau,
        Constant(factor=multiplier),
    ]
