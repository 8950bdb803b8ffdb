"""Grid Engine's ways to name jobs and tasks."""

import fnmatch
import re
from collections.abc import Iterable

from rota.client.api.client import Client
from rota.compat.shims import rows
from rota.compat.shims.rows import Choice, Row
from rota.directives.meaning import own_name

# 12, 12.3, 12.1-9:2, and PBS's 12.rota, 12[].rota and 12[3].rota
_ID = re.compile(r"([0-9]{1,15})(?:\.([0-9][0-9:-]*)|(?:\[([0-9]*)\])?(?:\.rota)?)")


def named(client: Client, texts: Iterable[str], users: list[str] | None = None) -> dict[str, list[Row]]:
    """The unfinished rows of these users for each id, name or pattern. With no users, a name is the caller's."""
    choices: dict[str, list[Choice]] = {}
    listing = None
    for word in (word for text in texts for word in text.split(",") if word):
        if match := _ID.fullmatch(word):
            choices[word] = [Choice.of(int(match[1]), match[2] or match[3])]
            continue
        if listing is None:
            owners = users or [client.whoami()]
            listing = [job for job in client.ls(unfinished=True) if matches(job.owner, owners)]
        choices[word] = [Choice(job.id) for job in listing if matches(job.name, [own_name(word)])]
    every = (choice for each in choices.values() for choice in each)
    unfinished = rows.of_jobs(client, every, finished=False, lone_task=1)[0]
    found = rows.by_job(row for row in unfinished if matches(row.job.owner, users or ["*"]))
    return {word: [row for job, _ in each for row in found.pop(job, [])] for word, each in choices.items()}


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def tasks(row: Row) -> str:
    if not row.status.array:
        return ""
    return ",".join(f"{r[0]}-{r[-1]}:{r.step}" if len(r) > 1 else str(r[0]) for r in row.numbers)
