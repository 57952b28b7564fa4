"""`floodmark completion`: the script with which a shell completes commands, options and paths.

The script calls back on each Tab. click then parses the unfinished line with `resilient_parsing`,
under which no option may open a file or a connection.
"""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and paths in a shell.

    Put the line for your shell in ~/.bashrc, in ~/.zshrc after compinit, or in
    ~/.config/fish/config.fish.

    \b
    Examples:
      eval "$(floodmark completion bash)"
      eval "$(floodmark completion zsh)"
      floodmark completion fish | source
    """
    completer = _SHELLS[shell](ctx.find_root().command, {}, "floodmark", "_FLOODMARK_COMPLETE")
    click.echo(completer.source())
