"""A line chart for the terminal."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

_SMALLEST = 20, 5  # width and height


class Stroke(NamedTuple):
    points: Sequence[tuple[float, float]]
    colour: str
    symbol: str | None = None  # drawn at each point, in place of a line through them


def line_chart(
    xs: Iterable[float],
    ys: Iterable[float | None],
    *,
    width: int = 80,
    height: int = 16,
    color: bool = False,
    log: bool = False,
    marks: Iterable[float] = (),
    span: Sequence[float] = (),
) -> str:
    """The curve through the points, as `height` lines of at most `width` columns (at least 20 by 5).

    `xs` are steps, and `marks` are steps that get a vertical line. A point that is missing or not finite,
    or with `log` not above 0, leaves a gap. With nothing to draw, the chart says so. Not thread-safe.
    The step axis reaches to the steps in `span` too.
    """
    width, height = max(width, _SMALLEST[0]), max(height, _SMALLEST[1])
    pieces = _pieces(xs, ys, log)
    if not pieces:
        lines = [""] * height
        lines[height // 2] = "nothing to draw".center(width).rstrip()
        return "\n".join(lines)
    left, right = extent([*span, *(x for piece in pieces for x, _ in piece)], pad=1)
    levels = [y for piece in pieces for _, y in piece]
    bottom, top = extent(levels, pad=1 if log else abs(levels[0]) / 2 or 1)
    if not log and min(levels) >= 0 and bottom < top / 2:
        bottom = 0

    strokes = [
        Stroke([(share(x, left, right), share(y, bottom, top)) for x, y in piece], "cyan") for piece in pieces
    ]
    heights = tick_heights(height - 3)
    values = [bottom * (1 - up) + top * up for up in heights]
    names = labels([10 ** min(value, 308) for value in values] if log else values)
    lines = draw(
        strokes,
        [share(mark, left, right) for mark in marks if left < mark < right],
        step_ticks(left, right, width),
        dict(zip(heights, names, strict=True)),
        (width, height),
        color,
    )
    return "\n".join(lines)


def draw(
    strokes: Iterable[Stroke],
    marks: Iterable[float],
    x_ticks: Mapping[float, str],
    y_ticks: Mapping[float, str],
    size: tuple[int, int],
    color: bool,
) -> list[str]:
    """A framed chart. Every position is a share of its axis, so tiny and huge values are all the same."""
    import plotext  # type: ignore[import-untyped]  # slow to import, and most commands draw nothing

    figure = plotext.figure
    plotext.terminal.limit(False, False)
    figure.clear()
    figure.plot_size(*size)
    figure.theme("colorless")
    for mark in marks:
        figure.line(mark, orientation=1, pixel=plotext.pixel(foreground="gray"))
    for points, colour, symbol in strokes:
        marker = plotext.marker(symbol or "braille", pixel=plotext.pixel(foreground=colour))
        signal = figure.signal([x for x, _ in points], [y for _, y in points], marker=marker)
        figure.draw(signal if symbol else signal.lines().density("full"))
    figure.ruler("x").lim(0, 1).ticks(list(x_ticks), list(x_ticks.values()))
    figure.ruler("y").lim(0, 1).ticks(list(y_ticks), list(y_ticks.values()))
    text: str = figure.build().string(colorless=not color)
    return [line.rstrip() for line in text.splitlines()]


def step_ticks(left: float, right: float, width: int) -> dict[float, str]:
    steps = _round_steps(left, right, most=(width - 10) // (len(f"{right:,.0f}") + 6))
    return {share(step, left, right): f"{step:,}" for step in steps}


def tick_heights(rows: int) -> list[float]:
    """Up to five heights, each in the middle of a row."""
    return [row / (rows - 1) for row in sorted({round((rows - 1) * part / 4) for part in range(5)})]


def _pieces(xs: Iterable[float], ys: Iterable[float | None], log: bool) -> list[list[tuple[float, float]]]:
    pieces: list[list[tuple[float, float]]] = [[]]
    for x, y in zip(xs, ys, strict=True):
        if y is not None and math.isfinite(x) and math.isfinite(y) and (y > 0 or not log):
            pieces[-1].append((x, math.log10(y) if log else y))
        elif pieces[-1]:
            pieces.append([])
    return [piece for piece in pieces if piece]


def extent(values: Sequence[float], pad: float) -> tuple[float, float]:
    low, high = min(values), max(values)
    return (low, high) if high / 2 > low / 2 else (low - pad, min(high + pad, 1.79e308))


def share(value: float, low: float, high: float) -> float:
    span = high / 2 - low / 2  # halved, since the difference of two finite floats can overflow
    return min(max((value / 2 - low / 2) / span, 0), 1) if span else 0.5


def _round_steps(left: float, right: float, most: int) -> list[int]:
    rough = max((right - left) / max(most, 1), 1)
    magnitude = 10 ** math.floor(math.log10(rough))
    gap: int = next(size for factor in (1, 2, 5, 10) if (size := factor * magnitude) >= rough)
    return list(range(math.ceil(max(left, 0) / gap) * gap, math.floor(right) + 1, gap)) or [round(right)]


def labels(values: Sequence[float]) -> list[str]:
    """With as many digits as it takes to tell them apart."""
    style = "f" if 1 <= max(map(abs, values)) < 1e4 else "e"
    for digits in range(2, 7):
        labels = [f"{value:.{digits}{style}}" for value in values]
        if len(set(labels)) == len(labels) and (style == "e" or all(not v or abs(v) >= 0.01 for v in values)):
            return labels
    return [f"{value:.2e}" for value in values]
