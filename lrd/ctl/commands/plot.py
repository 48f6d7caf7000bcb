"""`lrctl plot`."""

import os
from importlib.util import find_spec
from pathlib import Path

import click

from lrd._errors import Refused
from lrd._pictures import picture_format
from lrd._text import plain
from lrd.control import Control
from lrd.ctl.commands.options import run_option


@click.command()
@run_option
@click.option(
    "--output",
    required=True,
    type=click.Path(readable=False),
    metavar="FILE.png",
    help="The picture to write (.png, .svg or .pdf).",
)
def plot(run: str | None, output: str) -> None:
    """Draw a run's scheduled rate, the rate it used and its loss, with each change labelled.

    It works for finished runs too, and needs matplotlib. The loss comes from hook.record_loss(loss).
    """
    path = Path(os.path.expanduser(output))  # noqa: PTH111 (Path's raises for an unknown user)
    kind = picture_format(path)
    if find_spec("matplotlib") is None:
        raise Refused("plot needs matplotlib", "Install it: pip install matplotlib")
    with Control(run) as control:
        status = control.status()
        curve = control._curve(status.run)
    if not curve.points:
        raise Refused(f"{status.run} has reported no update to this daemon", "Try again once it has.")
    from lrd.ctl.display.picture import picture

    data = picture(status, curve, kind)
    try:
        path.write_bytes(data)
    except OSError as error:
        raise Refused(f"cannot write {plain(output)} ({error.strerror})", "Choose another path.") from None
    click.echo(f"{status.run}: saved {plain(output)}")
