"""Options and output that several commands share."""

import threading
from contextlib import suppress

import click

from lrd import protocol
from lrd._errors import LrdError, Refused
from lrd._text import plain, quoted
from lrd.control import Control

_COMPLETION_SECONDS = 0.5  # the shell hangs meanwhile


def complete_run(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
    names: list[str] = []

    def ask() -> None:
        with suppress(LrdError, OSError), Control() as control:
            names.extend(summary.run for summary in control.runs())

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(_COMPLETION_SECONDS)
    return [name for name in names if name.startswith(incomplete)]


def _named_values(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in pairs:
        name, _, value = (part.strip() for part in pair.partition("="))
        if not name or not value:
            raise Refused(
                f"--set takes NAME=VALUE, not {quoted(pair)}", "Write it like --set scheduler=cosine."
            )
        if values.setdefault(name, value) != value:
            raise Refused(f"--set {plain(name)} is given twice", "Keep one.")
    return values


values_option = click.option(
    "--set",
    "values",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_named_values,
    help="Fill a MolCRAFT placeholder, or choose PaddleDetection's release (2.1 or later).",
)
run_option = click.option(
    "--run",
    metavar="NAME",
    shell_complete=complete_run,
    help="The run.  [default: LRD_RUN, else the only one]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(value: object) -> None:
    click.echo(protocol.encode(value))
