"""`lrctl check`."""

import math
import os
from collections.abc import Iterable

import click
from msgspec import Struct

from lrd._errors import Refused
from lrd._health.advice import explained
from lrd._health.detector import Detector
from lrd._records.logs import Log, Row
from lrd._records.points import thin
from lrd._text import plain
from lrd.ctl.commands.options import json_option, print_json
from lrd.protocol import Health, Point

_MOST_EVENTS = 1000  # of each kind
_CHART_POINTS = 512


class Found(Struct):
    step: int
    event: str
    message: str


class Checked(Struct):
    events: list[Found]
    health: Health  # at the log's end
    losses: int
    curve: list[Point]
    unlisted: int


@click.command()
@click.argument("file", type=click.Path(readable=False, allow_dash=True))
@click.option("--step", metavar="COLUMN", help="The step's column, if it has an unusual name.")
@click.option("--loss", metavar="COLUMN", help="The loss's.")
@click.option("--norm", metavar="COLUMN", help="The gradient norm's.")
@json_option
def check(file: str, as_json: bool, **columns: str | None) -> None:
    """Look for spikes, NaN and divergence in a training log, as the hook does in a live run.

    FILE is a CSV with the columns step, loss and perhaps grad_norm; JSON lines with those keys; or a
    trainer_state.json from transformers. - reads standard input. It needs no daemon.
    """
    try:
        with click.open_file(os.path.expanduser(file), encoding="utf-8-sig", errors="replace") as text:  # noqa: PTH111
            log = Log(text, columns)  # type: ignore[arg-type]
            result = checked(log)
    except OSError as error:
        raise Refused(f"cannot read {plain(file)} ({error.strerror})", "Check the path.") from None
    except Refused as refusal:
        raise refusal._at(plain(file)) from None
    if log.skipped:
        click.echo(
            f"warning: left out {log.skipped:,} with no step, the first at {log.first_skipped}", err=True
        )
    if result.unlisted:
        click.echo(f"warning: {result.unlisted:,} more events are not listed", err=True)
    if as_json:
        return print_json(result.events)
    from lrd.ctl.display import render
    from lrd.ctl.display.verdict import verdict

    events = [(found.step, found.event, found.message) for found in result.events]
    return render.show(verdict(file, result.health, result.losses, result.curve, events, render.console()))


def checked(rows: Iterable[Row]) -> Checked:
    detector, result, listed = Detector(), Checked([], "ok", 0, [], 0), dict[str, int]()
    stretch: list[Row] = []
    size = 1
    for row in rows:
        if row[0] < detector.step:  # a restart from a checkpoint: the chart keeps what survived it
            result.curve, stretch = [point for point in result.curve if point.step < row[0]], []
        for alarm in detector.observe(*row):
            listed[alarm.event] = listed.get(alarm.event, 0) + 1
            if listed[alarm.event] > _MOST_EVENTS:
                result.unlisted += 1
            else:
                result.events.append(Found(alarm.step, alarm.event, explained(alarm)))
        result.losses += row[1] is not None
        stretch.append(row)
        if len(stretch) >= size:
            result.curve.append(_point(stretch))
            stretch = []
            if len(result.curve) > 2 * _CHART_POINTS:
                result.curve, size = thin(result.curve, _CHART_POINTS), min(2 * size, 4096)
    result.curve += [_point(stretch)] if stretch else []
    result.health = detector.health
    return result


def _point(rows: list[Row]) -> Point:
    losses = [loss for _, loss, _ in rows if loss is not None]
    finite = list(filter(math.isfinite, losses))
    norms = [norm for *_, norm in rows if norm is not None and math.isfinite(norm)]
    mean = sum(loss / len(finite) for loss in finite) if finite else None
    metrics = {"grad_norm": sum(norm / len(norms) for norm in norms)} if norms else {}
    return Point(rows[-1][0], None, None, mean, max(finite, default=None), len(finite) < len(losses), metrics)
