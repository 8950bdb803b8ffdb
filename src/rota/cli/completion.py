"""`rota completion`."""

import click
from click.shell_completion import shell_complete


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands and jobs.

    \b
    bash, in ~/.bashrc:    eval "$(rota completion bash)"
    zsh, in ~/.zshrc:      eval "$(rota completion zsh)"
    fish, in config.fish:  rota completion fish | source
    """
    rota = click.get_current_context().find_root().command
    shell_complete(rota, {}, "rota", "_ROTA_COMPLETE", f"{shell}_source")
