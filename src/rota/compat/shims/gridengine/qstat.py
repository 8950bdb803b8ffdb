"""`qstat`."""

import re
import sys
import time
from collections.abc import Mapping
from xml.etree import ElementTree

from rota.client.api.client import Client
from rota.compat.shims import queue_names, rows
from rota.compat.shims.gridengine import job_names, queue_instances
from rota.compat.shims.gridengine.queue_instances import Instance
from rota.compat.shims.rows import Row
from rota.directives.options import Option, Said, Table, flag, listed, one_of
from rota.errors import UsageError
from rota.model.reasons import AwaitsTask, BeginTime, Dependency, Held
from rota.model.text import plain

_HEADER = f"job-ID  prior   name       user         state submit/start at     {'queue':30} slots ja-task-ID "
_QUEUES_HEADER = f"{'queuename':30} qtype resv/used/tot. load_avg arch          states"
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
    if group := next((place for place in typed if "@@" in place), None):
        raise UsageError(f"{group[:40]} cannot be honoured: rota has no host groups")
    parts = [place.partition("@") for place in typed]
    queues = queue_names.resolve((queue for queue, _, _ in parts), client.queues())
    return [queue + at + host for queue, (_, at, host) in zip(queues, parts, strict=True)]


def _is_in(queue: str, node: str, places: list[str]) -> bool:
    """A place is a queue, or queue@host. A waiting task has no node, and may yet come to any."""
    return any(
        job_names.matches(queue, [queues or "*"]) and (not node or job_names.matches(node, [hosts or "*"]))
        for queues, _, hosts in (place.partition("@") for place in places)
    )


_TABLE = Table(
    [
        Option("-u", "users", listed, adds=True),
        Option("-q", "queues", listed, adds=True),
        Option("-s", "kinds", _kinds),
        Option("-g", "apart", one_of("d")),
        Option("-j", "jobs", listed),
        flag("-xml", "xml"),
        flag("-f", "full"),
        flag("-ne", "none_empty"),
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
        if _kinds_of(row) & said.get("kinds", {"a"}) and _is_in(row.job.queue, row.node, places)
    ]
    found.sort(key=lambda row: (not row.attempt, _state(row) == "hqw"))
    if "apart" in said:
        found = [task for row in found for task in row.each()]
    instances = _instances(client, found, places, said) if "full" in said else None
    if "xml" in said:
        print(_as_xml(found, instances))
    elif instances is not None:
        _print_full(found, instances)
    elif found:
        print("\n".join([_HEADER, "-" * len(_HEADER.rstrip()), *map(_line, found)]))
    return 0


def _instances(client: Client, found: list[Row], places: list[str], said: Said) -> list[Instance]:
    """Their slots count everyone's tasks, and their rows are those of `found`."""
    running = queue_instances.running_by_node(client)
    shown = queue_instances.by_node(found)
    instances = [
        instance._replace(
            running=[row for row in shown.get(node.name, []) if row.job.queue == instance.queue]
        )
        for node in client.nodes()
        for instance in queue_instances.of_node(node, running.get(node.name, []))
        if _is_in(instance.queue, node.name, places) and (instance.slots_used or "none_empty" not in said)
    ]
    return sorted(instances, key=lambda instance: instance.name)


def _print_full(found: list[Row], instances: list[Instance]) -> None:
    if instances:
        print(_QUEUES_HEADER)
    for instance in instances:
        load = queue_instances.load(instance.node) or "-NA-"
        architecture = queue_instances.architecture(instance.node) or "-NA-"
        print("-" * 81)
        print(
            f"{instance.name:30.30} {queue_instances.TYPE:5} {instance.slots:14} {load:8} {architecture:13} "
            + instance.state
        )
        for row in instance.running:
            print(_line(row, with_queue=False))
    if waiting := [row for row in found if not row.attempt]:
        print("", "#" * 76, " - PENDING JOBS" * 5, "#" * 76, sep="\n")
        for row in waiting:
            print(_line(row, with_queue=False))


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


def _line(row: Row, *, with_queue: bool = True) -> str:
    job = row.job
    name = row.name.replace(" ", "_")  # tools split the line at spaces
    tasks = job_names.tasks(row) or " " * 7
    place = f"{_place(row):30.30} " if with_queue else ""
    return (
        f"{job.id:7} {_priority(row)} {name:10.10} {job.owner:12.12} {_state(row):5} "
        f"{_moment(row, '%m/%d/%Y %H:%M:%S')} {place}{job.request.total_cpus:5} {tasks}"
    )


def _as_xml(found: list[Row], instances: list[Instance] | None) -> str:
    """With `instances`, the tasks that run are listed within those."""
    root = ElementTree.Element("job_info")
    running, pending = (ElementTree.SubElement(root, name) for name in ("queue_info", "job_info"))
    for instance in instances or ():
        item = _add_instance(running, instance)
        for row in instance.running:
            _add_job(item, row, with_queue=False)
    for row in found:
        if not row.attempt or instances is None:
            _add_job(running if row.attempt else pending, row, with_queue=instances is None)
    ElementTree.indent(root)
    return "<?xml version='1.0'?>\n" + ElementTree.tostring(root, "unicode", short_empty_elements=False)


def _add_instance(parent: ElementTree.Element, instance: Instance) -> ElementTree.Element:
    fields = {
        "name": instance.name,
        "qtype": queue_instances.TYPE,
        "slots_used": instance.slots_used,
        "slots_resv": 0,
        "slots_total": instance.node.cpus,
        "load_avg": queue_instances.load(instance.node),
        "arch": queue_instances.architecture(instance.node),
        "state": instance.state or None,
    }
    return _fill(ElementTree.SubElement(parent, "Queue-List"), fields)


def _add_job(parent: ElementTree.Element, row: Row, *, with_queue: bool) -> None:
    fields = {
        "JB_job_number": row.job.id,
        "JAT_prio": _priority(row),
        "JB_name": row.name,
        "JB_owner": row.job.owner,
        "state": _state(row),
        "JAT_start_time" if row.attempt else "JB_submission_time": _moment(row, "%Y-%m-%dT%H:%M:%S"),
        "queue_name": _place(row) if with_queue else None,
        "slots": row.job.request.total_cpus,
        "tasks": job_names.tasks(row) or None,
    }
    _fill(ElementTree.SubElement(parent, "job_list", state="running" if row.attempt else "pending"), fields)


def _fill(item: ElementTree.Element, fields: Mapping[str, object]) -> ElementTree.Element:
    for name, value in fields.items():
        if value is not None:
            ElementTree.SubElement(item, name).text = str(value)
    return item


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
