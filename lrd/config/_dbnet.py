"""DBNet's `learning_rate` section as a chain."""

from dataclasses import dataclass, field
from typing import Any

from lrd._errors import Refused
from lrd._fields import at, check_keys, list_of, listed, one_of, table, whole
from lrd._positions import check_order
from lrd._text import non_negative, quoted
from lrd.chain import Chain, Constant, File, Link, MultiStep, Polynomial, Torch, Warmup
from lrd.config._source import ScheduleFile
from lrd.config._values import dig

_REQUIRED = object()
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ConstantLearningRate": {"lr": 1e-4},
    "MultiStepLR": {"lr": None, "milestones": [], "gamma": 0.1},
    "WarmupLR": {"steps": 4000, "warmup_lr": 1e-5, "origin_lr": _REQUIRED},
    "PiecewiseConstantLearningRate": {"boundaries": [10_000, 20_000], "values": [1e-3, 1e-4, 1e-5]},
    "DecayLearningRate": {"lr": 0.007, "epochs": 1200, "factor": 0.9},
    "PriorityLearningRate": {"learning_rates": _REQUIRED},
    "FileMonitorLearningRate": {"file_path": _REQUIRED},
    "BuitlinLearningRate": {"lr": None, "klass": "StepLR", "args": [], "kwargs": {}},
}
_class_name = one_of(*_DEFAULTS)


def read(document: dict[str, Any]) -> ScheduleFile | None:
    if not (found := _find(document)):
        return None
    place, owner = found
    parts = _Parts()
    parts.add(owner["learning_rate"], f"{place}learning_rate")
    with at(f"{place}learning_rate"):
        chain = Chain(parts.links, lr=parts.lr, signal_file=parts.signal_file)
    return ScheduleFile(chain, "DBNet", owner.get("optimizer"), dig(owner, "optimizer_args", "lr"))


def _find(document: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """The mapping that holds `learning_rate`, and the path to it."""
    if isinstance(document.get("learning_rate"), dict):
        return "", document
    if dig(document, "train", "scheduler", "learning_rate") is not None:
        return "train.scheduler.", document["train"]["scheduler"]
    defined = document.get("define")
    found = [
        (f"define[{index}].train.scheduler.", entry["train"]["scheduler"])
        for index, entry in enumerate(defined if isinstance(defined, list) else [])
        if dig(entry, "train", "scheduler", "learning_rate") is not None
    ]
    for place, owner in found[1:]:
        if owner != found[0][1]:
            raise Refused(f"{found[0][0]}learning_rate and {place}learning_rate differ", "Keep one.")
    return found[0] if found else None


@dataclass
class _Parts:
    """DBNet nests its classes, where a chain lists them: this collects them in order of priority."""

    links: list[Link] = field(default_factory=list)
    lr: float | None = None
    signal_file: str | None = None
    covered: bool = False  # whether a link so far always answers

    def add(self, section: object, place: str) -> None:
        name, fields = _class_and_fields(section, place)
        if name == "PriorityLearningRate":
            if not (ranked := listed(fields["learning_rates"], f"{place}.learning_rates")):
                raise Refused(f"{place}.learning_rates is empty", "Give at least one.")
            for index, inner in enumerate(ranked):
                self.add(inner, f"{place}.learning_rates[{index}]")
            return
        with at(f"{place} ({name})"):
            link, lr = _link(name, fields)
        if name == "FileMonitorLearningRate":
            self.links.append(link)  # even when covered: the chain then refuses it
            self.signal_file = fields["file_path"]
        elif not self.covered:
            self.links.append(link)
            self.lr, self.covered = lr, link._always_answers
        if name == "WarmupLR":
            self.add(fields["origin_lr"], f"{place}.origin_lr")


def _class_and_fields(section: object, place: str) -> tuple[str, dict[str, Any]]:
    if isinstance(section, str) and section.startswith("^"):
        raise Refused(f"{place} is the reference {quoted(section)}", "Write the section out in its place.")
    fields = table(section, place)
    with at(place):
        if "class" not in fields:
            raise Refused("class is missing", f"Choose from: {', '.join(_DEFAULTS)}.")
        given = fields.pop("class")
        name = _class_name(given.rpartition(".")[2] or given if isinstance(given, str) else given, "class")
    fields.pop("name", None)  # any DBNet object may have one
    defaults = _DEFAULTS[name]
    with at(f"{place} ({name})"):
        check_keys(fields, defaults, required=[key for key in defaults if defaults[key] is _REQUIRED])
    return name, defaults | fields


def _link(name: str, fields: dict[str, Any]) -> tuple[Link, float | None]:
    """A class's link, and the peak rate that it needs, if not the optimizer's."""
    match name:
        case "ConstantLearningRate":
            return Constant(non_negative(fields["lr"], "lr")), None
        case "MultiStepLR":
            milestones = [f"{epoch}ep" for epoch in list_of(whole)(fields["milestones"], "milestones")]
            lr = None if fields["lr"] is None else non_negative(fields["lr"], "lr")
            return MultiStep(milestones, non_negative(fields["gamma"], "gamma")), lr
        case "WarmupLR":
            steps, rate = whole(fields["steps"], "steps"), non_negative(fields["warmup_lr"], "warmup_lr")
            return Warmup(f"min({steps}, 1ep)", shape="flat", start_lr=rate), None
        case "PiecewiseConstantLearningRate":
            check_order(boundaries := list_of(whole)(fields["boundaries"], "boundaries"), "boundaries")
            return MultiStep(boundaries, values=listed(fields["values"], "values")), None
        case "DecayLearningRate":
            end, power = whole(fields["epochs"], "epochs") + 1, non_negative(fields["factor"], "factor")
            return Polynomial(f"{end}ep", power, stair="1ep"), non_negative(fields["lr"], "lr")
        case "BuitlinLearningRate":
            return Torch(fields["klass"], fields["args"], fields["kwargs"], interval="epoch"), None
        case _:
            return File(), None
