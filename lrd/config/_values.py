"""What a document holds besides dicts, lists and scalars, and how deep it may nest."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lrd._errors import Refused

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 32


@dataclass(frozen=True, repr=False)
class Tagged:
    """A YAML value with a tag, which is never acted on: `!SUB ${lr}` is `Tagged("SUB", "${lr}")`."""

    tag: str
    value: Any

    def __repr__(self) -> str:
        return f"!{self.tag} {self.value}" if isinstance(self.value, str) else f"!{self.tag}"


class _Repeated:
    """Stands for the value of a key that is given twice. It passes no check, so it fails only if read."""

    def __repr__(self) -> str:
        return "<two values: its key is repeated>"


_REPEATED = _Repeated()


def mapping(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        result[key] = value if result.get(key, value) is value or result[key] == value else _REPEATED
    return result


def too_deep() -> Refused:
    return Refused(f"it nests deeper than the limit of {MAX_DEPTH} levels", "Flatten it.")


def dig(value: object, *keys: str) -> Any:
    """What lies at a path of keys, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
