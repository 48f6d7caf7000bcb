"""PaddleDetection's `LearningRate` section as a chain."""

from typing import Any

from lrd._errors import Refused
from lrd._fields import (
    at,
    check_keys,
    check_length,
    flag,
    list_of,
    listed,
    one_of,
    positive,
    table,
    whole,
)
from lrd._positions import position
from lrd._text import non_negative, quoted
from lrd.chain import Chain, Cosine, Link, MultiStep, Warmup
from lrd.config._source import ScheduleFile
from lrd.config._values import Tagged

_DEFAULTS: dict[str, dict[str, Any]] = {
    "LinearWarmup": {"steps": 500, "start_factor": 1 / 3},
    "BurninWarmup": {"steps": 1000},
    "PiecewiseDecay": {"gamma": [0.1, 0.01], "milestones": [8, 11], "values": None, "use_warmup": True},
    "CosineDecay": {"max_epochs": 1000, "use_warmup": True},
}
_DEFAULT_SCHEDULERS = [Tagged("PiecewiseDecay", {}), Tagged("LinearWarmup", {})]


def read(document: dict[str, Any]) -> ScheduleFile | None:
    if "LearningRate" not in document:
        return None
    section = {} if document["LearningRate"] is None else table(document["LearningRate"], "LearningRate")
    with at("LearningRate"):
        check_keys(section, ("base_lr", "schedulers"))
        if "_BASE_" in document and (missing := {"base_lr", "schedulers"} - section.keys()):
            raise Refused(
                f"{min(missing)} comes from the _BASE_ files, which are not read", "Copy it into this file."
            )
        lr = non_negative(section.get("base_lr", 0.01), "base_lr")
        entries = listed(section.get("schedulers", _DEFAULT_SCHEDULERS), "schedulers")
    chain = Chain(_links(entries), lr=lr)
    return ScheduleFile(
        chain, "PaddleDetection", document.get("OptimizerBuilder"), epochs=document.get("epoch")
    )


def _links(entries: list[Any]) -> list[Link]:
    found: dict[str, tuple[str, str, dict[str, Any]]] = {}
    for index, entry in enumerate(entries):
        with at(place := f"LearningRate.schedulers[{index}]"):
            name, fields = _scheduler(entry)
            role = "warm-up" if name.endswith("Warmup") else "decay"
            if role in found:
                raise Refused(f"{name} is a second {role}", "Keep one decay and one warm-up.")
            found[role] = f"{place} ({name})", name, fields
    warmup = None
    if "warm-up" in found:
        place, name, fields = found["warm-up"]
        with at(place):
            warmup = _warmup(name, fields)
    if "decay" not in found:
        return [warmup] if warmup else []
    place, name, fields = found["decay"]
    with at(place):
        if not flag(fields["use_warmup"], "use_warmup"):
            warmup = None
        decay = _piecewise(fields) if name == "PiecewiseDecay" else _cosine(fields, warmup)
    return [warmup, decay] if warmup else [decay]


def _scheduler(entry: object) -> tuple[str, dict[str, Any]]:
    """A tagged entry, or one with a `name` key as later releases write it."""
    if isinstance(entry, Tagged):
        name, fields = entry.tag, table(entry.value or {}, repr(entry))
    elif isinstance(entry, dict) and "name" in entry:
        fields = dict(entry)
        name = fields.pop("name")
    else:
        raise Refused(f"{quoted(entry)} has no tag", f"Start it with one of !{', !'.join(_DEFAULTS)}.")
    name = one_of(*_DEFAULTS)(name, "scheduler")
    check_keys(fields, _DEFAULTS[name])
    return name, _DEFAULTS[name] | fields


def _warmup(name: str, fields: dict[str, Any]) -> Warmup:
    steps = whole(fields["steps"], "steps")
    if name == "BurninWarmup":
        return Warmup(f"min({steps}, 1ep)", shape="power")
    return Warmup(steps, start_factor=non_negative(fields["start_factor"], "start_factor"))


def _epochs(value: object, name: str) -> str:
    return str(position(f"{non_negative(value, name)}ep", name))


def _piecewise(fields: dict[str, Any]) -> MultiStep:
    milestones, gamma = list_of(_epochs)(fields["milestones"], "milestones"), fields["gamma"]
    if fields["values"] is not None:
        return MultiStep(milestones, values=fields["values"])
    if isinstance(gamma, list):
        check_length(gamma, "gamma", len(milestones), "Give one for each milestone, or a single number.")
        return MultiStep(milestones, factors=list_of(non_negative)(gamma, "gamma"))
    first = non_negative(gamma, "gamma")
    # A single gamma is followed by its tenths, not its powers. 10^k must stay within a float.
    return MultiStep(milestones, factors=[first / 10 ** min(k, 308) for k in range(len(milestones))])


def _cosine(fields: dict[str, Any], warmup: Warmup | None) -> Cosine:
    end = _epochs(positive(fields["max_epochs"], "max_epochs"), "max_epochs")
    return Cosine(end, after_warmup=warmup.length if warmup else None)
