"""`qacct`: a record for each attempt that has ended, or their sums."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from datetime import datetime

from rota.client.api.client import Client
from rota.compat.shims import queue_names, rows
from rota.compat.shims.gridengine import job_names
from rota.compat.shims.rows import Choice, Row
from rota.directives.meaning import own_name
from rota.directives.options import Option, Said, Table, count, refused
from rota.errors import UsageError
from rota.model.cluster.projects import project_name
from rota.model.jobs.tasks import Cause
from rota.model.text import plain
from rota.model.views import AttemptView

_EVERY = "*"
_NO_PROJECT = "NONE"
_MAY_STAND_ALONE = ("-j", "-o", "-q", "-h", "-P")
_MOST_DAYS = 10_000


def _moment(text: str) -> float:
    """[[CC]YY]MMDDhhmm[.SS]"""
    digits, _, seconds = text.partition(".")
    year = str(datetime.now().year)
    try:
        if not re.fullmatch(r"(?:[0-9]{2}){4,6}", digits):
            raise ValueError
        whole = year[: 12 - len(digits)] + digits + (seconds or "00")
        return datetime.strptime(whole, "%Y%m%d%H%M%S").timestamp()
    except ValueError:
        raise UsageError(f"{text[:40]!r} is not a time", "write it like 203105170900") from None


_TABLE = Table(
    [
        Option("-j", "job"),
        Option("-t", "tasks", lambda text: Choice.of(0, text).numbers),
        Option("-o", "owner"),
        Option("-q", "queue"),
        Option("-h", "host"),
        Option("-P", "project", lambda text: text if text == _NO_PROJECT else project_name(text)),
        Option("-b", "since", _moment),
        Option("-e", "until", _moment),
        Option("-d", "span_s", lambda text: min(count(text), _MOST_DAYS) * 86_400),
        *refused("-f", "rota keeps its accounts on the server"),
        *refused("-A, -D, -g, -l, -pe, -ar, -slots", "`rota usage` groups by user, project, queue and node"),
    ],
    gnu=False,
)
# What records are chosen and summed by, each with its title.
_GROUPS: dict[str, tuple[str, Callable[[Row], str]]] = {
    "host": ("HOST", lambda row: row.node),
    "queue": ("CLUSTER QUEUE", lambda row: row.job.queue),
    "owner": ("OWNER", lambda row: row.job.owner),
    "project": ("PROJECT", lambda row: row.account or _NO_PROJECT),
}
_OVER_A_LIMIT = "37  : qmaster enforced h_rt, h_cpu, or h_vmem limit"
_FAILURES = {
    Cause.SUCCESS: "0",
    Cause.EXIT_CODE: "0",
    Cause.TIME_LIMIT: _OVER_A_LIMIT,
    Cause.OUT_OF_MEMORY: _OVER_A_LIMIT,
}


def run(words: list[str]) -> int:
    if rest := _TABLE.parse(_filled_in(words), said := Said(), mixed=True):
        raise UsageError(f"invalid option argument {rest[0][:40]!r}", "a job is named with -j")
    if "tasks" in said and "job" not in said:
        raise UsageError("-t needs -j")
    if "span_s" in said:
        _settle_span(said)
    client = Client()
    if "queue" in said:
        said.put("queue", queue_names.resolve([said.get("queue")], client.queues())[0], "")
    found = [row for row in _records(client, said) if _passes(row, said)]
    if "job" not in said:
        _print_sums(found, [group for key, group in _GROUPS.items() if key in said])
        return 0
    if not found and (job := said.get("job")) != _EVERY:
        print(f"error: job {'id' if job.isdecimal() else 'name'} {plain(job)} not found", file=sys.stderr)
        return 1
    for row in found:
        print("=" * 62)
        print("\n".join(f"{name:13}{value}" for name, value in _fields(row).items() if value is not None))
    return 0


def _settle_span(said: Said) -> None:
    """The days of -d count on from -b, or else back from -e or from now."""
    if "since" not in said:
        said.put("since", said.get("until", time.time()) - said.get("span_s"), "")
    elif "until" not in said:
        said.put("until", said.get("since") + said.get("span_s"), "")


def _filled_in(words: list[str]) -> list[str]:
    """Without a value, some options stand for every job, owner and so on."""
    filled = []
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        filled += [word, _EVERY] if word in _MAY_STAND_ALONE and following.startswith("-") else [word]
    return filled


def _records(client: Client, said: Said) -> Iterator[Row]:
    """A row for each attempt that has ended."""
    job = said.get("job", _EVERY)
    if re.fullmatch("[0-9]{1,15}", job):
        ids = [int(job)]
    else:
        since = datetime.fromtimestamp(said.get("since")) if "since" in said else None
        jobs = client.ls(ended_since=since)
        ids = [each.id for each in jobs if job_names.matches(each.name, [own_name(job)])]
    choices = (Choice(each, said.get("tasks")) for each in ids)
    for key, own in rows.by_job(rows.of_jobs(client, choices, finished=True, lone_task=1)[0]).items():
        started = [row for row in own if row.attempt]
        earlier: dict[int, list[AttemptView]] = {}
        if any(row.attempt and row.attempt.attempt > 1 for row in started):
            for attempt in client.attempts(key):
                earlier.setdefault(attempt.task, []).append(attempt)
        for row in started:
            assert row.attempt
            attempts = earlier.get(row.attempt.task) or [row.attempt]
            yield from (row._replace(attempt=attempt) for attempt in attempts if attempt.ended_at)


def _passes(row: Row, said: Said) -> bool:
    assert row.attempt
    started_at = row.attempt.started_at
    if not said.get("since", started_at) <= started_at <= said.get("until", started_at):
        return False
    return all(job_names.matches(value(row), [said.get(key, _EVERY)]) for key, (_, value) in _GROUPS.items())


def _fields(row: Row) -> dict[str, object]:
    """None is what was not measured. rota has one figure for CPU time, and counts it as the user's."""
    attempt = row.attempt
    assert attempt
    cpu = None if attempt.cpu_s is None else f"{attempt.cpu_s:.3f}s"
    peak = None if attempt.peak_memory_bytes is None else _size(attempt.peak_memory_bytes)
    other_failure = "100 : assumedly after job" if attempt.signal else "1   : assumedly before job"
    return {
        "qname": row.job.queue,
        "hostname": row.node,
        "group": row.group,
        "owner": row.job.owner,
        "project": row.account or _NO_PROJECT,
        "department": "defaultdepartment",
        "jobname": row.name,
        "jobnumber": row.job.id,
        "taskid": attempt.task if row.status.array else "undefined",
        "account": plain((row.status.batch_compat and row.status.batch_compat.account) or "sge"),
        "priority": row.job.priority,
        "qsub_time": time.ctime(row.job.submitted_at),
        "start_time": time.ctime(attempt.started_at),
        "end_time": time.ctime(attempt.ended_at),
        "slots": row.cpus,
        "failed": _FAILURES.get(attempt.cause or Cause.SIGNAL, other_failure),
        "exit_status": attempt.exit_status,
        "ru_wallclock": f"{row.wall_s:.0f}s",
        "ru_utime": cpu,
        "ru_maxrss": peak,
        "cpu": cpu,
        "maxvmem": peak,
    }


def _size(size_bytes: int) -> str:
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, 4)
    return f"{size_bytes / 1024**power:.3f}{('B', 'KB', 'MB', 'GB', 'TB')[power]}"


def _print_sums(found: list[Row], groups: list[tuple[str, Callable[[Row], str]]]) -> None:
    """MEMORY is gigabytes at the peak, times seconds of CPU. rota does not measure input and output."""
    together: dict[tuple[str, ...], list[AttemptView]] = {}
    wall_s: dict[tuple[str, ...], float] = {}
    for row in found:
        assert row.attempt
        key = tuple(value(row) for _, value in groups)
        together.setdefault(key, []).append(row.attempt)
        wall_s[key] = wall_s.get(key, 0) + row.wall_s
    titles = tuple(title for title, _ in groups)
    widths = [max(map(len, column)) + 1 for column in zip(titles, *together, strict=True)]

    def line(names: tuple[str, ...], *figures: str) -> str:
        sizes = (13, 14, 14, 14, 19, 19, 19)
        return "".join([*map(str.ljust, names, widths), *map(str.rjust, figures, sizes)])

    header = line(titles, "WALLCLOCK", "UTIME", "STIME", "CPU", "MEMORY", "IO", "IOW")
    print(*([] if groups else ["Total System Usage"]), header, "=" * len(header), sep="\n")
    for key, attempts in sorted(together.items()):
        cpu_s = sum(each.cpu_s or 0 for each in attempts)
        memory = sum((each.cpu_s or 0) * (each.peak_memory_bytes or 0) for each in attempts) / 2**30
        print(line(key, f"{wall_s[key]:.0f}", *(f"{each:.3f}" for each in (cpu_s, 0, cpu_s, memory, 0, 0))))
