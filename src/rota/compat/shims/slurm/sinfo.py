"""`sinfo`."""

import math
from typing import NamedTuple

from rota.client.api.client import Client
from rota.compat.shims.slurm import slurm_fields
from rota.compat.shims.slurm.columns import Column, Format, sort
from rota.directives.options import Option, Said, Table, flag, idle, listed
from rota.errors import UsageError
from rota.model.jobs.job import DEFAULT_QUEUE
from rota.model.views import NodeView, QueueView

_SHORT = {"allocated": "alloc", "mixed": "mix", "draining": "drng", "drained": "drain"}
_STATES = {
    "draining": "draining",
    "drained": "drained",
    "benched": "drained",
    "silent": "down*",
    "lost": "down*",
}
_TABLE = Table(
    [
        Option("-p --partition", "queues", listed),
        Option("-n --nodes", "nodes", slurm_fields.nodes),
        Option("-o --format", "format"),
        Option("-O --Format", "fields"),
        flag("-h --noheader", "bare"),
        flag("-N --Node", "apart"),
        Option("-S --sort", "order", listed, dashed=True),
        slurm_fields.CLUSTERS,
        # No queue is hidden, there is one cluster, and sizes are always exact and in megabytes.
        *idle("-a --all, --hide, --local, -e --exact, --noconvert", takes=0),
    ],
    gnu=True,
    abbreviates=True,
)
_VARIABLES = {"SINFO_FORMAT": "--format", "SINFO_PARTITION": "--partition", "SINFO_SORT": "--sort"}


class _Group(NamedTuple):
    queue: QueueView
    nodes: list[NodeView]


def _state(group: _Group) -> str:
    if not group.nodes:
        return "n/a"
    node = group.nodes[0]
    use = "idle" if not node.cpus_used else "allocated" if node.cpus_used >= node.cpus else "mixed"
    return _STATES.get(node.state, use)


def _cpus(group: _Group) -> str:
    used = sum(node.cpus_used for node in group.nodes)
    total = sum(node.cpus for node in group.nodes)
    idle = sum(node.cpus - node.cpus_used for node in group.nodes if node.state not in _STATES)
    return f"{used}/{idle}/{total - used - idle}/{total}"


def _gres(group: _Group) -> str:
    return f"gpu:{len(group.nodes[0].gpus)}" if group.nodes and group.nodes[0].gpus else "(null)"


# Nodes share a line if they are alike in these.
_ALIKE: dict[str, Column[_Group]] = {
    "P": Column(
        "PARTITION", "Partition", lambda g: g.queue.name + ("*" if g.queue.name == DEFAULT_QUEUE else "")
    ),
    "R": Column("PARTITION", "PartitionName", lambda g: g.queue.name),
    "a": Column("AVAIL", "Available", lambda g: "drain" if g.queue.closed else "up"),
    "l": Column(
        "TIMELIMIT",
        "Time",
        lambda g: slurm_fields.duration(s) if (s := g.queue.max_time_s) else "infinite",
        lambda g: g.queue.max_time_s or math.inf,
    ),
    "t": Column("STATE", "StateCompact", lambda g: _SHORT.get(_state(g), _state(g))),
    "T": Column("STATE", "StateLong", _state),
    "c": Column("CPUS", "CPUs", lambda g: g.nodes[0].cpus if g.nodes else 0),
    "m": Column("MEMORY", "Memory", lambda g: g.nodes[0].memory_bytes >> 20 if g.nodes else 0),
    "G": Column("GRES", "Gres", _gres),
    "n": Column("HOSTNAMES", "NodeHost", lambda g: g.nodes[0].name if g.nodes else ""),
}
_SUMMED: dict[str, Column[_Group]] = {
    "D": Column("NODES", "Nodes", lambda g: len(g.nodes)),
    "N": Column("NODELIST", "NodeList", lambda g: ",".join(node.name for node in g.nodes)),
    "C": Column("CPUS(A/I/O/T)", "CPUsState", _cpus),
}


def run(words: list[str]) -> int:
    said = Said()
    _TABLE.parse_variables(_VARIABLES, said)
    if rest := _TABLE.parse(words, said, mixed=True):
        raise UsageError(f"Unrecognized option: {rest[0][:40]}")
    client = Client()
    queues = [queue for queue in client.queues() if queue.name in said.get("queues", [queue.name])]
    nodes = [node for node in client.nodes() if node.name in said.get("nodes", [node.name])]
    width = max([9, *(len(queue.name) + 1 for queue in queues)])
    by_node = f"%{max([8, *(len(node.name) for node in nodes)])}N %.6D %.{width}P %6t"
    text = said.get("format", by_node if "apart" in said else f"%{width}P %.5a %.10l %.6D %.6t %N")

    def layout(columns: dict[str, Column[_Group]]) -> Format[_Group]:
        return Format.of_names(columns, said.get("fields")) if "fields" in said else Format(columns, text)

    likeness = layout(
        _ALIKE | {letter: each._replace(value=lambda g: "") for letter, each in _SUMMED.items()}
    )
    groups: dict[object, _Group] = {}
    for queue in queues:
        for own in [[node] for node in nodes if node.queue == queue.name] or [[]]:
            key = next(likeness.lines([_Group(queue, own)])), "apart" in said and own and own[0].name
            groups.setdefault(str(key), _Group(queue, [])).nodes.extend(own)
    shown = layout(_ALIKE | _SUMMED)
    found = list(groups.values())
    if "apart" in said or "nodes" in said:
        found = [group for group in found if group.nodes]
    order = said.get("order", ["N"] if "apart" in said else [])
    sort(found, _ALIKE | _SUMMED, [key.lstrip("#") for key in order])  # the queues' own order is by name
    for line in ([shown.header()] if "bare" not in said else []) + list(shown.lines(found)):
        print(line)
    return 0
