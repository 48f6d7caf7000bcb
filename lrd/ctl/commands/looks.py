"""The commands that ask the daemon one question."""

import click

from lrd._text import plain
from lrd.control import Control
from lrd.ctl.commands.options import complete_run, json_option, print_json, run_option


@click.command()
@run_option
@json_option
def status(run: str | None, as_json: bool) -> None:
    """Show a run's rate, every link's answer with the winner starred, its overrides and any problems."""
    with Control(run) as control:
        answer = control.status()
    if as_json:
        return print_json(answer)
    from lrd.ctl.display import render

    return render.show(render.status_page(answer))


@click.command()
@json_option
def runs(as_json: bool) -> None:
    """List the runs that the daemon knows, running ones first."""
    with Control() as control:
        answer = control.runs()
    if as_json:
        return print_json(answer)
    from lrd.ctl.display import render

    return render.show(render.runs_table(answer) if answer else render.NO_RUNS)


@click.command()
@run_option
@json_option
def history(run: str | None, as_json: bool) -> None:
    """Show who changed what, when and why, with refusals and resumes. It works for finished runs too."""
    with Control(run) as control:
        answer = control.history()
    if as_json:
        return print_json(answer)
    from lrd.ctl.display import render

    return render.show(render.history_table(answer))


@click.command()
@run_option
@json_option
def path(run: str | None, as_json: bool) -> None:
    """Print the path of a run's signal file. With --run, the run need not have started.

    \b
      echo 1e-4 > "$(lrctl path)"
    """
    with Control(run) as control:
        answer = control._signal_path()
    return print_json(answer) if as_json else click.echo(plain(answer.path))


@click.command()
@run_option
@click.option("--lineage", metavar="ID", help="An earlier start under this name, from `history --json`.")
@click.option("--json", "as_json", is_flag=True, help="Print it on one line.")
def export(run: str | None, lineage: str | None, as_json: bool) -> None:
    """Print the changes that the run's present weights have seen, for attach(replay=FILE).

    \b
      lrctl export > steering.json
    """
    with Control(run) as control:
        record = control.export(lineage=lineage)
    if record["first_step"]:
        click.echo(f"warning: this daemon knows the run only from step {record['first_step']:,} on", err=True)
    print_json(record, indent=not as_json)


@click.command()
@click.argument("run", shell_complete=complete_run)
@json_option
def forget(run: str, as_json: bool) -> None:
    """Remove RUN's overrides, history and curve from the journal. It must not be running."""
    with Control() as control:
        answer = control._forget(run)
    return print_json(answer) if as_json else click.echo(f"{answer.run}: forgotten")
