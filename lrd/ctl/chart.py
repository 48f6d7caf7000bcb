"""A line chart for the terminal."""

import math
from collections.abc import Iterable, Sequence

_SMALLEST = 20, 5  # width and height


def line_chart(
    xs: Iterable[float],
    ys: Iterable[float | None],
    *,
    width: int = 80,
    height: int = 16,
    color: bool = False,
    log: bool = False,
    marks: Iterable[float] = (),
) -> str:
    """The curve through the points, as `height` lines of at most `width` columns (at least 20 by 5).

    `xs` are steps, and `marks` are steps that get a vertical line. A point that is missing or not finite,
    or with `log` not above 0, leaves a gap. With nothing to draw, the chart says so. Not thread-safe.
    """
    width, height = max(width, _SMALLEST[0]), max(height, _SMALLEST[1])
    pieces = _pieces(xs, ys, log)
    if not pieces:
        lines = [""] * height
        lines[height // 2] = "nothing to draw".center(width).rstrip()
        return "\n".join(lines)
    left, right = _range([x for piece in pieces for x, _ in piece], pad=1)
    levels = [y for piece in pieces for _, y in piece]
    bottom, top = _range(levels, pad=1 if log else abs(levels[0]) / 2 or 1)
    if not log and min(levels) >= 0 and bottom < top / 2:
        bottom = 0

    import plotext  # type: ignore[import-untyped]  # slow to import, and most commands draw nothing

    # plotext is given shares of each axis, so that tiny and huge values are all the same to it.
    figure = plotext.figure
    plotext.terminal.limit(False, False)
    figure.clear()
    figure.plot_size(width, height)
    figure.theme("colorless")
    for mark in marks:
        if left < mark < right:
            figure.line(_share(mark, left, right), orientation=1, pixel=plotext.pixel(foreground="gray"))
    for piece in pieces:
        across, up = [_share(x, left, right) for x, _ in piece], [_share(y, bottom, top) for _, y in piece]
        marker = plotext.marker("braille", pixel=plotext.pixel(foreground="cyan"))
        figure.draw(figure.signal(across, up, marker=marker).lines().density("full"))
    steps = _round_steps(left, right, most=(width - 10) // (len(f"{right:,.0f}") + 6))
    figure.ruler("x").lim(0, 1).ticks([_share(x, left, right) for x in steps], [f"{x:,}" for x in steps])
    rows = height - 4
    shares = [row / rows for row in sorted({round(rows * part / 4) for part in range(5)})]
    values = [bottom * (1 - share) + top * share for share in shares]
    figure.ruler("y").lim(0, 1).ticks(shares, _labels([10 ** min(v, 308) for v in values] if log else values))
    text: str = figure.build().string(colorless=not color)
    return "\n".join(line.rstrip() for line in text.splitlines())


def _pieces(xs: Iterable[float], ys: Iterable[float | None], log: bool) -> list[list[tuple[float, float]]]:
    pieces: list[list[tuple[float, float]]] = [[]]
    for x, y in zip(xs, ys, strict=True):
        if y is not None and math.isfinite(x) and math.isfinite(y) and (y > 0 or not log):
            pieces[-1].append((x, math.log10(y) if log else y))
        elif pieces[-1]:
            pieces.append([])
    return [piece for piece in pieces if piece]


def _range(values: Sequence[float], pad: float) -> tuple[float, float]:
    low, high = min(values), max(values)
    return (low, high) if high / 2 > low / 2 else (low - pad, min(high + pad, 1.79e308))


def _share(value: float, low: float, high: float) -> float:
    span = high / 2 - low / 2  # halved, since the difference of two finite floats can overflow
    return min(max((value / 2 - low / 2) / span, 0), 1) if span else 0.5


def _round_steps(left: float, right: float, most: int) -> list[int]:
    rough = max((right - left) / max(most, 1), 1)
    magnitude = 10 ** math.floor(math.log10(rough))
    gap: int = next(size for factor in (1, 2, 5, 10) if (size := factor * magnitude) >= rough)
    return list(range(math.ceil(max(left, 0) / gap) * gap, math.floor(right) + 1, gap)) or [round(right)]


def _labels(values: Sequence[float]) -> list[str]:
    """With as many digits as it takes to tell them apart."""
    style = "f" if 1 <= max(map(abs, values)) < 1e4 else "e"
    for digits in range(2, 7):
        labels = [f"{value:.{digits}{style}}" for value in values]
        if len(set(labels)) == len(labels) and (style == "e" or all(not v or abs(v) >= 0.01 for v in values)):
            return labels
    return [f"{value:.2e}" for value in values]
