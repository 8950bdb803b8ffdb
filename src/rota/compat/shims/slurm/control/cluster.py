"""What `scontrol` shows of nodes, partitions, reservations and the configuration. A record is a list of lines."""

import time
from collections.abc import Mapping, Sequence

from rota.client.api.client import Client
from rota.compat.shims import queue_names
from rota.compat.shims.main import SLURM_VERSION
from rota.compat.shims.slurm import node_fields, slurm_fields
from rota.model.cluster.windows import WindowView
from rota.model.input_limits import MAX_TASKS
from rota.model.version import VERSION
from rota.model.views import NodeView, QueueView

Records = tuple[list[list[str]], list[str]]  # with the names that are unknown


def node_records(client: Client, names: Sequence[str]) -> Records:
    nodes = {node.name: node for node in client.nodes()}
    found = [_of_node(nodes[name]) for name in names or nodes if name in nodes]
    return found, [name for name in names if name not in nodes]


def partition_records(client: Client, names: Sequence[str]) -> Records:
    listing = client.queues()
    queues = {queue.name: queue for queue in listing}
    default = queue_names.default_of(listing)
    nodes = client.nodes()
    names = queue_names.resolve(names, listing)
    found = [_of_partition(queues[name], nodes, default) for name in names or queues if name in queues]
    return found, [name for name in names if name not in queues]


def reservation_records(client: Client, names: Sequence[str]) -> Records:
    """The maintenance windows. They have no names, so they are numbered as they are listed."""
    windows = {f"maintenance_{number}": window for number, window in enumerate(client.windows(), 1)}
    cpus = {node.name: node.cpus for node in client.nodes()}
    found = [_of_window(name, windows[name], cpus) for name in names or windows if name in windows]
    return found, [name for name in names if name not in windows]


def configuration(client: Client) -> list[str]:
    """Those of Slurm's settings that tools look for, with the values that describe rota."""
    settings = {
        "AccountingStorageEnforce": "associations,limits" if client.projects() else "none",
        "AccountingStorageType": "accounting_storage/slurmdbd",  # which tells tools that sacct works
        "ClusterName": slurm_fields.CLUSTER,
        "GresTypes": "gpu",
        "JobRequeue": 1,
        "MaxArraySize": MAX_TASKS,
        "MinJobAge": f"{slurm_fields.REMEMBERED_S} sec",
        "MpiDefault": "none",
        "ROTA_VERSION": VERSION,
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU_MEMORY",
        "SLURM_VERSION": SLURM_VERSION,
    }
    heading = f"Configuration data as of {slurm_fields.moment(time.time())}"
    return [heading, *(f"{name:23} = {value}" for name, value in settings.items())]


def ping(client: Client) -> str:
    client.queues()
    return f"Slurmctld(primary) at {slurm_fields.CLUSTER} is UP"


def _of_node(node: NodeView) -> list[str]:
    features = node_fields.features(node)
    gpus_used = sum(gpu.used > 0 for gpu in node.gpus)
    allocated = _tres(node.cpus_used, node.memory_used_bytes, gpus_used)
    reason = node_fields.reason(node)
    return [
        f"NodeName={node.name} CoresPerSocket=1",
        f"CPUAlloc={node.cpus_used} CPUEfctv={node.cpus} CPUTot={node.cpus} CPULoad={node_fields.load(node)}",
        f"AvailableFeatures={features}",
        f"ActiveFeatures={features}",
        f"Gres={node_fields.gres(node)}",
        f"NodeAddr={next(iter(node.addresses), node.name)} NodeHostName={node.name}",
        f"RealMemory={node.memory_bytes >> 20} AllocMem={node.memory_used_bytes >> 20} "
        f"FreeMem={node_fields.free_megabytes(node)} Sockets={node.cpus} Boards=1",
        f"State={node_fields.flags(node)} ThreadsPerCore=1 TmpDisk={node_fields.disk_megabytes(node)} "
        f"Weight=1 Owner={node.owner or 'N/A'}",
        f"Partitions={','.join(queue_names.of_node(node))}",
        f"CfgTRES={_tres(node.cpus, node.memory_bytes, len(node.gpus))}",
        f"AllocTRES={allocated}",
        *([f"Reason={reason}"] if reason else []),
    ]


def _of_partition(queue: QueueView, every_node: list[NodeView], default: str) -> list[str]:
    nodes = [node for node in every_node if queue.name in queue_names.of_node(node)]
    cpus = sum(node.cpus for node in nodes)
    memory_bytes = sum(node.memory_bytes for node in nodes)
    gpus = sum(len(node.gpus) for node in nodes)
    usual_s, usual_bytes = queue.default_time_s, queue.default_memory_bytes
    return [
        f"PartitionName={queue.name}",
        "AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL",
        f"AllocNodes=ALL Default={'YES' if queue.name == default else 'NO'} QoS=N/A",
        f"DefaultTime={slurm_fields.duration(usual_s, full=True) if usual_s else 'NONE'} Hidden=NO",
        f"MaxNodes=UNLIMITED MaxTime={slurm_fields.duration(queue.max_time_s, full=True)} MinNodes=0",
        f"Nodes={node_fields.names(nodes) or '(null)'}",
        f"PriorityTier={queue.priority} OverSubscribe=NO",
        f"State={'DRAIN' if queue.closed else 'UP'} TotalCPUs={cpus} TotalNodes={len(nodes)}",
        f"DefMemPerNode={usual_bytes >> 20 if usual_bytes else 'UNLIMITED'} MaxMemPerNode=UNLIMITED",
        f"TRES={_tres(cpus, memory_bytes, gpus, len(nodes)) or '(null)'}",
    ]


def _of_window(name: str, window: WindowView, cpus_by_node: Mapping[str, int]) -> list[str]:
    cpus = sum(cpus_by_node.get(node, 0) for node in window.nodes)
    length = slurm_fields.duration(round(window.ends_at - window.starts_at), full=True)
    state = "ACTIVE" if window.starts_at <= time.time() else "INACTIVE"
    return [
        f"ReservationName={name} StartTime={slurm_fields.moment(window.starts_at)} "
        f"EndTime={slurm_fields.moment(window.ends_at)} Duration={length}",
        f"Nodes={','.join(window.nodes)} NodeCnt={len(window.nodes)} CoreCnt={cpus} Features=(null) "
        "PartitionName=(null) Flags=MAINT,IGNORE_JOBS,SPEC_NODES",
        f"TRES=cpu={cpus}",
        f"Users=(null) Groups=(null) Accounts=(null) Licenses=(null) State={state}",
        *([f"Comment={window.reason}"] if window.reason else []),
    ]


def _tres(cpus: int, memory_bytes: int, gpus: int, nodes: int = 0) -> str:
    memory = memory_bytes and slurm_fields.size(memory_bytes >> 20, "M")
    return slurm_fields.tres({"cpu": cpus, "mem": memory, "node": nodes, "gres/gpu": gpus})
