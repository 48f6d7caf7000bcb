"""Chains to and from plain data, in the shape of lrd's own file format."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict

from lrd._errors import Refused
from lrd._fields import at, check_keys, listed, one_of, table
from lrd.chain._chain import Chain
from lrd.chain._cosine import Cosine, CosineRestarts
from lrd.chain._decays import Exponential, InverseSqrt, Polynomial
from lrd.chain._functions import FUNCTION_KEY
from lrd.chain._keyframes import Keyframes
from lrd.chain._link import File, Link, Socket
from lrd.chain._multistep import Constant, MultiStep
from lrd.chain._phases import OneCycle, WarmupStableDecay
from lrd.chain._plateau import Plateau
from lrd.chain._torch import Torch
from lrd.chain._warmup import Warmup

_LINKS: tuple[type[Link], ...] = (
    *(File, Socket, Constant, Warmup, MultiStep, Polynomial, Exponential, Cosine, CosineRestarts),
    *(InverseSqrt, WarmupStableDecay, OneCycle, Keyframes, Plateau, Torch),
)
KINDS = {str(link.__struct_config__.tag): link for link in _LINKS}
SETTINGS = ("lr", "steps_per_epoch", "total_steps", "signal_file")
_MOST_LINKS = 100
_kind = one_of(*KINDS)


def to_data(chain: Chain) -> dict[str, Any]:
    """Fields at their defaults are left out. A Python function leaves only its name, and cannot be loaded."""
    data = {name: value for name in SETTINGS if (value := getattr(chain, name)) is not None}
    return data | {"chain": [{"kind": link.kind} | _plain(link) for link in chain.links]}


def _plain(value: object) -> Any:
    if isinstance(value, Link):
        defaults = value._defaults()
        given = asdict(value).items()
        return {name: _plain(field) for name, field in given if field != defaults.get(name, ...)}
    if isinstance(value, Mapping):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, tuple):
        return [_plain(entry) for entry in value]
    if callable(value):
        return {FUNCTION_KEY: getattr(value, "__qualname__", type(value).__qualname__)}
    return value


def from_data(data: object, most_values: int = 10_000) -> Chain:
    """The chain that `data` describes. Whatever `data` is, the only error is `Refused`.

    The default limit keeps loading and binding quick enough for the daemon and the training thread.
    """
    _check_size(data, most_values)
    settings = table(data, "a schedule")
    check_keys(settings, (*SETTINGS, "chain"), required=["chain"])
    entries = settings.pop("chain")
    if isinstance(entries, Mapping):
        raise Refused(
            "chain must be a list of links", "Head each link with [[chain]] in TOML, or with a dash in YAML."
        )
    if len(entries := listed(entries, "chain")) > _MOST_LINKS:
        raise Refused(f"chain has more than {_MOST_LINKS} links", "Remove those that never decide.")
    return Chain([_link(entry, f"chain[{index}]") for index, entry in enumerate(entries)], **settings)


def _check_size(data: object, most_values: int) -> None:
    values = [data]
    for value in values:
        if isinstance(value, dict | list | tuple):
            values += value.values() if isinstance(value, dict) else value
        if len(values) > most_values:
            raise Refused(
                f"the schedule holds more than {most_values:,} values", "Use fewer milestones or frames."
            )


def _link(entry: object, place: str) -> Link:
    fields = table(entry, place)
    with at(place):
        if "kind" not in fields:
            raise Refused("kind is missing", f"Choose from: {', '.join(KINDS)}.")
        if fields["kind"] == "linear":
            raise Refused(
                "there is no linear kind", "A linear rise is warmup, and a linear decay is polynomial."
            )
        kind = _kind(fields.pop("kind"), "kind")
    link = KINDS[kind]
    with at(f"{place} ({kind})"):
        for key in SETTINGS:
            if key in fields and key not in link.__struct_fields__:
                raise Refused(
                    f"{key} belongs to the whole chain", "Move it to the top, above the first link."
                )
        required = [name for name in link.__struct_fields__ if name not in link._defaults()]
        check_keys(fields, link.__struct_fields__, required)
        return link(**fields)
