"""Answers about nodes, pools, queues, users and projects: who holds what."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import asdict, replace

from rota.core import queries
from rota.core.fit import node_states
from rota.core.state.holders import LiveUser
from rota.core.state.live import LiveNode
from rota.core.state.pools import LivePool
from rota.core.state.totals import Tally
from rota.model.cluster.nodes import WHOLE, Drain
from rota.model.cluster.pools import Machine
from rota.model.cluster.users import User
from rota.model.views import (
    GpuView,
    Holding,
    MachineView,
    NodeView,
    PoolView,
    ProjectView,
    QueueView,
    UserView,
)
from rota.server.auth.guard import Auth
from rota.server.writer import Writer, clock


def node_views(writer: Writer, skews_s: Mapping[str, float], after: str, limit: int) -> list[NodeView]:
    names = sorted(name for name in writer.cluster.nodes if name > after)[:limit]
    return [node_view(writer, writer.cluster.nodes[name], skews_s.get(name)) for name in names]


def node_view(writer: Writer, node: LiveNode, skew_s: float | None = None) -> NodeView:
    record = node.record
    status = node.status if node.connected else None
    state, message = node_states.state(writer.cluster, node)
    return NodeView(
        name=record.name,
        queue=record.queue,
        queues=record.queues,
        shell_cpus=record.shell_cpus,
        disk_bytes=record.info.disk_bytes,
        disk_used_bytes=node.taken.disk_bytes,
        state=state,
        message=message and message.removeprefix("is "),
        cpus=record.cpus,
        cpus_used=node.taken.cpus,
        memory_bytes=record.memory_bytes,
        memory_used_bytes=node.taken.memory_bytes,
        gpus=[
            GpuView(
                **asdict(gpu),
                used=node.taken.gpu_devices.get(gpu.id, 0) / WHOLE,
                busy_outside=gpu.id in node.busy_gpus,
            )
            for gpu in record.info.gpus
        ],
        held_by=dict((+node.cpus_by_user()).most_common()),
        isolated=record.info.isolates,
        enforcement=record.info.enforcement,
        labels=record.labels,
        load=status.load if status else None,
        free_disk_bytes=status.free_disk_bytes if status else None,
        clock_skew_s=skew_s,
        owner=record.grant.owner,
        job=record.grant.job,
        pool=record.grant.pool,
        ends_at=record.lease.ends_at if record.lease else None,
        drained=record.drain is not Drain.NO,
        drain_reason=record.drain_reason,
        windows=record.windows,
        agent_cpus=record.info.cpus,
        addresses=record.info.addresses,
        platform=record.info.platform,
        container_runtimes=record.info.container_runtimes or (),
        free_memory_bytes=status.free_memory_bytes if status else None,
        free_swap=status.free_swap if status else None,
    )


def queue_views(writer: Writer) -> list[QueueView]:
    cluster = writer.cluster
    views = []
    waiting = Counter(job.record.policy.queue for job in cluster.jobs.values() if not job.slots)
    for name in sorted(queries.queues_in_use(cluster)):
        queue = cluster.queues[name]
        nodes = [node.record for node in cluster.nodes.values() if name in node.record.queues]
        held = _holding([cluster.everyone.held_in(name)], waiting[name])
        cpus = sum(node.cpus for node in nodes)
        gpus = sum(len(node.info.gpus) for node in nodes)
        views.append(QueueView(**asdict(queue.record), nodes=len(nodes), cpus=cpus, gpus=gpus, held=held))
    return views


def pool_view(writer: Writer, pool: LivePool) -> PoolView:
    wall = clock().wall
    state, message = queries.pool_state(pool, wall)
    nodes = sum(node.connected for node in queries.nodes_of_pool(writer.cluster, pool))
    found = list(map(machine_view, pool.machines.values()))
    spec = replace(pool.record.spec, options={}, credential=None)
    spending = queries.spent_this_month(writer.cluster, wall) if spec.cloud else {}
    spent = sum(amount for (name, _), amount in spending.items() if name == spec.name)
    resting = [ban for ban in pool.record.bans if wall < ban.until]
    if state in ("ready", "full") and pool.verdicts:
        state, message = next(iter(pool.verdicts.values()))
    return PoolView(spec, state, message, pool.record.in_file, nodes, found, resting, spent)


def machine_view(machine: Machine) -> MachineView:
    return MachineView(**asdict(machine), node=machine.name)


def user_views(writer: Writer, auth: Auth) -> list[UserView]:
    cluster = writer.cluster
    wall = clock().wall
    waiting = Counter(job.record.owner for job in cluster.jobs.values() if not job.slots)
    spent = defaultdict[str, float](float)
    for (_, name), amount in queries.spent_this_month(cluster, wall).items():
        spent[name] += amount
    users = {auth.account: LiveUser(User(auth.account))} | cluster.users
    return [
        UserView(
            name=name,
            admin=auth.is_admin(name),
            weight=user.record.weight,
            limits=user.record.limits,
            in_queues=user.record.in_queues,
            held=_holding(user.held.values(), waiting[name]),
            usage_cpu_hours=user.usage(wall, cluster.tuning.half_life_s) / 3_600,
            budget=user.record.budget,
            spent=spent.get(name, 0),
            project=user.record.project,
        )
        for name, user in sorted(users.items())
    ]


def project_views(writer: Writer) -> list[ProjectView]:
    cluster = writer.cluster
    wall = clock().wall
    waiting = Counter(job.record.policy.project for job in cluster.jobs.values() if not job.slots)
    return [
        ProjectView(
            name=name,
            members=project.record.members,
            weight=project.record.weight,
            limits=project.record.limits,
            held=_holding(project.held.values(), waiting[name]),
            usage_cpu_hours=project.usage(wall, cluster.tuning.half_life_s) / 3_600,
        )
        for name, project in sorted(cluster.projects.items())
    ]


def _holding(tallies: Iterable[Tally], waiting: int) -> Holding:
    held = list(tallies)
    gpus = sum(tally.gpu_parts for tally in held) / WHOLE
    cpus = sum(tally.cpus for tally in held)
    jobs = sum(len(tally.jobs) for tally in held)
    return Holding(cpus, gpus, jobs, waiting)
