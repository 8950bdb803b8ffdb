"""`scontrol`: its command line, and how it prints a record."""

import os
import sys

from rota.client.api.client import Client
from rota.compat.shims.main import SLURM_VERSION
from rota.compat.shims.slurm import slurm_fields
from rota.compat.shims.slurm.control import cluster, jobs, updates
from rota.directives.options import Said, Table, flag, idle, refused
from rota.errors import UsageError
from rota.model.options.kinds import node_patterns
from rota.model.text import plain

_TABLE = Table(
    [
        flag("-o --oneliner", "one_line"),
        slurm_fields.CLUSTERS,
        *idle("-a --all, --hide, --local, -Q --quiet", 0),  # no queue is hidden, and it prints no warnings
        *refused("-d --details", "rota does not say which cores and GPUs a job holds"),
    ],
    gnu=True,
    abbreviates=True,
)


def run(words: list[str]) -> int:
    said = Said()
    verb, *rest = _TABLE.parse(words, said, mixed=True) or [""]
    match verb.lower():
        case "show" if rest:
            entity, _, name = rest[0].partition("=")
            return _show(entity, [name, *rest[1:]] if name else rest[1:], one_line="one_line" in said)
        case "update" if rest:
            updates.run(rest)
        case "hold" | "uhold" | "release" if rest:
            jobs.hold(Client(), rest, held=verb.lower() != "release")
        case "requeue" if rest:
            jobs.requeue(Client(), rest)
        case "ping":
            print(cluster.ping(Client()))
        case "version":
            print(f"slurm {SLURM_VERSION}")
        case _:
            raise UsageError(
                f"rota's scontrol cannot do {' '.join([verb, *rest[:1]])[:60]!r}",
                "it has show, update, ping and version; and requeue, hold and release, each with a job id",
            )
    return 0


def _show(entity: str, names: list[str], *, one_line: bool) -> int:
    missing: list[str] = []
    match entity.lower():
        case "hostname" | "hostnames":
            print("\n".join(node_patterns(names or os.environ.get("SLURM_JOB_NODELIST"))))
            return 0
        case "conf" | "config" | "configuration":
            print("\n".join(cluster.configuration(Client())))
            return 0
        case "job" | "jobs" | "jobid":
            records = jobs.records(Client(), names)
            if names and not records:
                print("slurm_load_jobs error: Invalid job id specified", file=sys.stderr)
                return 1
            noun = "job"
        case "node" | "nodes" | "nodename":
            noun = "node"
            records, missing = cluster.node_records(Client(), node_patterns(names))
        case "part" | "partition" | "partitions" | "partitionname":
            noun = "partition"
            records, missing = cluster.partition_records(Client(), names)
        case "res" | "reservation" | "reservations" | "reservationname":
            noun = "reservation"
            records, missing = cluster.reservation_records(Client(), names)
        case _:
            raise UsageError(
                f"rota's scontrol cannot show {entity[:40]!r}",
                "it shows job, node, partition, reservation, config and hostnames",
            )
    for lines in records:
        print(" ".join(map(plain, lines)) if one_line else "\n   ".join(map(plain, lines)) + "\n")
    for name in missing:
        print(f"{noun.title()} {plain(name)} not found")
    if not records and not missing:
        print(f"No {noun}s in the system")
    return int(bool(missing))
