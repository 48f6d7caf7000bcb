"""Errors that are meant for people: each has a cause and, where there is one, a remedy."""

from collections.abc import Iterable


class LrdError(Exception):
    """The base of lrd's errors."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}" if self.remedy else self.cause


class Refused(LrdError, ValueError):
    """The input was bad or not allowed. Nothing changed."""

    def _at(self, place: str) -> "Refused":
        return Refused(f"{place}: {self.cause}", self.remedy)


class Unreachable(LrdError):
    """No daemon runs, or it did not answer."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """A remedy for an unknown word: the nearest choice, then all of them."""
    from difflib import get_close_matches

    known = list(choices)
    by_lower_case = {choice.lower(): choice for choice in known}
    nearest = [by_lower_case[key] for key in get_close_matches(str(word)[:100].lower(), by_lower_case, n=1)]
    return (f"Did you mean {nearest[0]!r}? " if nearest else "") + f"Choose from: {', '.join(known)}."
