"""The cluster, for Prometheus."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.process_collector import ProcessCollector
from prometheus_client.registry import Collector

from rota.model.dashboard_views import Amounts
from rota.model.jobs.tasks import Cause
from rota.server.ops.counters import COMMIT_BOUNDS_S
from rota.server.queries import cluster_queries
from rota.server.service import Service


def render(service: Service) -> bytes:
    return generate_latest(_Collector(service))


class _Collector(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        writer = self._service.writer
        overview = self._service.summary.overview()
        yield _gauge("jobs", "Unfinished jobs.", "state", overview.jobs)
        tasks = {"waiting": overview.tasks.waiting, "running": overview.tasks.running}
        yield _gauge("tasks", "Unfinished tasks.", "state", tasks)
        yield _gauge("nodes", "Nodes.", "state", {"up": 0} | overview.nodes)
        for name in Amounts.__struct_fields__:
            capacity = {(): getattr(overview.capacity, name)}
            yield _gauge(f"capacity_{name}", "Of the connected nodes.", "", capacity)
            held = {
                user.name: getattr(overview.held.get(user.name, Amounts()), name) for user in overview.users
            }
            yield _gauge(f"held_{name}", "In slots.", "user", held)
        usage = {user.name: user.usage_cpu_hours * 3_600 for user in overview.users}
        yield _gauge("usage_cpu_seconds", "Decayed usage, as fair share sees it.", "user", usage)
        pools = {name: cluster_queries.pool_view(writer, pool) for name, pool in writer.cluster.pools.items()}
        stages = Counter((name, machine.stage) for name, pool in pools.items() for machine in pool.machines)
        yield _gauge("machines", "Pools' machines.", "pool stage", stages)
        spent = {name: pool.spent for name, pool in pools.items()}
        yield _gauge("pool_spent", "In this month.", "pool", spent)
        yield from self._of_the_server()

    def _of_the_server(self) -> Iterator[Metric]:
        counters = self._service.writer.counters
        attempts = CounterMetricFamily("rota_attempts", "Attempts that have ended.", labels=["cause"])
        for cause in Cause:
            attempts.add_metric([cause], counters.attempts[cause])
        yield attempts
        buckets = list(zip([*map(str, COMMIT_BOUNDS_S), "+Inf"], accumulate(counters.commits), strict=True))
        yield HistogramMetricFamily(
            "rota_commit_seconds", "Deciding and committing.", buckets, counters.commit_s
        )
        yield CounterMetricFamily("rota_failed_commits", "Commits that failed.", counters.failed_commits)
        free_bytes = self._service.writer.disk.free_bytes
        yield _gauge("disk_free_bytes", "On the server's disk.", "", {(): free_bytes})
        yield from ProcessCollector(registry=None).collect()


def _gauge(name: str, meaning: str, labels: str, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"rota_{name}", meaning, labels=labels.split())
    for key, value in values.items():
        family.add_metric(key if isinstance(key, tuple) else [key], value)
    return family
