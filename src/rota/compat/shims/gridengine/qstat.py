"""`qstat`."""

import re
import sys
import time
from xml.etree import ElementTree

from rota.client.api.client import Client
from rota.compat.shims import queue_names, rows
from rota.compat.shims.gridengine import job_names
from rota.compat.shims.rows import Row
from rota.directives.options import Option, Said, Table, flag, idle, listed, one_of
from rota.errors import UsageError
from rota.model.reasons import AwaitsTask, BeginTime, Dependency, Held
from rota.model.text import plain

_HEADER = f"job-ID  prior   name       user         state submit/start at     {'queue':30} slots ja-task-ID "
_KIND = r"h[uosjad]?|[prsa]"  # after h, a letter says whose hold it is
_HOLDS: dict[type, str] = {Held: "hu", Dependency: "hj", AwaitsTask: "hd", BeginTime: "ha"}


def _kinds(text: str) -> set[str]:
    if not re.fullmatch(f"(?:{_KIND})++", text):
        hint = "`rota ls --all` lists finished jobs" if "z" in text else None
        raise UsageError(f"{text[:40]!r} is not made of p, r, s, h and a", hint)
    return set(re.findall(_KIND, text))


def _kinds_of(row: Row) -> set[str]:
    if row.attempt:
        return {"a", "r"}
    if hold := _HOLDS.get(type(row.job.reason)):
        return {"a", "p"} if _state(row) == "Eqw" else {"a", "p", "h", hold}
    return {"a", "p"}


def _places(client: Client, typed: list[str]) -> list[str]:
    """With each alias replaced by its queue."""
    parts = [place.partition("@") for place in typed]
    queues = queue_names.resolve((queue for queue, _, _ in parts), client.queues())
    return [queue + at + host for queue, (_, at, host) in zip(queues, parts, strict=True)]


def _is_in(row: Row, place: str) -> bool:
    """A queue, or queue@host. A waiting task may yet come to any host."""
    queue, _, host = place.partition("@")
    if host.startswith("@"):
        raise UsageError(f"{place[:40]} cannot be honoured: rota has no host groups")
    return job_names.matches(row.job.queue, [queue or "*"]) and (
        not row.node or job_names.matches(row.node, [host or "*"])
    )


_TABLE = Table(
    [
        Option("-u", "users", listed, adds=True),
        Option("-q", "queues", listed, adds=True),
        Option("-s", "kinds", _kinds),
        Option("-g", "apart", one_of("d")),
        Option("-j", "jobs", listed),
        flag("-xml", "xml"),
        *idle("-ne", takes=0),  # it leaves out empty queues, and none are listed
    ],
    gnu=False,
)


def run(words: list[str]) -> int:
    if rest := _TABLE.parse(words, said := Said(), mixed=True):
        raise UsageError(f"invalid option argument {rest[0][:40]!r}", "one job is shown with -j")
    client = Client()
    if "jobs" in said:
        return _describe(client, said)
    places = _places(client, said.get("queues")) if "queues" in said else ["*"]
    users = said.get("users") or [client.whoami()]
    jobs = [job for job in client.ls(unfinished=True) if job_names.matches(job.owner, users)]
    found = [
        row
        for row in rows.of_listing(client, jobs, finished=False)
        if _kinds_of(row) & said.get("kinds", {"a"}) and any(_is_in(row, each) for each in places)
    ]
    found.sort(key=lambda row: (not row.attempt, _state(row) == "hqw"))
    if "apart" in said:
        found = [task for row in found for task in row.each()]
    if "xml" in said:
        print(_as_xml(found))
    elif found:
        print("\n".join([_HEADER, "-" * len(_HEADER.rstrip()), *map(_line, found)]))
    return 0


def _state(row: Row) -> str:
    if row.attempt:
        return "dr" if row.stopping else "r"
    reason = row.job.reason
    return (
        "Eqw"
        if isinstance(reason, Held) and reason.because
        else ("h" if isinstance(reason, Held | Dependency | AwaitsTask) else "") + "qw"
    )


def _priority(row: Row) -> str:
    return "0.00000" if _state(row) == "hqw" else "0.50000"


def _moment(row: Row, form: str) -> str:
    return time.strftime(
        form, time.localtime(row.attempt.started_at if row.attempt else row.job.submitted_at)
    )


def _place(row: Row) -> str:
    return f"{row.job.queue}@{row.node}" if row.node else ""


def _line(row: Row) -> str:
    job = row.job
    name = row.name.replace(" ", "_")  # tools split the line at spaces
    tasks = job_names.tasks(row) or " " * 7
    return (
        f"{job.id:7} {_priority(row)} {name:10.10} {job.owner:12.12} {_state(row):5} "
        f"{_moment(row, '%m/%d/%Y %H:%M:%S')} {_place(row):30.30} {job.request.total_cpus:5} {tasks}"
    )


def _as_xml(found: list[Row]) -> str:
    root = ElementTree.Element("job_info")
    running, pending = (ElementTree.SubElement(root, name) for name in ("queue_info", "job_info"))
    for row in found:
        parent, state = (running, "running") if row.attempt else (pending, "pending")
        item = ElementTree.SubElement(parent, "job_list", state=state)
        fields = {
            "JB_job_number": row.job.id,
            "JAT_prio": _priority(row),
            "JB_name": row.name,
            "JB_owner": row.job.owner,
            "state": _state(row),
            "JAT_start_time" if row.attempt else "JB_submission_time": _moment(row, "%Y-%m-%dT%H:%M:%S"),
            "queue_name": _place(row),
            "slots": row.job.request.total_cpus,
        }
        for name, value in (fields | ({"tasks": job_names.tasks(row)} if row.status.array else {})).items():
            ElementTree.SubElement(item, name).text = str(value)
    ElementTree.indent(root)
    return "<?xml version='1.0'?>\n" + ElementTree.tostring(root, "unicode", short_empty_elements=False)


def _describe(client: Client, said: Said) -> int:
    if "xml" in said:
        raise UsageError("-xml is for the list of jobs, and does not go with -j")
    named = job_names.named(client, said.get("jobs"), ["*"])
    if not any(named.values()):
        print(f"Following jobs do not exist: \n{plain(', '.join(named))}", file=sys.stderr)
        return 1
    for key, own in rows.by_job(row for found in named.values() for row in found).items():
        job = client.show(key)
        request = own[0].job.request
        resources = {"h_rt": request.time_s, "h_rss": request.memory_bytes, "gpu": request.gpus}
        fields = {
            "job_number": key,
            "submission_time": time.ctime(job.submitted_at),
            "execution_time": job.begin_at and time.ctime(job.begin_at),
            "owner": job.owner,
            "sge_o_workdir": job.batch_compat and job.batch_compat.submit_dir,
            "cwd": None if job.batch_compat and job.batch_compat.at_home else job.cwd,
            "hard resource_list": ",".join(
                f"{name}={value:.15g}" for name, value in resources.items() if value
            ),
            "job_name": own[0].name,
            "hard_queue_list": job.queue,
            "project": job.project,
            "script_file": "STDIN" if job.script == "-" else job.script,
            "jid_predecessor_list": ",".join(str(after.job) for after in job.after if not after.each),
            "ja_ad_predecessor_list": ",".join(str(after.job) for after in job.after if after.each),
            "job-array tasks": ",".join(filter(None, map(job_names.tasks, own))),
            "error reason" if _state(own[-1]) == "Eqw" else "scheduling info": job.message,
        }
        print("=" * 62)
        print("\n".join(f"{name + ':':28}{plain(str(value))}" for name, value in fields.items() if value))
    return 0
