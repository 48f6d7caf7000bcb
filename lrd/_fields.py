"""Checks for the fields of links and files. Each takes a value and its name, and returns the plain form."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar
from unicodedata import normalize

from lrd._errors import Refused, suggest
from lrd._positions import count
from lrd._text import non_negative, quoted

T = TypeVar("T")

HUGE_RATE = 1e100  # below this, no formula's intermediate product can overflow


def positive(value: object, name: str) -> float:
    if result := non_negative(value, name):
        return result
    raise Refused(f"{name} cannot be 0", "Give a number above 0.")


def share(value: object, name: str) -> float:
    if (result := non_negative(value, name)) > 1:
        raise Refused(f"{name} must be 1 or less, not {result:g}", "Give a number from 0 to 1.")
    return result


def whole(value: object, name: str) -> int:
    return count(value, name, least=0)


def flag(value: object, name: str) -> bool:
    word = str(value).strip().lower() if isinstance(value, bool | str) else None
    if word not in ("true", "false"):
        raise Refused(f"{name} cannot be {quoted(value)}", "Write true or false.")
    return word == "true"


def one_of(*choices: str) -> Callable[[object, str], str]:
    """Letter case, `-` and `_` make no difference."""
    by_letters = {_letters(choice): choice for choice in choices}

    def check(value: object, name: str) -> str:
        if isinstance(value, str) and (choice := by_letters.get(_letters(value))):
            return choice
        word = value if isinstance(value, str) else ""
        raise Refused(f"unknown {name} {quoted(value)}", suggest(word, choices))

    return check


def _letters(word: str) -> str:
    return normalize("NFKC", word[:100]).strip().lower().replace("_", "").replace("-", "")


def list_of(check: Callable[[object, str], T]) -> Callable[[object, str], tuple[T, ...]]:
    return lambda value, name: tuple(
        check(entry, f"{name}[{index}]") for index, entry in enumerate(listed(value, name))
    )


def listed(value: object, name: str) -> list[Any]:
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        try:
            return list(value)
        except TypeError:  # a NumPy or torch scalar claims to be iterable
            pass
    raise Refused(f"{name} must be a list, not {quoted(value)}", "Put its entries in square brackets.")


def table(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise Refused(f"{name} must hold keys with values, not {quoted(value)}", "Check its indentation.")
    return dict(value)


def check_keys(given: Collection[str], known: Collection[str], required: Iterable[str] = ()) -> None:
    for key in given:
        if key not in known:
            remedy = suggest(key if isinstance(key, str) else "", known) if known else "Remove it."
            raise Refused(f"unknown key {quoted(key)}", remedy)
    for key in required:
        if key not in given:
            raise Refused(f"{key} is missing", "Add it.")


def check_length(entries: Collection[object], name: str, needed: int, rule: str) -> None:
    if len(entries) != needed:
        raise Refused(f"the length of {name} is {len(entries)}, but must be {needed}", rule)


@contextmanager
def at(place: str) -> Iterator[None]:
    """Put `place` in front of any refusal raised within."""
    try:
        yield
    except Refused as refusal:
        raise refusal._at(place) from None
