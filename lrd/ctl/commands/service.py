"""`lrctl service`: running the daemon under the user's systemd."""

import os
import shlex
import subprocess
from pathlib import Path

import click

from lrd._errors import Refused
from lrd._net.endpoint import SOCKET_NAME, home, host_and_port, listens
from lrd._text import plain
from lrd.ctl.host import unit

_SYSTEMCTL_SECONDS = 120  # longer than systemd's own limit on a start
_LINGERING = """
systemd stops your services when your last login ends, and starts none at boot, unless lingering is on.
To turn it on (some hosts ask for root):

  loginctl enable-linger"""
_NO_SYSTEMD = """
The daemon was not started, because no systemd user manager answers ({why}).
If this host runs systemd, log in directly (not through su or sudo) and run:

  systemctl --user enable --now lrd

If it does not (a container, a batch job), start the daemon yourself:

  nohup {command} >> ~/lrd.log 2>&1 &"""


@click.group()
def service() -> None:
    """Run the daemon under systemd."""


@service.command()
@click.option("--listen", metavar="tcp://HOST:PORT", help="Passed on to lrd.")
@click.option(
    "--signals", type=click.Path(file_okay=False, path_type=Path), metavar="DIR", help="Passed on to lrd."
)
@click.option("--dry-run", is_flag=True, help="Print the unit, and change nothing.")
def install(listen: str | None, signals: Path | None, dry_run: bool) -> None:
    """Write the user unit lrd.service for this installation, enable it and start it.

    If LRD_HOME is set, the unit gets it too. An earlier unit that differs is kept beside the new one.
    """
    arguments = []
    if listen is not None:
        host_and_port(listen)
        arguments += ["--listen", listen]
    if signals is not None:
        arguments += ["--signals", str(signals.absolute())]
    # The default home stays out of the unit: it names the host, and hosts may share ~/.config.
    text = unit.render(arguments, home() if os.environ.get("LRD_HOME") else None)
    if dry_run:
        return click.echo(text, nl=False)
    changed = _put_in_place(text)
    if why := _systemctl("daemon-reload"):
        click.echo(_NO_SYSTEMD.format(why=why, command=shlex.join(["lrd", *arguments])))
    else:
        _enable(restart=changed)
    return click.echo(_LINGERING)


def _put_in_place(text: str) -> bool:
    path = unit.destination()
    try:
        if unit.holds(path, text):
            click.echo(plain(f"{path} is up to date."))
            return False
        kept = unit.write(path, text)
    except OSError as error:
        remedy = "Make that folder writable, or take the unit from --dry-run."
        raise Refused(f"cannot write {path}: {error.strerror}", remedy) from None
    click.echo(plain(f"Wrote {path}."))
    if kept is not None:
        click.echo(
            plain(f"The earlier unit differs. Its flags and edits no longer apply; it is kept as {kept}.")
        )
    return True


def _enable(restart: bool) -> None:
    if why := _systemctl("enable", unit.NAME):
        remedy = "If your shell sets XDG_CONFIG_HOME and systemd does not, unset it and try again."
        raise Refused(f"the unit is written, but systemd did not enable it ({why})", remedy)
    if listens(home() / SOCKET_NAME) and _systemctl("is-active", unit.NAME):
        click.echo("Enabled it, but did not start it: a daemon started some other way runs in this home.")
        click.echo("Stop that one (training goes on), then run: systemctl --user start lrd")
    elif why := _systemctl("restart" if restart else "start", unit.NAME):
        remedy = (
            "`journalctl --user -u lrd` says why. systemd keeps trying until `systemctl --user stop lrd`."
        )
        raise Refused(f"the unit is enabled, but the daemon did not start ({why})", remedy)
    else:
        click.echo("The daemon is enabled and runs. Its log: journalctl --user -u lrd")


def _systemctl(*words: str) -> str | None:
    """Returns why it failed, if it did."""
    try:
        result = subprocess.run(
            ["systemctl", "--user", *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_SYSTEMCTL_SECONDS,
        )
    except OSError as error:
        return f"systemctl: {error.strerror}"
    except subprocess.TimeoutExpired:
        return f"systemctl gave no answer in {_SYSTEMCTL_SECONDS} s"
    if result.returncode == 0:
        return None
    return plain(result.stderr.strip().partition("\n")[0]) or f"systemctl exited with {result.returncode}"
