"""`sinfo`."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from rota.client.api.client import Client
from rota.compat.shims import queue_names
from rota.compat.shims.slurm import node_fields, slurm_fields
from rota.compat.shims.slurm.columns import Column, Format, sort
from rota.directives.options import Option, Said, Table, flag, idle, listed, one_of
from rota.errors import UsageError
from rota.model.views import NodeView, QueueView

_SHORT = {"allocated": "alloc", "mixed": "mix", "draining": "drng", "drained": "drain"}
# What --states takes, each with the states that it stands for.
_STATES = {
    **{short: {state} for state, short in _SHORT.items()},
    **{state: {state} for state in (*_SHORT, "idle", "down", "maint")},
    "drain": {"draining", "drained"},
}
_TABLE = Table(
    [
        Option("-p --partition", "queues", listed),
        Option("-n --nodes", "nodes", slurm_fields.nodes),
        Option("-o --format", "format"),
        Option("-O --Format", "fields"),
        flag("-h --noheader", "bare"),
        flag("-N --Node", "apart"),
        flag("-l --long", "long"),
        flag("-s --summarize", "summary"),
        flag("-R --list-reasons", "reasons"),
        Option("-t --states", "states", lambda text: list(map(one_of(*_STATES), listed(text)))),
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
    is_default: bool
    nodes: list[NodeView]


def _of_node(value: Callable[[NodeView], object], otherwise: object) -> Callable[[_Group], object]:
    return lambda group: value(group.nodes[0]) if group.nodes else otherwise


def _short_state(node: NodeView) -> str:
    word, star, _ = node_fields.state(node).partition("*")
    return _SHORT.get(word, word) + star


def _cpus(group: _Group) -> str:
    used = sum(node.cpus_used for node in group.nodes)
    total = sum(node.cpus for node in group.nodes)
    idle = sum(node.cpus - node.cpus_used for node in group.nodes if node_fields.is_usable(node))
    return f"{used}/{idle}/{total - used - idle}/{total}"


def _node_counts(group: _Group) -> str:
    used = sum(node.cpus_used > 0 for node in group.nodes)
    idle = sum(not node.cpus_used and node_fields.is_usable(node) for node in group.nodes)
    return f"{used}/{idle}/{len(group.nodes) - used - idle}/{len(group.nodes)}"


# Nodes share a line if they are alike in these.
_ALIKE: dict[str, Column[_Group]] = {
    "P": Column("PARTITION", "Partition", lambda g: g.queue.name + "*" * g.is_default),
    "R": Column("PARTITION", "PartitionName", lambda g: g.queue.name),
    "a": Column("AVAIL", "Available", lambda g: "drain" if g.queue.closed else "up"),
    "l": Column(
        "TIMELIMIT",
        "Time",
        lambda g: slurm_fields.duration(s) if (s := g.queue.max_time_s) else "infinite",
        lambda g: g.queue.max_time_s or math.inf,
    ),
    "L": Column(
        "DEFAULTTIME",
        "DefaultTime",
        lambda g: slurm_fields.duration(s) if (s := g.queue.default_time_s) else "n/a",
        lambda g: g.queue.default_time_s or math.inf,
    ),
    "p": Column("PRIO_TIER", "PriorityTier", lambda g: g.queue.priority, lambda g: g.queue.priority),
    "t": Column("STATE", "StateCompact", _of_node(_short_state, "n/a")),
    "T": Column("STATE", "StateLong", _of_node(node_fields.state, "n/a")),
    "E": Column("REASON", "Reason", _of_node(lambda node: node_fields.reason(node) or "none", "none")),
    "c": Column("CPUS", "CPUs", _of_node(lambda node: node.cpus, 0)),
    "m": Column("MEMORY", "Memory", _of_node(lambda node: node.memory_bytes >> 20, 0)),
    "e": Column("FREE_MEM", "FreeMem", _of_node(node_fields.free_megabytes, "N/A")),
    "O": Column("CPU_LOAD", "CPUsLoad", _of_node(node_fields.load, "N/A")),
    "d": Column("TMP_DISK", "Disk", _of_node(node_fields.disk_megabytes, 0)),
    "f": Column("AVAIL_FEATURES", "Features", _of_node(node_fields.features, "(null)")),
    "G": Column("GRES", "Gres", _of_node(node_fields.gres, "(null)")),
    "n": Column("HOSTNAMES", "NodeHost", _of_node(lambda node: node.name, "")),
    "z": Column("S:C:T", "SocketCoreThread", _of_node(lambda node: f"{node.cpus}:1:1", "0:0:0")),
    # rota keeps neither who drained a node nor when, and has none of the other settings.
    "u": Column("USER", "User", lambda g: "Unknown"),
    "H": Column("TIMESTAMP", "TimeStamp", lambda g: "Unknown"),
    "w": Column("WEIGHT", "Weight", lambda g: 1),
    "s": Column("JOB_SIZE", "Size", lambda g: "1-infinite"),
    "r": Column("ROOT", "Root", lambda g: "no"),
    "h": Column("OVERSUBSCRIBE", "OverSubscribe", lambda g: "NO"),
    "g": Column("GROUPS", "Groups", lambda g: "all"),
}
_SUMMED: dict[str, Column[_Group]] = {
    "D": Column("NODES", "Nodes", lambda g: len(g.nodes)),
    "N": Column("NODELIST", "NodeList", lambda g: node_fields.names(g.nodes)),
    "C": Column("CPUS(A/I/O/T)", "CPUsState", _cpus),
    "F": Column("NODES(A/I/O/T)", "NodeAIOT", _node_counts),
}


def run(words: list[str]) -> int:
    said = Said()
    _TABLE.parse_variables(_VARIABLES, said)
    if rest := _TABLE.parse(words, said, mixed=True):
        raise UsageError(f"Unrecognized option: {rest[0][:40]}")
    client = Client()
    queues = client.queues()
    default = queue_names.default_of(queues)
    if "queues" in said:
        wanted = queue_names.resolve(said.get("queues"), queues)
        queues = [queue for queue in queues if queue.name in wanted]
    nodes = [node for node in client.nodes() if _passes(node, said)]
    text = said.get("format") or _usual_format(said, queues, nodes)

    def layout(columns: dict[str, Column[_Group]]) -> Format[_Group]:
        return Format.of_names(columns, said.get("fields")) if "fields" in said else Format(columns, text)

    likeness = layout(
        _ALIKE | {letter: each._replace(value=lambda g: "") for letter, each in _SUMMED.items()}
    )
    # A node is counted once on a line, however many of its queues that line stands for.
    groups: dict[object, tuple[_Group, dict[str, NodeView]]] = {}
    for queue in queues:
        for own in [[node] for node in nodes if queue.name in queue_names.of_node(node)] or [[]]:
            group = _Group(queue, queue.name == default, own)
            key = next(likeness.lines([group])), "apart" in said and own and (own[0].name, queue.name)
            groups.setdefault(str(key), (group, {}))[1].update({node.name: node for node in own})
    found = [group._replace(nodes=list(members.values())) for group, members in groups.values()]
    if said.values.keys() & {"apart", "nodes", "reasons", "states"}:
        found = [group for group in found if group.nodes]
    order = said.get("order", ["N"] if "apart" in said else [])
    sort(found, _ALIKE | _SUMMED, [key.lstrip("#") for key in order])  # the queues' own order is by name

    shown = layout(_ALIKE | _SUMMED)
    if "bare" not in said:
        print((time.strftime("%a %b %d %H:%M:%S %Y\n") if "long" in said else "") + shown.header())
    for line in shown.lines(found):
        print(line)
    return 0


def _passes(node: NodeView, said: Said) -> bool:
    if "reasons" in said and node_fields.is_usable(node):
        return False
    states = {node_fields.state(node).rstrip("*"), *(["down"] if node_fields.is_down(node) else [])}
    if "states" in said and not any(states & _STATES[word] for word in said.get("states")):
        return False
    return node.name in said.get("nodes", [node.name])


def _usual_format(said: Said, queues: list[QueueView], nodes: list[NodeView]) -> str:
    width = max([9, *(len(queue.name) + 1 for queue in queues)])
    if "reasons" in said:
        return "%20E %12u %19H %6t %N" if "long" in said else "%20E %9u %19H %N"
    if "summary" in said:
        return f"%{width}P %.5a %.10l %.16F %N"
    if "apart" in said:
        start = f"%{max([8, *(len(node.name) for node in nodes)])}N  %.6D %.{width}P"
        return f"{start} %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E" if "long" in said else f"{start} %6t"
    middle = "%.10s %.4r %.8h %.10g %.6D %.11T" if "long" in said else "%.6D %.6t"
    return f"%{width}P %.5a %.10l {middle} %N"
