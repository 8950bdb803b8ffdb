"""`rota run` and `rota submit`."""

import os
import shlex
import sys
from typing import Any, cast

import click

from rota.cli import following, outcomes
from rota.cli.arguments import stacked
from rota.cli.printing import INTERRUPTED, describe_request, json_option, note, print_json
from rota.client import drafts, interrupts
from rota.client.client import Client, Target
from rota.errors import UsageError
from rota.model import templates
from rota.model.text import plain
from rota.model.units import counted
from rota.model.views import JobView
from rota.model.work import Command

_SHOWN_COMMANDS = 10
_FILE = click.Path(allow_dash=True, readable=False)


class _TakesCommand(click.Command):
    """Options end at the first word, and `--` before that word says that it is a command."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = list(args)
        rest = super().parse_args(ctx, args)
        before = given[: len(given) - len(ctx.params.get("words") or ())]
        ctx.params["dashes"] = before[-1:] == ["--"]
        return rest


_OPTIONS = [
    click.option("--name", help="A name to refer to the job by."),
    click.option("--cpus", type=int, default=1, metavar="N", help="CPUs for each task.  [default: 1]"),
    click.option("--mem", metavar="SIZE", help="Memory for each task, like 512M or 4G."),
    click.option("--gpus", metavar="N", help="GPUs for each task: whole cards, or a part of one, like 0.25."),
    click.option("--gpu-mem", metavar="SIZE", help="GPU memory for each task; with --gpus, on each card."),
    click.option("--exclusive", is_flag=True, help="Give each task a whole node."),
    click.option("--queue", help="The queue to run in.  [default: default]"),
    click.option(
        "--priority", type=int, default=0, metavar="N", help="Higher goes first among your own jobs."
    ),
    click.option("--urgent", is_flag=True, help="Go ahead of everyone's jobs. For admins."),
    click.option("--time", metavar="DURATION", help="Time limit of each attempt, like 90m or 1:30:00."),
    click.option(
        "--array", metavar="RANGES", help="A task for each number, like 1-100:2,200. {} is the number."
    ),
    click.option(
        "--each", type=_FILE, metavar="FILE", help="A task for each line (- is stdin). {} is the line."
    ),
    click.option("--params", type=_FILE, metavar="CSV", help="A task for each row. {column} is its value."),
    click.option("--max-running", type=int, metavar="N", help="Run at most this many tasks at once."),
    click.option(
        "--retries", type=int, default=0, metavar="N", help="Try a failed task again, with back-off."
    ),
    click.option(
        "--no-rerun", is_flag=True, help="Fail a task whose node is lost, rather than run it again."
    ),
    click.option(
        "--after",
        multiple=True,
        metavar="JOB",
        help="Start when JOB has succeeded; JOB:failure and JOB:any also work. May be repeated.",
    ),
    click.option("--hold", is_flag=True, help="Start nothing until `rota release`."),
    click.option("--nice", type=int, default=0, metavar="N", help="Run at this niceness, from 0 to 19."),
    click.option("--env", multiple=True, metavar="NAME=VALUE", help="Set a variable. May be repeated."),
    click.option("--stdin", type=_FILE, metavar="FILE", help="Feed a copy of this file to every task."),
    click.option("--stdout", metavar="PATTERN", help="Write output to files, like logs/{job}.{task}.out."),
    click.option("--stderr", metavar="PATTERN", help="The same for errors; it may be the same pattern."),
    click.option(
        "--node", multiple=True, metavar="PATTERN", help="Use only these nodes, like 'ws[01-09]' or 'gpu*'."
    ),
    click.option("--label", multiple=True, metavar="KEY[=VALUE]", help="Use only nodes with this label."),
    click.option("--pool", metavar="NAME", help="Use only this pool's machines."),
    click.option(
        "--on",
        metavar="ENGINE",
        help="Run on an engine with no set-up, like slurm or slurm:partition=gpu,account=x.",
    ),
    click.option("--per-host", type=int, metavar="N", help="Run at most this many tasks on one host."),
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
    click.option("--dry-run", is_flag=True, help="Show the first commands, and submit nothing."),
    json_option,
    click.argument("words", nargs=-1, type=click.Path(readable=False)),
]


_job_options = stacked(*_OPTIONS)


@click.command(cls=_TakesCommand, options_metavar="[OPTIONS] --")
@click.option("--tag", is_flag=True, help="Start each line of output with its task's number.")
@_job_options
def run(
    words: tuple[str, ...], dashes: bool, dry_run: bool, as_json: bool, tag: bool, **options: Any
) -> None:
    """Run a command, show its output, and exit as it does.

    Ctrl-C cancels the job. Closing the terminal leaves it running, and `rota logs -f` picks it up again.
    With --json the tasks' output goes to stderr, and the finished job to stdout.

    \b
        rota run --array 1-100 -- python simulate.py --seed {}
        ls *.wav | rota run --each - -- flac {}
        rota run --params grid.csv --retries 2 -- ./train --rate {rate}
    """
    if not words:
        raise UsageError("there is no command to run", "write it after --, as in: rota run -- hostname")
    draft = _draft(words, not dashes and os.path.isfile(words[0]), options)
    if dry_run:
        _show(draft, as_json)
        return
    client = Client()
    job, ended = _send(client, draft, cancel_if_interrupted=True), None
    try:
        following.follow(client, Target(job.id), job, tag=tag, all_to_stderr=as_json)
        ended = finished = client.show(job)
        client._bring_back(finished)
    except KeyboardInterrupt:
        left = f"interrupted; job {job.id} has ended, and `rota fetch {job.id}` gets the rest of its files"
        note(left if ended else interrupts.cancel(client._connection, job.id))
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        note(f"the output was closed; job {job.id} goes on, and `rota cancel {job.id}` stops it")
        raise
    if as_json:
        print_json(finished)
    sys.exit(outcomes.report(client, Target(job.id), finished, also_success=sys.stderr.isatty()))


@click.command(cls=_TakesCommand)
@_job_options
def submit(words: tuple[str, ...], dashes: bool, dry_run: bool, as_json: bool, **options: Any) -> None:
    """Queue a script or a command, and print the job's id.

    The script is copied now, so later edits do not change the job. Options go before it.

    \b
        rota submit --cpus 4 --mem 8G train.sh --epochs 10
        rota submit --after train -- python plot.py
        echo 'sort big.txt > sorted.txt' | rota submit
    """
    if not words and (dashes or sys.stdin.isatty()):
        raise UsageError("there is nothing to run", "give a script, a command after --, or a script on stdin")
    draft = _draft(words or ("-",), not dashes, options)
    if dry_run:
        _show(draft, as_json)
        return
    job = _send(Client(), draft, cancel_if_interrupted=False)
    if as_json:
        print_json(job)
    else:
        click.echo(job.id)


def _draft(words: tuple[str, ...], is_script: bool, options: dict[str, Any]) -> drafts.Draft:
    options["rerun"] = not options.pop("no_rerun")
    options["env"] = dict(map(_variable, options["env"]))
    options["after"] = [job for jobs in options["after"] for job in jobs.split(",")]
    if is_script:
        options["script"], words = words[0], words[1:]
    draft = drafts.of_command(words, cast(drafts.CommandOptions, options))
    if (
        options["each"]
        and not is_script
        and "" not in templates.words(words)
        and "ROTA_ITEM" not in str(words)
    ):
        note("the command has no {}, so a task sees its line only as $ROTA_ITEM")
    command = draft.submission.work.program
    assert isinstance(command, Command)
    unknown = templates.words(words) - {column.casefold() for column in command.columns}
    for word in sorted(filter(str.isidentifier, unknown)) if command.columns else ():
        note(f"{{{word}}} stays as it is: the columns are {', '.join(command.columns[:20])}")
    return draft


def _variable(setting: str) -> tuple[str, str]:
    name, equals, value = setting.partition("=")
    if not equals and name not in os.environ:
        raise UsageError(
            f"--env {name} gives no value, and {name} is not set here", f"write --env {name}=VALUE"
        )
    return name, value if equals else os.environ[name]


def _send(client: Client, draft: drafts.Draft, *, cancel_if_interrupted: bool) -> JobView:
    try:
        return client._send(draft)
    except KeyboardInterrupt:
        note(interrupts.after_submit(client._connection, draft, cancel_it=cancel_if_interrupted))
        sys.exit(INTERRUPTED)


def _show(draft: drafts.Draft, as_json: bool) -> None:
    submission, commands = draft.submission, draft.first_commands(_SHOWN_COMMANDS)
    assert isinstance(submission.work.program, Command)
    request, total = submission.terms.request, submission.total
    if as_json:
        print_json(
            {"name": submission.name, "request": request, "tasks": {"total": total}, "commands": commands}
        )
        return
    for command in commands:
        click.echo(plain(shlex.join(command)))
    shown = f"the first {len(commands)} of " if total > len(commands) else ""
    note(f"nothing was submitted; {shown}{counted(total, 'task')}, each with {describe_request(request)}")


COMMANDS = [run, submit]
