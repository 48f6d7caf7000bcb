"""Replies as a terminal shows them. Everything is `Text`, so a user's words are never read as markup."""

import io
import os
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from lrd._text import plain, rate_text, span
from lrd.protocol import Event, LinkStatus, Mark, OverrideStatus, RunSummary, Status

NO_RUNS = "No run has made an update yet."

_STYLES = {
    **dict.fromkeys(("running", "applied", "active", "recovered"), "green"),
    **dict.fromkeys(("pending", "scheduled", "outranked", "accepted", "spike"), "yellow"),
    **dict.fromkeys(("lost", "refused", "diverged", "non_finite", "stalled"), "red"),
}


def console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a reason may hold what the terminal cannot show
    return Console(markup=False, emoji=False, highlight=False)


def show(renderable: RenderableType) -> None:
    screen = console()
    if sys.stdout.isatty():
        screen.print(renderable)
    else:  # a line stays whole for grep
        screen.width = 10_000
        with screen.capture() as capture:
            screen.print(renderable)
        print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def text(content: str, style: str = "") -> Text:
    return Text(plain(content), style)


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = (), wraps: int = -1
) -> Table:
    """Only the column at index `wraps` wraps, so that no number is broken."""
    grid = Table(box=None, pad_edge=False, header_style="dim", show_header=any(headers))
    for index, header in enumerate(headers):
        fixed = index != wraps % len(headers)
        grid.add_column(
            header,
            justify="right" if header in right else "left",
            no_wrap=fixed,
            overflow="ellipsis" if fixed else "fold",
        )
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else text(str(cell)) for cell in row))
    return grid


def word(state: str) -> Text:
    return text(state, _STYLES.get(state, ""))


def ago(seconds: float) -> str:
    return f"{span(seconds)} ago"


def label(mark: Mark) -> str:
    return plain(_sentence(mark.text, None, None, mark.reason))


def headline(status: Status) -> Text:
    parts = [f"step {status.step:,}"]
    if status.framework is not None and status.framework_step is not None:
        parts[0] += f" ({status.framework} step {status.framework_step:,})"
    parts += [f"{status.ranks} ranks"] * (status.ranks > 1) + [f"heard {ago(status.silent_seconds)}"]
    return Text.assemble(text(status.run, "bold"), "  ", word(status.state), text(", " + ", ".join(parts)))


def chain(status: Status) -> Table:
    rows = (
        [
            text(f"{'*' if link.won else ' '} {link.kind}", "bold" * link.won),
            rate_text(link.lr),
            _note(link, status.signal_file),
        ]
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


def problem(message: str) -> Text:
    return text(f"problem: {message}", "red")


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
        parts += ["", *map(problem, status.problems)]
    return Group(*parts)


def runs_table(runs: Sequence[RunSummary]) -> Table:
    rows = (
        [r.run, word(r.state), f"{r.step:,}", rate_text(r.lr), r.source, str(r.ranks), ago(r.silent_seconds)]
        for r in runs
    )
    return table(
        ["RUN", "STATE", "STEP", "RATE", "FROM", "RANKS", "HEARD"], rows, right=["STEP", "RANKS"], wraps=0
    )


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
        refusal = event.message if event.event == "refused" else None  # whole sentences, so it goes last
        what = ": ".join(filter(None, [event.text, None if refusal else event.message]))
        detail = _sentence(what, rates, who, event.reason) + (f" [{event.id}]" if event.id else "")
        detail = "; ".join(filter(None, [detail, refusal]))
        rows.append([time, "" if event.step is None else f"{event.step:,}", word(event.event), detail])
    return table(["TIME", "STEP", "EVENT", ""], rows, right=["STEP"])


def _note(link: LinkStatus, path: str) -> str:
    """With the signal file's path shortened to start at ~."""
    home = os.environ.get("HOME", "").rstrip("/")
    if home and path.startswith(f"{home}/") and link.note.endswith(path):
        return f"{link.note.removesuffix(path)}~{path.removeprefix(home)}"
    return link.note


def _sentence(what: str, detail: str | None, who: str | None, reason: str | None) -> str:
    sentence = ", ".join(
        filter(None, [what, detail, who and (who if who.startswith("via ") else f"by {who}")])
    )
    return f'{sentence}: "{reason}"' if reason else sentence
