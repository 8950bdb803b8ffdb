"""What `--dry-run` shows."""

import shlex

import click

from rota.cli.printing import describe_request, note, print_json, print_table
from rota.client.submit.drafts import Draft
from rota.model.jobs.dialects import Foreign, Reach
from rota.model.text import plain
from rota.model.units import counted, format_duration

_SHOWN_COMMANDS = 10
_REACHES = {Reach.ALL: "every process", Reach.SHELL: "the shell", Reach.STEPS: "what srun started"}


def show(draft: Draft, as_json: bool) -> None:
    submission, commands = draft.submission, draft.first_commands(_SHOWN_COMMANDS)
    request, total, facts = submission.terms.request, submission.total, _facts(draft)
    if as_json:
        shown = {"name": submission.name, "request": request, "tasks": {"total": total}, "commands": commands}
        print_json(shown | facts)
        return
    if draft.meaning and draft.meaning.options:
        rows = {"name": submission.name, "request": describe_request(request)} | facts
        print_table(
            (name.replace("_", " ").capitalize(), " ".join(value) if isinstance(value, list) else value)
            for name, value in rows.items()
            if value
        )
        click.echo()
    for command in commands:
        click.echo(plain(shlex.join(command)))
    first = f"the first {len(commands)} of " if total > len(commands) else ""
    note(f"nothing was submitted; {first}{counted(total, 'task')}, each with {describe_request(request)}")


def _facts(draft: Draft) -> dict[str, object]:
    command, meaning, submission = draft.command, draft.meaning, draft.submission
    terms, where = submission.terms, submission.terms.where
    after = [f"{job}:{condition}" for job, condition in draft.after]
    facts: dict[str, object] = {
        "dialect": command.foreign.dialect if command.foreign else None,
        "queue": terms.queue,
        "nodes": meaning.nodes if meaning else 1,
        "on": [*where.nodes, *(f"!{pattern}" for pattern in where.avoided), *where.labels],
        "exclusive": where.exclusive,
        "array": command.array,
        "max_running": terms.max_running,
        "after": after + [f"{job}:any" for job in (meaning.after_unfinished if meaning else ())],
        "hold": submission.hold,
        "priority": terms.priority,
        "rerun": terms.rerun,
        "directory": submission.work.cwd,
        "unlimited": [part.partition("_")[0] for part in terms.unlimited if not getattr(terms.request, part)],
    }
    own = {"stdout": command.stdout, "stderr": command.stderr}
    return facts | own | (_of_foreign(command.foreign, own) if command.foreign else {})


def _of_foreign(foreign: Foreign, own: dict[str, str | None]) -> dict[str, object]:
    stdout, alarm = own["stdout"] or foreign.stdout, foreign.alarm
    return ({"directory": "~"} if foreign.at_home else {}) | {
        "stdout": stdout,
        "stderr": own["stderr"] or (stdout if foreign.joined else foreign.stderr),
        "environment": "that of a login" if foreign.login else "the submitter's",
        "memory": None if foreign.limits_memory else "set aside, and not limited",
        "warning": alarm
        and f"{alarm.signal} to {_REACHES[alarm.reach]}, {format_duration(alarm.before_s)} before the limit",
    }
