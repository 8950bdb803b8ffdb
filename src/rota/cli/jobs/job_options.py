"""The options of a new job, on the command line."""

import os
from typing import Any, cast

import click

from rota.cli.arguments import cloud_keywords, credential_options, stacked
from rota.cli.printing import json_option
from rota.client.submit.drafts import CommandOptions
from rota.client.submit.script_directives import DIALECTS
from rota.errors import UsageError

_FILE = click.Path(allow_dash=True, readable=False)


class TakesCommand(click.Command):
    """Options end at the first word, and `--` before that word says that it is a command."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = list(args)
        rest = super().parse_args(ctx, args)
        before = given[: len(given) - len(ctx.params.get("words") or ())]
        ctx.params["dashes"] = before[-1:] == ["--"]
        return rest


_REQUEST = [
    click.option("--name", help="A name to refer to the job by."),
    click.option("--cpus", type=int, metavar="N", help="CPUs for each task.  [default: 1]"),
    click.option("--mem", metavar="SIZE", help="Memory for each task, like 512M or 4G."),
    click.option("--gpus", metavar="N", help="GPUs for each task: whole cards, or a part of one, like 0.25."),
    click.option("--gpu-mem", metavar="SIZE", help="GPU memory for each task; with --gpus, on each card."),
    click.option("--exclusive", is_flag=True, help="Give each task a whole node."),
    click.option("--alone", is_flag=True, help="Let no other job run meanwhile, if the queue allows that."),
    click.option("--queue", help="The queue to run in.  [default: default]"),
    click.option("--priority", type=int, metavar="N", help="Higher goes first among your own jobs."),
    click.option("--urgent", is_flag=True, help="Go ahead of everyone's jobs. For admins."),
    click.option("--time", metavar="DURATION", help="Time limit of each attempt, like 90m or 1:30:00."),
    click.option(
        "--after",
        multiple=True,
        metavar="JOB",
        help="Start when JOB has succeeded; JOB:failure and JOB:any also work. May be repeated.",
    ),
    click.option("--hold", is_flag=True, help="Start nothing until `rota release`."),
    click.option("--nice", type=int, metavar="N", help="Run at this niceness, from 0 to 19."),
    click.option(
        "--env",
        multiple=True,
        metavar="NAME=VALUE",
        help="Set a variable; {} and {column} work here. May be repeated.",
    ),
    credential_options,
]
_TASKS = [
    click.option(
        "--array", metavar="RANGES", help="A task for each number, like 1-100:2,200. {} is the number."
    ),
    click.option(
        "--each", type=_FILE, metavar="FILE", help="A task for each line (- is stdin). {} is the line."
    ),
    click.option(
        "--params",
        type=_FILE,
        metavar="FILE[:SHEET]",
        help="A task for each row of a CSV file or spreadsheet. {column} is its value.",
    ),
    click.option("--max-running", type=int, metavar="N", help="Run at most this many tasks at once."),
    click.option("--retries", type=int, metavar="N", help="Try a failed task again, with back-off."),
    click.option(
        "--no-rerun", is_flag=True, help="Fail a task whose node is lost, rather than run it again."
    ),
    click.option("--stdin", type=_FILE, metavar="FILE", help="Feed a copy of this file to every task."),
    click.option("--stdout", metavar="PATTERN", help="Write output to files, like logs/{job}.{task}.out."),
    click.option("--stderr", metavar="PATTERN", help="The same for errors; it may be the same pattern."),
    click.option("--per-host", type=int, metavar="N", help="Run at most this many tasks on one host."),
    click.option(
        "--dialect",
        type=click.Choice([str(each) for each in DIALECTS], False),
        help="Whose directives to read.  [default: the script's]",
    ),
]
_PLACE = [
    click.option(
        "--node", multiple=True, metavar="PATTERN", help="Use only these nodes, like 'ws[01-09]' or 'gpu*'."
    ),
    click.option("--label", multiple=True, metavar="KEY[=VALUE]", help="Use only nodes with this label."),
    click.option("--arch", help="Use only nodes of this architecture, like x86_64 or aarch64."),
    click.option("--pool", metavar="NAME", help="Use only this pool's machines."),
    click.option(
        "--on",
        metavar="ENGINE",
        help="Run on an engine with no set-up, like slurm or slurm:partition=gpu,account=x.",
    ),
    cloud_keywords,
    click.option(
        "--hosts", multiple=True, metavar="HOSTS", help="Borrow SSH hosts: a pattern, @FILE or '!COMMAND'."
    ),
    click.option("--exclude", multiple=True, metavar="HOSTS", help="Leave these out of --hosts."),
    click.option("--max-hosts", type=int, metavar="N", help="Borrow at most this many, least loaded first."),
    click.option(
        "--max-load", metavar="CPUS", help="Spare a host while other programs use more CPUs than this."
    ),
    click.option(
        "--min-free-mem", metavar="SIZE", help="Spare a host while it has less memory free than this."
    ),
    click.option(
        "--snapshot/--no-snapshot",
        default=None,
        help="Run in a copy of this directory everywhere, or only on nodes that have the directory itself.",
    ),
    click.option("--send", multiple=True, type=_FILE, metavar="PATH", help="Add this to the snapshot."),
    click.option(
        "--collect", multiple=True, metavar="GLOB", help="Bring back only these of the files written."
    ),
    click.option("--keep-files", is_flag=True, help="Leave what tasks write on nodes that allow it."),
    click.option(
        "--with", "packages", multiple=True, metavar="PACKAGE", help="Run in an environment with this."
    ),
    click.option("--dry-run", is_flag=True, help="Show what would run, and submit nothing."),
    json_option,
]
of_shell = stacked(*_REQUEST, *_PLACE)
of_command = stacked(
    *_REQUEST,
    *_TASKS,
    *_PLACE,
    click.argument("words", nargs=-1, type=click.Path(readable=False)),
)


def typed(options: dict[str, Any]) -> CommandOptions:
    """Only those that were given, so that a script's directives count for the rest."""
    found = {
        name: value
        for name, value in options.items()
        if value != () and (value is not False or name == "snapshot")
    }
    if found.pop("no_rerun", False):
        found["rerun"] = False
    found["env"] = dict(map(_variable, found.get("env", ())))
    if "after" in found:
        found["after"] = [job for jobs in found["after"] for job in jobs.split(",")]
    return cast(CommandOptions, found)


def _variable(setting: str) -> tuple[str, str]:
    name, equals, value = setting.partition("=")
    if not equals and name not in os.environ:
        raise UsageError(
            f"--env {name} gives no value, and {name} is not set here", f"write --env {name}=VALUE"
        )
    return name, value if equals else os.environ[name]
