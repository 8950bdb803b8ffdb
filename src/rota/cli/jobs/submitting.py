"""`rota run`, `submit`, `shell` and `attach`."""

import os
import sys
from typing import Any

import click

from rota.cli.arguments import one_job
from rota.cli.jobs import job_options, outcomes
from rota.cli.printing import INTERRUPTED, json_option, note, print_json
from rota.client.api import interrupts
from rota.client.api.client import Client, Target
from rota.client.submit import drafts, script_directives
from rota.client.submit.lookups import Lookups
from rota.errors import RefusedError, UsageError
from rota.model.jobs import templates
from rota.model.jobs.task_spec import ARRAY_AXIS
from rota.model.options.table import OPTIONS
from rota.model.views import JobView

_dry_run_option = click.option("--dry-run", is_flag=True, help="Show what would run, and submit nothing.")
_words = click.argument("words", nargs=-1, type=click.Path(readable=False))
_detach_key = click.option(
    "--detach-key",
    default="ctrl-]",
    show_default=True,
    metavar="KEY",
    help="Leaves the job running; or none.",
)


@click.command(cls=job_options.TakesCommand, params=job_options.of_command(), options_metavar="[OPTIONS] --")
@click.option("--tag", is_flag=True, help="Start each line of output with its task's number.")
@click.option("--pty", is_flag=True, help="Give the command a terminal, joined to this one.")
@_detach_key
@_dry_run_option
@json_option
@_words
def run(
    words: tuple[str, ...],
    dashes: bool,
    dry_run: bool,
    as_json: bool,
    tag: bool,
    pty: bool,
    detach_key: str,
    **options: Any,
) -> None:
    """Run a command, show its output, and exit as it does.

    Ctrl-C cancels the job. Closing the terminal leaves it running, and `rota logs -f` picks it up again.
    A job of one task reads what is piped in. With --json the tasks' output goes to stderr, and the finished
    job to stdout.

    \b
        rota run --array 1-100 -- python simulate.py --seed {}
        ls *.wav | rota run --each - -- flac {}
        rota run --grid lr=0.1,0.01 --grid depth=2,4,8 -- python train.py {lr} {depth}
        rota run --params grid.csv --retries 2 -- ./train --rate {rate}
        rota run --gpus 1 --pty -- ipython
    """
    if not words:
        raise UsageError("there is no command to run", "write it after --, as in: rota run -- hostname")
    draft = _draft(words, not dashes and os.path.isfile(words[0]), options, dry_run)
    script_directives.stream_output(draft)
    if pty:
        _check_runs_once(draft, options)
    if dry_run:
        _dry_run(draft, as_json)
    elif pty:
        _run_in_terminal(draft, detach_key, as_json)
    else:
        _run(draft, tag, as_json)


@click.command(cls=job_options.TakesJobOptions, params=job_options.of_shell())
@_detach_key
@_dry_run_option
@json_option
def shell(dry_run: bool, as_json: bool, detach_key: str, **options: Any) -> None:
    """Open your shell on a node, as a job.

    The detach key, a closed terminal or a broken link leaves it running, and `rota attach` returns to it.

    \b
        rota shell --cpus 4 --mem 16G --gpus 1 --time 2h
    """
    from rota.client.terminal import interactive

    draft = _draft((interactive.own_shell(),), False, options | {"name": options["name"] or "shell"}, dry_run)
    if dry_run:
        _dry_run(draft, as_json)
    else:
        _run_in_terminal(draft, detach_key, as_json)


@click.command()
@one_job
@_detach_key
def attach(job: str, detach_key: str) -> None:
    """Return to an interactive job of yours.

    Its recent output is shown. A terminal that is still attached to it is let go.
    """
    client = Client()
    view = client.show(client.resolve(job, unfinished=True).job)
    if view.state.finished:
        raise RefusedError(
            f"job {view.id} has finished: it is {view.state}",
            f"`rota logs {view.id}` may have its last output",
        )
    _attend(client, view, detach_key, is_own=False)


def _run(draft: drafts.Draft, tag: bool, as_json: bool) -> None:
    from rota.cli.jobs import following
    from rota.client.terminal import piping

    client = Client()
    pass_input = piping.offer(draft)
    job = _send(client, draft, cancel_if_interrupted=True)
    try:
        pass_input(client._connection, job.id)
        following.follow(client, Target(job.id), job, tag=tag, all_to_stderr=as_json)
    except KeyboardInterrupt:
        note(interrupts.cancel(client._connection, job.id))
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        note(f"the output was closed; job {job.id} goes on, and `rota cancel {job.id}` stops it")
        raise
    _conclude(client, job, as_json)


def _check_runs_once(draft: drafts.Draft, typed: dict[str, Any]) -> None:
    """What a dialect merely implies, like Grid Engine's exit code 99, is dropped without a word."""
    in_script = draft.meaning.places if draft.meaning else {}
    for name in ("requeue_exit", "requeue_exit_hold"):
        if typed[name] or in_script.get(name):
            raise UsageError(
                f"{OPTIONS[name].flag} does not go with --pty: a job with a terminal is not requeued"
            )
    if typed["rerun"]:
        raise UsageError("--rerun does not go with --pty: a job with a terminal ends with its node")


def _run_in_terminal(draft: drafts.Draft, key: str, as_json: bool) -> None:
    from rota.client.terminal import interactive

    interactive.parse_key(key)
    interactive.offer(draft)
    client = Client()
    _attend(client, _send(client, draft, cancel_if_interrupted=True), key, is_own=True, as_json=as_json)


def _attend(client: Client, job: JobView, key: str, *, is_own: bool, as_json: bool = False) -> None:
    from rota.cli.jobs import following
    from rota.client.terminal import interactive

    if interactive.attend(client._connection, job.id, key, cancel_if_interrupted=is_own):
        following.Lines(apart=False, tag=False).write(client.logs(job))  # what came too late to be relayed
        _conclude(client, job, as_json)


def _conclude(client: Client, job: JobView, as_json: bool) -> None:
    try:
        finished = client._bring_back(client.show(job))
    except KeyboardInterrupt:
        note(f"interrupted; job {job.id} has ended, and `rota fetch {job.id}` gets the rest of its files")
        sys.exit(INTERRUPTED)
    if as_json:
        print_json(finished)
    sys.exit(outcomes.report(client, Target(job.id), finished, also_success=sys.stderr.isatty()))


@click.command(cls=job_options.TakesCommand, params=job_options.of_command())
@_dry_run_option
@json_option
@_words
def submit(words: tuple[str, ...], dashes: bool, dry_run: bool, as_json: bool, **options: Any) -> None:
    """Queue a script or a command, and print the job's id.

    The script is copied now, so later edits do not change the job. Options go before it, and win over its
    #SBATCH, #$, #PBS and #ROTA lines.

    \b
        rota submit --cpus 4 --mem 8G train.sh --epochs 10
        rota submit --after train -- python plot.py
        echo 'sort big.txt > sorted.txt' | rota submit
    """
    if not words and (dashes or sys.stdin.isatty()):
        raise UsageError("there is nothing to run", "give a script, a command after --, or a script on stdin")
    draft = _draft(words or ("-",), not dashes, options, dry_run)
    if dry_run:
        _dry_run(draft, as_json)
        return
    job = _send(Client(), draft, cancel_if_interrupted=False)
    if as_json:
        print_json(job)
    else:
        click.echo(job.id)


def _dry_run(draft: drafts.Draft, as_json: bool) -> None:
    from rota.cli.jobs import dry_run
    from rota.client.submit import dry_runs

    dry_run.show(draft, as_json)
    if not dry_runs.check(Client(), draft) and not as_json:
        note("no cluster could be asked, so queues, nodes and limits were not checked")


def _draft(words: tuple[str, ...], is_script: bool, options: dict[str, Any], dry_run: bool) -> drafts.Draft:
    if is_script:
        options["script"] = words[0]
        words = words[1:]
    cluster = Lookups(lambda: Client()._connection, dry_run=dry_run)
    draft = script_directives.draft(words, job_options.typed(options), cluster=cluster)
    for line in draft.meaning.notes if draft.meaning else ():
        note(line)
    used = templates.words([*words, *templates.variable_templates(draft.submission.spec).values()])
    if options.get("each") and not is_script and "" not in used and "ROTA_ITEM" not in str(words):
        note("the command has no {}, so a task sees its line only as $ROTA_ITEM")
    command = draft.command
    unknown = used - templates.column_names(command.names).keys()
    for word in sorted(filter(str.isidentifier, unknown)) if command.names else ():
        note(f"{{{word}}} stays as it is: the columns are {', '.join(command.names[:20])}")
    for axis in command.grid if not is_script and "ROTA_PARAM_" not in str(words) else ():
        if axis.name != ARRAY_AXIS and axis.name.casefold() not in used:
            note(
                f"the command has no {{{axis.name}}}, so a task sees it only as ${templates.variable_name(axis.name)}"
            )
    return draft


def _send(client: Client, draft: drafts.Draft, *, cancel_if_interrupted: bool) -> JobView:
    try:
        return client._send(draft)
    except KeyboardInterrupt:
        note(interrupts.after_submit(client._connection, draft, cancel_it=cancel_if_interrupted))
        sys.exit(INTERRUPTED)
