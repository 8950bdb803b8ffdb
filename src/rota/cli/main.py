"""The `rota` command: its subcommands, and what becomes of errors."""

import contextlib
import os
import sys
from typing import Any, NoReturn

import click

from rota.cli import dispy, shims
from rota.cli.cluster import accounting, daemons, nodes, operations, pools, queues_and_users
from rota.cli.jobs import controlling, files, reporting, submitting
from rota.cli.printing import INTERRUPTED, note, note_error
from rota.errors import RotaError, UsageError
from rota.model import os_errors
from rota.model.version import VERSION


class _Rota(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of use, not of the alphabet

    def main(self, *args: Any, **kwargs: Any) -> Any:
        """Around `invoke` too, since help is printed before that."""
        try:
            return super().main(*args, **kwargs)
        except OSError as error:
            _fail_locally(error)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RotaError as error:
            note_error(error)
            sys.exit(2 if isinstance(error, UsageError) else 1)
        except KeyboardInterrupt:
            note("interrupted")
            sys.exit(INTERRUPTED)
        except BrokenPipeError:  # a reader like `head` has simply had enough
            os._exit(1)


def _fail_locally(error: OSError) -> NoReturn:
    """The error's notes are hints."""
    with contextlib.suppress(OSError):  # stderr may be on the same disk
        note(os_errors.explain_uncaught(error))
        for hint in getattr(error, "__notes__", ()):
            note(hint, label="hint")
    os._exit(1)  # an ordinary exit would try to flush the same stream again


@click.group(cls=_Rota, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(VERSION, prog_name="rota")
def rota() -> None:
    """A durable queue for commands, scripts and Python calls.

    With nothing configured, the first command starts a personal cluster on this machine. A JOB is an
    id (12), one task (12.7) or the name of one of your jobs.

    \b
        rota run --array 1-100 -- python simulate.py --seed {}
        rota submit --cpus 4 --mem 8G --time 2h train.sh
        rota ls
    """


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands and jobs.

    \b
    bash, in ~/.bashrc:    eval "$(rota completion bash)"
    zsh, in ~/.zshrc:      eval "$(rota completion zsh)"
    fish, in config.fish:  rota completion fish | source
    """
    from click.shell_completion import shell_complete

    shell_complete(rota, {}, "rota", "_ROTA_COMPLETE", f"{shell}_source")


for command in (
    *submitting.COMMANDS,
    *reporting.COMMANDS,
    *controlling.COMMANDS,
    *files.COMMANDS,
    *nodes.COMMANDS,
    *pools.COMMANDS,
    *queues_and_users.COMMANDS,
    *accounting.COMMANDS,
    *operations.COMMANDS,
    *daemons.COMMANDS,
    dispy.dispy,
    shims.shims,
    completion,
):
    rota.add_command(command)


def main() -> None:
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # it was closed, and the next file opened would take its place
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))
    rota(prog_name="rota")
