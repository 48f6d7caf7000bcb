"""The formats in which lrctl and the finder save a chart."""

from pathlib import Path

from lrd._errors import Refused, suggest
from lrd._text import plain


def picture_format(path: Path, *, also: tuple[str, ...] = ()) -> str:
    """matplotlib's name for the format that the suffix of `path` asks for. `also` allows more suffixes."""
    suffix, known = path.suffix, (".png", ".svg", ".pdf", *also)
    if suffix.lower() not in known:
        raise Refused(f"{plain(str(path))} does not end in a picture format", suggest(suffix, known))
    return suffix.lower().removeprefix(".")
