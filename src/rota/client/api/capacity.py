"""An estimate of how many of a job's tasks the cluster could run at once, if it had nothing else to do."""

from collections import Counter

from rota.client.api.client import Client
from rota.model.cluster.pools import PoolSpec
from rota.model.jobs.job import Resources


def estimate(client: Client, job_id: int) -> int:
    """A pool counts at its full size, because it grows only while tasks wait."""
    job = client.show(job_id)
    by_pool: Counter[str | None] = Counter()
    joined = 0
    for node in client.nodes():
        usable = (
            node.state in ("up", "busy") and node.owner in (None, job.owner) and node.job in (None, job.id)
        )
        if usable and node.queue == job.queue:
            by_pool[node.pool] += _fitting(job.request, node.cpus, node.memory_bytes, len(node.gpus))
            if node.job == job.id:
                joined += 1
    for pool in client.pools():
        spec = pool.spec
        asked_for = spec.name == job.pool or spec.name in job.cloud_options.clouds
        if spec.queue != job.queue or spec.demand or (spec.on_request and not asked_for):
            del by_pool[spec.name]
        elif pool.state not in ("paused", "removed") and not spec.is_standing:
            by_pool[spec.name] = max(by_pool[spec.name], _of_pool(job.request, spec))
    total = by_pool[job.pool] if job.pool else by_pool.total()
    if job.ssh_hosts:  # a host's size is unknown until it has joined
        total += max(
            min(len(job.ssh_hosts.hosts), job.ssh_hosts.max_hosts or len(job.ssh_hosts.hosts)) - joined, 0
        )
    return min(total, job.max_running or total)


def _of_pool(request: Resources, spec: PoolSpec) -> int:
    if not spec.cloud:
        return spec.max_machines * _fitting(request, spec.cpus, spec.memory_bytes, spec.gpus)
    # The cloud may not yet have said how large a type is.
    sizes = (_fitting(request, t.cpus, t.memory_bytes, t.gpus) if t.cpus else 1 for t in spec.cloud.types)
    total = spec.max_machines * max(sizes, default=1)
    return min(total, spec.cloud.max_cpus // request.cpus) if spec.cloud.max_cpus else total


def _fitting(request: Resources, cpus: int, memory_bytes: int | None, gpus: int) -> int:
    counts = [cpus // request.cpus]
    if request.memory_bytes and memory_bytes:
        counts.append(memory_bytes // request.memory_bytes)
    if request.gpus:
        counts.append(int(gpus / request.gpus))
    return min(counts)
