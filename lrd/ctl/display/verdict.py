"""What `lrctl check` prints: a verdict, the log's loss and gradient norm, and the events."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Console, Group, RenderableType
from rich.text import Text

from lrd.ctl.display import render
from lrd.ctl.display.chart import line_chart
from lrd.protocol import Health, Point

_VERDICTS = {"ok": "healthy", "diverged": "diverged", "non_finite": "its loss is NaN or infinite"}
_MOST_LINES = 8  # more spikes than this get no line in the chart, which they would bury


def verdict(
    name: str,
    health: Health,
    losses: int,
    curve: Sequence[Point],
    events: Sequence[tuple[int, str, str]],
    console: Console,
) -> Group:
    counts = Counter(event for _, event, _ in events)
    words = _VERDICTS[health] + " again" * (health == "ok" and "recovered" in counts)
    facts = f" at step {curve[-1].step:,}, after {losses:,} point{'s' * (losses != 1)}"
    facts += f" and {counts['spike']:,} spike{'s' * (counts['spike'] != 1)}" * ("spike" in counts)
    colour = "green" if health == "ok" else "bold red"
    parts: list[RenderableType] = [Text.assemble(render.text(name, "bold"), "  ", (words, colour), facts)]
    if losses < 20:
        parts.append(Text("That is too few points to tell a divergence.", "yellow"))
    marks = [step for step, event, _ in events if event != "spike" or counts[event] <= _MOST_LINES]
    lines = [
        ("loss (the highest of each stretch)", 13, [point.highest_loss for point in curve]),
        ("gradient norm", 9, [point.metrics.get("grad_norm") for point in curve]),
    ]
    for title, height, values in lines if console.encoding.startswith("utf") else ():
        known = [(p.step, v) for p, v in zip(curve, values, strict=True) if v is not None or p.non_finite]
        if numbers := [value for _, value in known if value is not None]:
            chart = line_chart(
                *zip(*known, strict=True),
                width=min(console.width, 110),
                height=height,
                color=True,  # the console drops it where it is not wanted
                log=0 < 5 * min(numbers) < max(numbers),
                marks=marks,
                span=(curve[0].step, curve[-1].step),
            )
            parts += ["", Text(title, "bold"), Text.from_ansi(chart, no_wrap=True)]
    if events:
        rows = ([f"{step:,}", render.word(event), message] for step, event, message in events)
        parts += ["", render.table(["STEP", "EVENT", ""], rows, right=["STEP"])]
    return Group(*parts)
