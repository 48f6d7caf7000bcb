"""Chains to and from plain data, in the shape of lrd's own file format."""

from collections.abc import Mapping
from typing import Any

import msgspec

from lrd.chain._chain import Chain
from lrd.chain._link import File, Link, Socket
from lrd.chain._multistep import MultiStep
from lrd.chain._plateau import Plateau
from lrd.chain._warmup import Warmup

_KINDS: dict[Any, type[Link]] = {
    link.__struct_config__.tag: link for link in (File, Socket, Warmup, MultiStep, Plateau)
}


def to_data(chain: Chain) -> dict[str, Any]:
    data = {name: value for name, value in msgspec.structs.asdict(chain).items() if value is not None}
    data["chain"] = msgspec.json.decode(msgspec.json.encode(data.pop("links")))
    return data


def from_data(data: Mapping[str, Any]) -> Chain:
    settings = dict(data)
    entries = [dict(entry) for entry in settings.pop("chain")]
    return Chain([_KINDS[entry.pop("kind")](**entry) for entry in entries], **settings)
