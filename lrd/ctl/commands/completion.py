"""`lrctl completion`."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print a script that completes lrctl's commands, options and run names.

    \b
      eval "$(lrctl completion bash)"    # in ~/.bashrc
      eval "$(lrctl completion zsh)"     # in ~/.zshrc, after compinit
      lrctl completion fish | source     # in ~/.config/fish/config.fish
    """
    click.echo(_SHELLS[shell](ctx.find_root().command, {}, "lrctl", "_LRCTL_COMPLETE").source())
