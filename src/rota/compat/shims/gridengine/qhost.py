"""`qhost`. What rota does not know of a node, like its sockets, is a dash."""

import time
from xml.etree import ElementTree

from rota.client.api.client import Client
from rota.compat.shims import queue_names, rows
from rota.compat.shims.gridengine import job_names
from rota.compat.shims.rows import Row
from rota.directives.options import Option, Said, Table, flag, listed, refused
from rota.errors import NotFoundError, UsageError
from rota.model.views import NodeView

_TABLE = Table(
    [
        Option("-h", "hosts", listed, adds=True),
        Option("-u", "users", listed, adds=True),
        flag("-q", "queues"),
        flag("-j", "jobs"),
        flag("-ncb", "no_sockets"),
        flag("-xml", "xml"),
        *refused("-F, -l", "`rota nodes` shows each node's resources and labels"),
    ],
    gnu=False,
)
# By its name in XML, each with its title and its layout.
_COLUMNS = {
    "arch_string": ("ARCH", "12"),
    "num_proc": ("NCPU", ">4"),
    "m_socket": ("NSOC", ">4"),
    "m_core": ("NCOR", ">4"),
    "m_thread": ("NTHR", ">4"),
    "load_avg": ("LOAD", ">5"),
    "mem_total": ("MEMTOT", ">7"),
    "mem_used": ("MEMUSE", ">7"),
    "swap_total": ("SWAPTO", ">7"),
    "swap_used": ("SWAPUS", ">7"),
}
_OF_SOCKETS = ("m_socket", "m_core", "m_thread")
_ARCHITECTURES = {"x86_64": "lx-amd64", "aarch64": "lx-arm64"}
_QUEUE_STATES = {
    "draining": "d",
    "drained": "d",
    "maintenance": "D",
    "benched": "E",
    "busy": "a",
    "silent": "au",
    "lost": "au",
}
_JOBS_HEADER = (
    "job-ID  prior   name       user         state submit/start at     queue      master ja-task-ID "
)


def run(words: list[str]) -> int:
    if rest := _TABLE.parse(words, said := Said(), mixed=True):
        raise UsageError(f"invalid option argument {rest[0][:40]!r}", "hosts are named with -h")
    with_jobs = "jobs" in said or "users" in said
    if with_jobs and "xml" in said:
        raise UsageError("-xml lists no jobs", "`qstat -xml` does")
    client = Client()
    nodes = client.nodes()
    if "hosts" in said:
        if unknown := set(said.get("hosts")) - {node.name for node in nodes}:
            raise NotFoundError(f'can\'t resolve hostname "{min(unknown)[:40]}"', "`qhost` lists the nodes")
        nodes = [node for node in nodes if node.name in said.get("hosts")]
    columns = [name for name in _COLUMNS if "no_sockets" not in said or name not in _OF_SOCKETS]
    running = _running(client) if with_jobs or "queues" in said else {}
    if "xml" in said:
        print(_as_xml(nodes, columns, running if "queues" in said else None))
        return 0

    header = _line("HOSTNAME", {name: title for name, (title, _) in _COLUMNS.items()}, columns)
    print(header, "-" * len(header), _line("global", {}, columns), sep="\n")
    jobs_header = [f"   {_JOBS_HEADER}", f"   {'-' * len(_JOBS_HEADER.rstrip())}"]
    for node in nodes:
        print(_line(node.name, _values(node), columns))
        own = running.get(node.name, [])
        users = said.get("users", ["*"]) if with_jobs else []
        shown = [row for row in own if job_names.matches(row.job.owner, users)]
        if "queues" in said:
            _print_queues(node, own, shown)
        elif shown:
            print(*jobs_header, *(_job_line(row, with_queue=True) for row in shown), sep="\n")
            jobs_header = []
    return 0


def _print_queues(node: NodeView, running: list[Row], shown: list[Row]) -> None:
    for queue in queue_names.of_node(node):
        slots = f"0/{_slots_used(running, queue)}/{node.cpus}"
        print(f"   {queue:20} BIP   {slots:13} {_QUEUE_STATES.get(node.state, '')}")
        for row in shown:
            if row.job.queue == queue:
                print(_job_line(row, with_queue=False))


def _running(client: Client) -> dict[str, list[Row]]:
    """By node. A task of several nodes is on its first."""
    jobs = [job for job in client.ls(unfinished=True) if job.tasks.running]
    found: dict[str, list[Row]] = {}
    for row in rows.of_listing(client, jobs, finished=False):
        if row.attempt and not row.attempt.ended_at:
            found.setdefault(row.node, []).append(row)
    return found


def _slots_used(running: list[Row], queue: str) -> int:
    return sum(row.job.request.cpus for row in running if row.job.queue == queue)


def _values(node: NodeView) -> dict[str, str]:
    values = {"num_proc": str(node.cpus), "mem_total": _size(node.memory_bytes)}
    for machine, name in _ARCHITECTURES.items():
        if machine in node.platform:
            values["arch_string"] = name
    if node.load is not None:  # it is connected. Tasks count for what they hold
        values["load_avg"] = f"{node.load + node.cpus_used:.2f}"
        values["mem_used"] = _size(node.memory_used_bytes)
    return values


def _size(size_bytes: int) -> str:
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, 4)
    return f"{size_bytes / 1024**power:.1f}{' KMGT'[power]}".strip()


def _line(host: str, values: dict[str, str], columns: list[str]) -> str:
    return " ".join([f"{host:23}", *(format(values.get(name, "-"), _COLUMNS[name][1]) for name in columns)])


def _job_line(row: Row, *, with_queue: bool) -> str:
    assert row.attempt
    job = row.job
    started = time.strftime("%m/%d/%Y %H:%M:%S", time.localtime(row.attempt.started_at))
    place = f"{job.queue}@{row.node}"[:10].ljust(11) if with_queue else ""
    return (
        f"{job.id:10} 0.50000 {row.name.replace(' ', '_'):10.10} {job.owner:12.12} "
        f"{'dr' if row.stopping else 'r':5} {started} {place}MASTER {job_names.tasks(row) or ' ' * 7}"
    )


def _as_xml(nodes: list[NodeView], columns: list[str], running: dict[str, list[Row]] | None) -> str:
    root = ElementTree.Element("qhost")

    def add_host(name: str, values: dict[str, str]) -> ElementTree.Element:
        host = ElementTree.SubElement(root, "host", name=name)
        for column in columns:
            ElementTree.SubElement(host, "hostvalue", name=column).text = values.get(column, "-")
        return host

    add_host("global", {})
    for node in nodes:
        host = add_host(node.name, _values(node))
        for queue in queue_names.of_node(node) if running is not None else ():
            item = ElementTree.SubElement(host, "queue", name=queue)
            values = {
                "qtype_string": "BIP",
                "slots_used": _slots_used((running or {}).get(node.name, []), queue),
                "slots": node.cpus,
                "slots_resv": 0,
                "state_string": _QUEUE_STATES.get(node.state, ""),
            }
            for name, value in values.items():
                ElementTree.SubElement(item, "queuevalue", qname=queue, name=name).text = str(value)
    ElementTree.indent(root, " ")
    return "<?xml version='1.0'?>\n" + ElementTree.tostring(root, "unicode", short_empty_elements=False)
