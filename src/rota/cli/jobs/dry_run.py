"""What `--dry-run` shows."""

import shlex

import click

from rota.cli.printing import describe_request, note, option_rows, print_json, print_table
from rota.client.submit.drafts import Draft
from rota.model.jobs.dialects import BatchCompat
from rota.model.options import storing
from rota.model.text import plain
from rota.model.units import counted

_SHOWN_COMMANDS = 10
_IN_REQUEST = {"cpus", "mem", "time", "gpus", "gpu_mem", "nodes", "preemptible"}
_IN_PLACES = {"node", "exclude", "label"}  # the row "on"


def show(draft: Draft, as_json: bool) -> None:
    submission = draft.submission
    request = submission.policy.request
    total = submission.total
    commands = draft.first_commands(_SHOWN_COMMANDS)
    facts = _facts(draft)
    options = storing.describe(submission)
    if as_json:
        shown = {"name": submission.name, "request": request, "tasks": {"total": total}, "commands": commands}
        print_json(shown | facts | {"options": options})
        return
    if draft.meaning and draft.meaning.options:
        summary = {"name": submission.name, "request": describe_request(request)} | facts
        rows = option_rows({name: value for name, value in summary.items() if value})
        rows |= option_rows(options, apart_from=_IN_REQUEST | _IN_PLACES)
        print_table(rows.items())
        click.echo()
    else:  # then stdout has only the commands, which can be piped to a shell
        for name, text in option_rows(options, apart_from=_IN_REQUEST | {"name", "array", "grid"}).items():
            note(f"{name.lower()}: {text}")
    for command in commands:
        click.echo(plain(shlex.join(command)))
    first = f"the first {len(commands)} of " if total > len(commands) else ""
    note(f"nothing was submitted; {first}{counted(total, 'task')}, each with {describe_request(request)}")


def _facts(draft: Draft) -> dict[str, object]:
    """What a script's directives have come to."""
    command = draft.command
    meaning = draft.meaning
    submission = draft.submission
    policy = submission.policy
    constraints = policy.constraints
    after = list(map(str, draft.after))
    if meaning:
        after += (f"{job}:any" for job in meaning.after_unfinished)
        after += (f"{job}:each:any" for job in meaning.after_each_unfinished)
    facts: dict[str, object] = {
        "dialect": command.batch_compat.dialect if command.batch_compat else None,
        "project": policy.project,
        "queue": policy.queue,
        "nodes": policy.request.node_count,
        "on": [*constraints.nodes, *(f"!{pattern}" for pattern in constraints.avoided), *constraints.labels],
        "for_site": [
            word
            for name, value in (meaning.for_site.items() if meaning else ())
            for word in (value if name == "options" else [f"{name}={value}"])
        ],
        "exclusive": constraints.exclusive,
        "array": command.array,
        "max_running": policy.max_running,
        "after": after,
        "hold": submission.hold,
        "priority": policy.priority,
        "rerun": policy.rerun,
        "directory": submission.spec.cwd,
        "unlimited": [
            part.partition("_")[0] for part in policy.unlimited if not getattr(policy.request, part)
        ],
    }
    own = {"stdout": command.stdout, "stderr": command.stderr}
    return facts | own | (_of_batch_compat(command.batch_compat, own) if command.batch_compat else {})


def _of_batch_compat(batch_compat: BatchCompat, own: dict[str, str | None]) -> dict[str, object]:
    stdout = own["stdout"] or batch_compat.stdout
    return ({"directory": "~"} if batch_compat.at_home else {}) | {
        "stdout": stdout,
        "stderr": own["stderr"] or (stdout if batch_compat.joined else batch_compat.stderr),
        "environment": "that of a login" if batch_compat.login else "the submitter's",
        "memory": None if batch_compat.limits_memory else "set aside, and not limited",
    }
