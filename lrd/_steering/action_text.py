"""Actions in lrctl's words, read and written."""

import re

from lrd import protocol
from lrd._errors import Refused
from lrd._text import non_negative, plain, quoted
from lrd.protocol import Action

_TIME = re.compile(r"(.*?)\s*(s|sec|seconds?|min|minutes?|h|hours?)", re.IGNORECASE | re.DOTALL)
_SECONDS = {"s": 1, "m": 60, "h": 3600}


def read_then(then: str) -> Action:
    """The value of `--then`.

    >>> [read_then(words).text for words in ("stop", "eval", "pause --for 90 seconds")]
    ['stop', 'do eval', 'pause --for 90s']
    """
    match then.split():
        case ["stop", "--no-save"]:
            return named_action("stop", save=False)
        case ["pause", "--for", *duration]:
            return named_action("pause", duration=" ".join(duration))
        case [name] | ["do", name] if name != "unpause":
            return named_action(name)
    raise Refused(
        f"--then cannot be {quoted(then)}",
        "Give save, stop, 'stop --no-save', pause, 'pause --for 30min' or an action of the script.",
    )


def named_action(name: str, *, save: bool = True, duration: object = None) -> Action:
    """It has no id and no step yet."""
    name = protocol.action_name(name)
    text = name if name in ("save", *protocol.BUILT_IN_ACTIONS) else f"do {name}"
    seconds = None if duration is None else _seconds(duration)
    text += " --no-save" * (not save) + ("" if seconds is None else f" --for {_time_text(seconds)}")
    return Action("", name, text, save=save, seconds=seconds)


def _seconds(duration: object) -> float:
    match = _TIME.fullmatch(duration.strip()) if isinstance(duration, str) and len(duration) < 100 else None
    if match is None:
        raise Refused(
            f"a pause cannot last {quoted(duration)}", "Give a time with its unit: 90s, 30min or 2h."
        )
    seconds = non_negative(match[1], "--for") * _SECONDS[match[2][0].lower()]
    if not 0 < seconds < 1e9:
        raise Refused(f"a pause cannot last {plain(match[0])}", "Leave --for out to pause until unpause.")
    return seconds


def _time_text(seconds: float) -> str:
    size, unit = next((pair for pair in ((3600, "h"), (60, "min")) if seconds % pair[0] == 0), (1, "s"))
    return f"{seconds / size:g}{unit}"
