"""What is wrong with a cluster, and how to mend it. Nodes that have the same trouble share a finding."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rota.core import queries
from rota.core.fit import node_states
from rota.core.state.live import LiveNode
from rota.model.cluster.checkups import MOST_SKEW_S, Finding, Level
from rota.model.cluster.nodes import Drain
from rota.model.jobs.job import DEFAULT_QUEUE
from rota.model.text import listed
from rota.model.units import counted, format_duration, format_size
from rota.model.version import VERSION
from rota.server.auth.guard import Caller
from rota.server.checkup.survey import Answers, Survey
from rota.server.ops.disk_space import HINT
from rota.server.service import Service

_FULL_BYTES = 100 << 20
_LOW_BYTES = 2 << 30
_OUT_OF_SERVICE = "benched", "drained", "draining", "maintenance"
_NO_ANSWERS = Answers(None, None, {})


class _Trouble(NamedTuple):
    level: Level
    what: str  # to follow the nodes' names
    hint: str | None = None


@dataclass(frozen=True)
class _Node:
    live: LiveNode
    state: str
    why: str | None
    skew_s: float
    answers: Answers
    survey: Survey
    is_shared_cluster: bool


def of_cluster(service: Service, caller: Caller, survey: Survey) -> list[Finding]:
    cluster = service.writer.cluster
    skews_s = service.agents.skews_s
    nodes = {
        name: _Node(
            node,
            *node_states.state(cluster, node),
            skews_s.get(name, 0),
            survey.answers.get(name, _NO_ANSWERS),
            survey,
            is_shared_cluster=not service.is_personal,
        )
        for name, node in sorted(cluster.nodes.items())
        if node.connected or not node.record.grant.is_temporary  # those come and go
    }
    found = [*_server(service, caller), *_queues_and_pools(service)]
    if not nodes and not cluster.pools:
        found.append(
            Finding(
                "nodes",
                Level.FAULT,
                "no node has joined",
                "run `rota setup node TOKEN` on each, and see that its agent runs",
            )
        )
    for check, judge in _CHECKS.items():
        sufferers = defaultdict(list)
        for name, node in nodes.items():
            for trouble in judge(node):
                sufferers[trouble].append(name)
        for (level, what, hint), names in sufferers.items():
            found.append(Finding(check, level, f"{listed(names)}: {what}", hint, tuple(names)))
        if not sufferers and (well := _all_well(check, nodes, survey)):
            found.append(Finding(check, Level.OK, well))
    return found


def _server(service: Service, caller: Caller) -> Iterator[Finding]:
    writer = service.writer
    disk = writer.disk
    left = f"the server's disk has {format_size(disk.free_bytes)} free"
    if disk.is_full or disk.is_low:
        yield Finding(
            "disks", Level.FAULT if disk.is_full else Level.WARNING, f"{left} in {disk.directory}", HINT
        )
    else:
        yield Finding("disks", Level.OK, left)
    if writer.counters.trouble:
        yield Finding("server", Level.FAULT, "it cannot commit to its database", "its log says why")
    if damage := writer.store.damage.warning(caller.user, is_admin=caller.is_admin):
        yield Finding("server", Level.FAULT, damage)
    if service.tls_port and service.tls_port.loopback_only and not service.is_personal:
        what = "its port is on a loopback address, so no other machine can join"
        yield Finding("server", Level.WARNING, what, "start it with --listen :7682")


def _queues_and_pools(service: Service) -> Iterator[Finding]:
    cluster = service.writer.cluster
    served = {queue for node in cluster.nodes.values() for queue in node.record.queues}
    served |= {pool.record.spec.queue for pool in cluster.pools.values()}
    wanted = [name for name in queries.queues_in_use(cluster) if not cluster.queues[name].record.closed]
    default = queries.resolve_queue(cluster, DEFAULT_QUEUE)
    empty = [name for name in wanted if name not in served]
    for name in empty if served else ():
        whose = "jobs that name no queue" if name == default else "its jobs"
        hint = f"`rota queues set {name} --nodes 'PATTERN'` gives it some"
        yield Finding("queues", Level.FAULT, f"queue {name} has no node, so {whose} wait for ever", hint)
    if served and not empty:
        yield Finding("queues", Level.OK, "each open queue has nodes")
    for name, pool in cluster.pools.items():
        state, message = queries.pool_state(pool, time.time())
        if state in ("failing", "unreachable"):
            yield Finding("pools", Level.FAULT, f"pool {name} is {state}: {message}", "see `rota pools`")


def _state(node: _Node) -> Iterator[_Trouble]:
    if not node.live.connected:
        level = Level.WARNING if node.live.record.drain is not Drain.NO else Level.FAULT
        yield _Trouble(level, "not connected", "start the agent there; `rota nodes rm` forgets a node")
    elif node.state in _OUT_OF_SERVICE and node.why and not node.live.awaits_upgrade:
        yield _Trouble(
            Level.FAULT if node.state == "benched" else Level.WARNING, node.why.removeprefix("is ")
        )
    elif node.answers.trouble and not node.live.outdated:
        what = f"could not be checked: {node.answers.trouble}"
        yield _Trouble(Level.FAULT, what, "look for a mount or a directory service that hangs there")


def _owners(node: _Node) -> Iterator[_Trouble]:
    record = node.live.record
    if record.grant.is_temporary or not node.is_shared_cluster:
        return
    if record.grant.owner == "root":
        hint = "there, run `sudo rota setup node TOKEN` with a token from `rota nodes token --everyone`"
        yield _Trouble(Level.FAULT if node.survey.uids else Level.WARNING, "runs only root's jobs", hint)
    elif not record.grant.owner and not record.info.isolates:
        what = "runs all users' tasks under one account, so they can read each other's files"
        yield _Trouble(Level.WARNING, what, "remove the node, and join it again as root")


def _versions(node: _Node) -> Iterator[_Trouble]:
    inspection = node.answers.inspection
    hint = f"install rota {VERSION} there and restart the agent, which stops no task"
    if node.live.awaits_upgrade:
        yield _Trouble(Level.FAULT, "gets no tasks, since its agent is of the previous release", hint)
    elif inspection and inspection.version != VERSION:
        yield _Trouble(Level.WARNING, f"has rota {inspection.version[:40]}, and the server {VERSION}", hint)
    if inspection and inspection.closed_path:
        what = (
            f"users' Python calls fail if they cannot read rota, and {inspection.closed_path[:200]} is closed"
        )
        yield _Trouble(Level.WARNING, what, "install rota where all accounts can read it, as in /opt/rota")


def _clocks(node: _Node) -> Iterator[_Trouble]:
    if abs(node.skew_s) > MOST_SKEW_S:
        side = "ahead of" if node.skew_s > 0 else "behind"
        what = f"the clock is {format_duration(round(abs(node.skew_s)))} {side} the server's"
        yield _Trouble(
            Level.FAULT, what, "tools like make go by files' times; run `timedatectl set-ntp true` on both"
        )


def _disks(node: _Node) -> Iterator[_Trouble]:
    status = node.live.status
    if node.live.connected and status and status.free_disk_bytes < _LOW_BYTES:
        level = Level.FAULT if status.free_disk_bytes < _FULL_BYTES else Level.WARNING
        what = f"the scratch directory has {format_size(status.free_disk_bytes)} free"
        yield _Trouble(level, what, "make room, or give the agent another --scratch")


def _cgroups(node: _Node) -> Iterator[_Trouble]:
    record = node.live.record
    if record.info.enforcement != "cgroup" and not record.grant.is_temporary:
        what = "tasks have no cgroups, so their memory and CPUs are limited only by sampling"
        yield _Trouble(Level.WARNING, what, "run the agent under systemd, without --no-cgroups")


def _accounts(node: _Node) -> Iterator[_Trouble]:
    inspection = node.answers.inspection
    told = inspection.accounts if inspection else {}
    missing = []
    for name, uid in node.survey.uids.items():
        facts = told.get(name)
        if not facts:
            continue
        if facts.uid is None:
            missing.append(name)
        elif facts.is_refused:
            what = f"{name} is a system account, whose jobs are refused"
            yield _Trouble(
                Level.FAULT, what, f"give it a uid of 1000 or more, or the agent --allow-account {name}"
            )
        elif uid is not None and facts.uid != uid:
            what = f"{name} has the uid {facts.uid}, and {uid} on the server's machine"
            yield _Trouble(Level.FAULT, what, f"shared disks go by uid; there, run `usermod -u {uid} {name}`")
    if missing:
        first = missing[0]
        uid = node.survey.uids[first]
        create = f"useradd {first}" if uid is None else f"useradd -u {uid} {first}"
        hint = f"there, run `{create}`; `rota users set {first} --ban` is for an account that runs no jobs"
        yield _Trouble(Level.FAULT, f"no Unix account for {listed(missing, most=10)}", hint)


def _directories(node: _Node) -> Iterator[_Trouble]:
    inspection = node.answers.inspection
    for path in inspection.missing_paths if inspection else ():
        what = f"there is no {path[:200]}, which `shared_paths` says that all nodes have"
        yield _Trouble(Level.FAULT, what, "mount it there, or take it out of the server's rota.toml")
    if apart := [path for path, is_shared in node.answers.shares.items() if not is_shared]:
        what = f"does not share {listed(apart)}, so jobs from there run in a copy"
        yield _Trouble(
            Level.WARNING, what, "workflow tools and most old scripts need it mounted at the same path"
        )


def _all_well(check: str, nodes: dict[str, _Node], survey: Survey) -> str | None:
    """Only what has been seen."""
    live = [node.live for node in nodes.values()]
    answers = survey.answers.values()
    inspections = [each.inspection for each in answers if each.inspection]
    users = {name for inspection in inspections for name in inspection.accounts}
    shared = sorted({path for each in answers for path in each.shares})
    heard = sum(bool(node.connected and node.status) for node in live)
    seen = {
        "nodes": (len(live), "connected and taking tasks"),
        "versions": (len(inspections), f"rota {VERSION}, as on the server"),
        "clocks": (heard, f"within {MOST_SKEW_S} s of the server"),
        "disks": (heard, f"over {format_size(_LOW_BYTES)} of scratch space"),
        "cgroups": (
            sum(node.record.info.enforcement == "cgroup" for node in live),
            "limits are kept by cgroups",
        ),
        "accounts": (
            sum(bool(each.accounts) for each in inspections),
            f"accounts for {listed(sorted(users))}",
        ),
        "directories": (sum(bool(each.shares) for each in answers), f"sharing {listed(shared)}"),
    }
    count, what = seen.get(check, (0, ""))
    return f"{counted(count, 'node')}: {what}" if count else None


_CHECKS: dict[str, Callable[[_Node], Iterator[_Trouble]]] = {
    "nodes": _state,
    "owners": _owners,
    "versions": _versions,
    "clocks": _clocks,
    "disks": _disks,
    "cgroups": _cgroups,
    "accounts": _accounts,
    "directories": _directories,
}
