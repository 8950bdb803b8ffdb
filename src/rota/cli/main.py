"""The `rota` command: its subcommands, and what becomes of errors."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any, NoReturn

import click

from rota.cli.printing import INTERRUPTED, note, note_error
from rota.errors import RotaError, UsageError
from rota.model import os_errors
from rota.model.version import VERSION

# The sections of the help, the most used first. Each command is the function of its name in that module of rota.cli.
_SECTIONS = {
    "Run jobs": {
        "run": "jobs.submitting",
        "submit": "jobs.submitting",
        "shell": "jobs.submitting",
        "attach": "jobs.submitting",
    },
    "Watch jobs": {
        "ls": "jobs.reporting",
        "show": "jobs.showing",
        "results": "jobs.results",
        "logs": "jobs.logs",
        "why": "jobs.reporting",
        "wait": "jobs.reporting",
        "top": "cluster.operations",
        "web": "cluster.operations",
    },
    "Change jobs": {
        "cancel": "jobs.job_control",
        "retry": "jobs.job_control",
        "alter": "jobs.job_control",
        "requeue": "jobs.job_control",
        "hold": "jobs.job_control",
        "release": "jobs.job_control",
        "renew": "jobs.job_control",
        "fetch": "jobs.files",
        "rm": "jobs.files",
    },
    "Machines and sharing": {
        "nodes": "cluster.nodes",
        "pools": "cluster.pools",
        "queues": "cluster.queues_and_users",
        "users": "cluster.queues_and_users",
        "projects": "cluster.projects",
        "usage": "cluster.accounting",
        "simulate": "cluster.accounting",
    },
    "Set up and run a cluster": {
        "setup": "setup.commands",
        "doctor": "setup.doctor",
        "login": "cluster.daemons",
        "server": "cluster.daemons",
        "agent": "cluster.daemons",
        "down": "cluster.daemons",
        "config": "cluster.operations",
        "db": "cluster.operations",
    },
    "Other tools": {"shims": "shims", "dispy": "dispy", "completion": "completion"},
}
_MODULES = {name: module for section in _SECTIONS.values() for name, module in section.items()}


class _Commands(Mapping[str, click.Command]):
    """Imports a command when it is asked for, so that none pays for the others' imports."""

    def __getitem__(self, name: str) -> click.Command:
        module = import_module(f"rota.cli.{_MODULES[name]}")
        command: click.Command = getattr(module, name)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


class _Rota(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of use, not of the alphabet

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        name_width = max(map(len, _MODULES))
        text_width = formatter.width - name_width - 6  # less the indent and the gap
        for title, names in _SECTIONS.items():
            rows = [
                (name.ljust(name_width), self.commands[name].get_short_help_str(text_width)) for name in names
            ]
            with formatter.section(title):
                formatter.write_dl(rows)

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


@click.group(
    cls=_Rota,
    commands=_Commands(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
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


def main() -> None:
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # it was closed, and the next file opened would take its place
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))
    _load_command(sys.argv[1] if len(sys.argv) > 1 else "")
    rota(prog_name="rota")


def _load_command(name: str) -> None:
    """Nothing that imports make is garbage, so the collector is spared looking at it, now and at exit."""
    gc.disable()
    if name in ("run", "submit"):
        from rota.client.submit import git_status

        with contextlib.suppress(OSError):  # the command will say that its directory is gone
            git_status.ask_ahead(os.getcwd())
    rota.commands.get(name)
    gc.freeze()
    gc.enable()
