"""Actions in lrctl's words, read and written."""

from lrd import protocol
from lrd._errors import Refused
from lrd._steering.timing import seconds_in, time_text
from lrd._text import quoted
from lrd.protocol import Action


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
    text += " --no-save" * (not save) + ("" if seconds is None else f" --for {time_text(seconds)}")
    return Action("", name, text, save=save, seconds=seconds)


def _seconds(duration: object) -> float:
    if not (seconds := seconds_in(duration, "--for")):
        raise Refused(
            f"a pause cannot last {quoted(duration)}", "Give a time with its unit: 90s, 30min or 2h."
        )
    return seconds
