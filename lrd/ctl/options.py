"""Options and output that several commands share."""

import click

from lrd import protocol
from lrd._errors import LrdError
from lrd.control import Control


def complete_run(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
    try:
        with Control() as control:
            return [summary.run for summary in control.runs() if summary.run.startswith(incomplete)]
    except LrdError:
        return []


run_option = click.option(
    "--run",
    metavar="NAME",
    shell_complete=complete_run,
    help="The run.  [default: LRD_RUN, else the only one]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(value: object) -> None:
    click.echo(protocol.encode(value))
