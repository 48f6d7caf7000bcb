"""Messages to bytes and back."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from lrd._errors import Refused, suggest
from lrd._text import plain, quoted
from lrd.protocol.answers import Reply
from lrd.protocol.requests import (
    Clear,
    Cooldown,
    Follow,
    Forget,
    GetCurve,
    GetExport,
    GetHistory,
    GetPath,
    GetRuns,
    GetStatus,
    Ping,
    Request,
    Scale,
    Set,
    Undo,
)
from lrd.protocol.terms import MAX_REQUEST_BYTES, VERSION
from lrd.protocol.trainer import Hello, Poll, Rejected, Report, Saved, Snapshot, ToTrainer, Unknown

_T = TypeVar("_T")
_REQUESTS = (
    *(Set, Scale, Cooldown, Follow, Undo, Clear),
    *(Ping, GetStatus, GetRuns, GetHistory, GetPath, GetCurve, GetExport, Forget),
)
_EXAMPLE = 'Send one JSON object, such as {"op": "set", "lr": 1e-4}.'

encode = msgspec.json.Encoder().encode


class _Header(Struct):
    op: str
    v: int = VERSION


def decode(data: bytes | str, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else plain(str(error))[:200]
        raise Refused(f"the message cannot be read: {cause}", _EXAMPLE) from None


def _decode_one_of(data: bytes, kinds: tuple[type[Struct], ...]) -> Any:
    header = decode(data, _Header)
    if header.v != VERSION:
        raise Refused(
            f"the message has protocol version {quoted(header.v)}, and this lrd speaks {VERSION}",
            "Install the same lrd release on both sides, and restart the daemon.",
        )
    for kind in kinds:
        if kind.__struct_config__.tag == header.op:
            return decode(data, kind)
    ops = [str(kind.__struct_config__.tag) for kind in _REQUESTS]
    raise Refused(f"unknown op {quoted(header.op)}", suggest(header.op, ops))


def is_from_trainer(data: bytes) -> bool:
    return data.startswith((b'{"op":"report"', b'{"op":"hello"'))


def check_size(data: bytes) -> bytes:
    if len(data) > MAX_REQUEST_BYTES:
        raise Refused(f"the message has {len(data):,} bytes, and the limit is 1 MiB", "Send less.")
    return data


def decode_request(data: bytes) -> Request:
    request: Request = _decode_one_of(check_size(data), _REQUESTS)
    return request


def decode_from_trainer(data: bytes) -> Hello | Report:
    message: Hello | Report = _decode_one_of(data, (Report, Hello))
    return message


def decode_to_trainer(data: bytes) -> ToTrainer:
    message: ToTrainer = _decode_one_of(data, (Saved, Snapshot, Poll, Unknown, Rejected))
    return message


def refusal(error: Refused, run: str | None = None) -> Reply:
    text = f"{error.cause}. Nothing changed. {error.remedy}".strip()
    return Reply("refused", run=run, error=text, message=text)
