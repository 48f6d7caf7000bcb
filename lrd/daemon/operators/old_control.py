"""Answers for an `lrctl` or `Control` of release 0.1.0.

It knows `via` only as "file" or "socket", and one other value makes a whole `status` or `history` unreadable
to it. So it is told that the trainer's own changes came by the socket. Every other client gets the truth.
"""

from typing import get_args

from msgspec import Raw

from lrd import protocol
from lrd.daemon.operators.waits import Answer


def fitted(answer: Answer, request: protocol.Request, body: bytes, *, numbered: bool) -> Answer:
    """`answer`, or if that release sent the request, a way to answer that it can read.

    It never names itself, but its socket numbers each request, it names no capabilities, and its JSON is
    exactly what our encoder writes.
    """
    if not (numbered and isinstance(request, protocol.GetStatus | protocol.GetHistory)):
        return answer
    if request.capabilities or body != protocol.encode(request):
        return answer
    return lambda truth: answer(_without_makers(truth))


def _without_makers(truth: object) -> Raw:
    # A long history is JSON by now. Quotes inside a string are escaped, so users' text cannot match.
    data = protocol.encode(truth)
    for maker in get_args(protocol.Maker):
        data = data.replace(b'"via":"%b"' % maker.encode(), b'"via":"socket"')
    return Raw(data)
