"""`lrctl watch`."""

import os
import sys

import click

from lrd import protocol
from lrd.control import Control
from lrd.ctl.commands.options import run_option


@click.command()
@run_option
@click.option("--all", "every", is_flag=True, help="Show the table of all runs.")
def watch(run: str | None, every: bool) -> None:
    """Follow a run live: its rate and loss, each change, the chain and what is coming.

    q quits, and z zooms in on the latest updates and out again.

    While several runs are running and none is named, it shows a table of them. It only looks, and it waits
    for a daemon or a run that is not there yet. Into a pipe or a file it prints the view once.
    """
    from lrd.ctl.display import dashboard, render, screen
    from lrd.ctl.display.feed import Feed

    if every and run:
        raise click.UsageError("Give --run or --all, not both.")
    name = None if every else run or os.environ.get("LRD_RUN")
    feed = Feed(Control(), protocol.run_name(name) if name else None, every)
    console = render.console()
    if sys.stdout.isatty() and console.is_terminal and not console.is_dumb_terminal:
        screen.follow(console, feed)
    else:
        render.show(dashboard.page(console, feed.look()))
