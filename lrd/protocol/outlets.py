"""How the daemon's notices fare, for `lrctl doctor`."""

from msgspec import Struct

from lrd.protocol.terms import VERSION


class OutletStatus(Struct, frozen=True):
    name: str  # a program's path, or a URL's number and scheme
    waiting: int  # notices that have not been tried yet
    problem: str | None  # why the last try failed


class Outlets(Struct, frozen=True):
    outlets: list[OutletStatus]
    v: int = VERSION
