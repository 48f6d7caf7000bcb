"""Replies as a terminal shows them. Everything is `Text`, so a user's words are never read as markup."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from lrd._text import plain, rate_text
from lrd.protocol import Event, OverrideStatus, RunSummary, Status

_STYLES = {
    **dict.fromkeys(("running", "applied", "active"), "green"),
    **dict.fromkeys(("pending", "scheduled", "outranked", "accepted"), "yellow"),
    **dict.fromkeys(("lost", "refused"), "red"),
}


def show(renderable: RenderableType) -> None:
    console = Console()
    if console.is_terminal:
        console.print(renderable)
    else:  # a line stays whole for grep
        console.width = 10_000
        with console.capture() as capture:
            console.print(renderable)
        print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def text(content: str, style: str = "") -> Text:
    return Text(plain(content), style)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> Table:
    """Only the last column wraps."""
    grid = Table(box=None, pad_edge=False, header_style="dim")
    for index, header in enumerate(headers):
        last = index == len(headers) - 1
        grid.add_column(
            header, justify="right" if header in right else "left", no_wrap=not last, overflow="fold"
        )
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else text(str(cell)) for cell in row))
    return grid


def word(state: str) -> Text:
    return text(state, _STYLES.get(state, ""))


def ago(seconds: float) -> str:
    for size, unit in (86400, "d"), (3600, "h"), (60, "min"):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit} ago"
    return f"{seconds:.1f} s ago"


def headline(status: Status) -> Text:
    parts = [f"step {status.step:,}"]
    if status.framework is not None and status.framework_step is not None:
        parts[0] += f" ({status.framework} step {status.framework_step:,})"
    parts += [f"{status.ranks} ranks"] * (status.ranks > 1) + [f"heard {ago(status.silent_seconds)}"]
    return Text.assemble(text(status.run, "bold"), "  ", word(status.state), text(", " + ", ".join(parts)))


def chain(status: Status) -> Table:
    rows = (
        [text(f"{'*' if link.won else ' '} {link.kind}", "bold" * link.won), rate_text(link.lr), link.note]
        for link in status.chain
    )
    return table(["  LINK", "RATE", ""], rows)


def timing(override: OverrideStatus, step: int) -> str:
    parts = [] if override.start is None else [f"from step {override.start:,}"]
    if override.ramp_end is not None and override.ramp_end >= step:
        parts.append(f"ramps until {override.ramp_end:,}")
    if override.end is not None:
        parts.append(f"ends at {override.end:,}")
    return ", ".join(parts)


def status_page(status: Status) -> Group:
    width = len(status.run) + 2
    parts: list[RenderableType] = [
        headline(status),
        text(f"{'lr':{width}}{rate_text(status.lr)} from {status.source}"),
        "",
        chain(status),
    ]
    if len(status.groups) > 1:
        groups = ([f"  {group.index}", rate_text(group.lr), group.name or "-"] for group in status.groups)
        parts += ["", table(["  GROUP", "RATE", "NAME"], groups)]
    if status.overrides:
        overrides = (
            [f"  {o.id}", o.via, word(o.state), _sentence(o.text, timing(o, status.step), o.author, o.reason)]
            for o in status.overrides
        )
        parts += ["", table(["  OVERRIDE", "VIA", "STATE", ""], overrides)]
    if status.problems:
        parts += ["", *(text(f"problem: {problem}", "red") for problem in status.problems)]
    return Group(*parts)


def runs_table(runs: Sequence[RunSummary]) -> Table:
    rows = (
        [r.run, word(r.state), f"{r.step:,}", rate_text(r.lr), r.source, str(r.ranks), ago(r.silent_seconds)]
        for r in runs
    )
    return table(["RUN", "STATE", "STEP", "RATE", "FROM", "RANKS", "HEARD"], rows, right=["STEP", "RANKS"])


def history_table(events: Sequence[Event]) -> Table:
    """A request is listed by itself only while its outcome is not on record."""
    answered = {
        (e.lineage, e.id, e.event == "ended") for e in events if e.event not in ("accepted", "withdrawn")
    }
    rows = []
    for event in events:
        request = event.event in ("accepted", "withdrawn")
        if request and (event.lineage, event.id, event.event == "withdrawn") in answered:
            continue
        time = datetime.fromisoformat(event.time).astimezone().strftime("%b %d %H:%M:%S")
        rates = None if event.lr is None else f"{rate_text(event.previous_lr)} -> {rate_text(event.lr)}"
        who = " ".join(filter(None, [event.author, event.via and f"via {event.via}"]))
        what = ": ".join(filter(None, [event.text, event.message]))
        detail = _sentence(what, rates, who, event.reason) + (f" [{event.id}]" if event.id else "")
        rows.append([time, "" if event.step is None else f"{event.step:,}", word(event.event), detail])
    return table(["TIME", "STEP", "EVENT", ""], rows, right=["STEP"])


def _sentence(what: str, detail: str | None, who: str | None, reason: str | None) -> str:
    sentence = ", ".join(
        filter(None, [what, detail, who and (who if who.startswith("via ") else f"by {who}")])
    )
    return f'{sentence}: "{reason}"' if reason else sentence
