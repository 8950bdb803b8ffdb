"""`qhost`. What rota does not know of a node, like its sockets, is a dash."""

import time
from xml.etree import ElementTree

from rota.client.api.client import Client
from rota.compat.shims.gridengine import job_names, queue_instances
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
    running = queue_instances.running_by_node(client) if with_jobs or "queues" in said else {}
    if "xml" in said:
        print(_as_xml(nodes, columns, running if "queues" in said else None))
        return 0

    header = _line("HOSTNAME", {name: title for name, (title, _) in _COLUMNS.items()}, columns)
    print(header, "-" * len(header), _line("global", {}, columns), sep="\n")
    users = said.get("users", ["*"]) if with_jobs else []
    jobs_header = [f"   {_JOBS_HEADER}", f"   {'-' * len(_JOBS_HEADER.rstrip())}"]
    for node in nodes:
        print(_line(node.name, _values(node), columns))
        own = running.get(node.name, [])
        if "queues" in said:
            _print_queues(node, own, users)
        elif shown := _of_users(own, users):
            print(*jobs_header, *(_job_line(row, with_queue=True) for row in shown), sep="\n")
            jobs_header = []
    return 0


def _print_queues(node: NodeView, running: list[Row], users: list[str]) -> None:
    for instance in queue_instances.of_node(node, running):
        print(f"   {instance.queue:20} {queue_instances.TYPE:5} {instance.slots:13} {instance.state}")
        for row in _of_users(instance.running, users):
            print(_job_line(row, with_queue=False))


def _of_users(found: list[Row], users: list[str]) -> list[Row]:
    return [row for row in found if job_names.matches(row.job.owner, users)]


def _values(node: NodeView) -> dict[str, str]:
    values = {"num_proc": str(node.cpus), "mem_total": _size(node.memory_bytes)}
    if architecture := queue_instances.architecture(node):
        values["arch_string"] = architecture
    if load := queue_instances.load(node):
        values["load_avg"] = load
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
        if running is None:
            continue
        for instance in queue_instances.of_node(node, running.get(node.name, [])):
            item = ElementTree.SubElement(host, "queue", name=instance.queue)
            values = {
                "qtype_string": queue_instances.TYPE,
                "slots_used": instance.slots_used,
                "slots": node.cpus,
                "slots_resv": 0,
                "state_string": instance.state,
            }
            for name, value in values.items():
                ElementTree.SubElement(item, "queuevalue", qname=instance.queue, name=name).text = str(value)
    ElementTree.indent(root, " ")
    return "<?xml version='1.0'?>\n" + ElementTree.tostring(root, "unicode", short_empty_elements=False)
