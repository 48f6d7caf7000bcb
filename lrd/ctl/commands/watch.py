"""`lrctl watch`."""

import os
import sys

import click

from lrd import protocol
from lrd._records.pages import is_pattern
from lrd.control import Control
from lrd.ctl.commands.options import runs_to_look_at


@click.command()
@runs_to_look_at
@click.option("--all", "every", is_flag=True, help="Show the table of all runs.")
def watch(runs: tuple[str, ...], every: bool) -> None:
    """Follow a run live: its rate and loss, each change, the chain and what is coming.

    q quits, and z zooms in on the latest updates and out again.

    While several runs are running and none is named, it shows a table of them. It only looks, and it waits
    for a daemon or a run that is not there yet. Into a pipe or a file it prints the view once.
    """
    from lrd.ctl.display import dashboard, render, screen
    from lrd.ctl.display.feed import Feed

    if every and runs:
        raise click.UsageError("Give --run or --all, not both.")
    given = () if every else tuple(filter(None, runs)) or tuple(filter(None, [os.environ.get("LRD_RUN")]))
    if len(given) > 1 or any(map(is_pattern, given)):
        feed = Feed(Control(), None, every=True, match=given)
    else:
        feed = Feed(Control(), protocol.run_name(given[0]) if given else None, every)
    console = render.console()
    if sys.stdout.isatty() and console.is_terminal and not console.is_dumb_terminal:
        screen.follow(console, feed)
    else:
        render.show(dashboard.page(console, feed.look()))
