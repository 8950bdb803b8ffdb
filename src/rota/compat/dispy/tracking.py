"""A cluster's unfinished jobs, and the thread that turns the executor's events into dispy's statuses.

The executor's listener only queues. So a submitter can hold the lock until its job is on record, and no
event finds a job missing, while the executor goes on receiving.
"""

import contextlib
import copy
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import rota
from rota.client.executor.futures import Future
from rota.compat.dispy import outcomes
from rota.compat.dispy.callbacks import Callbacks
from rota.compat.dispy.log import logger
from rota.compat.dispy.nodes import KnownNode, NodePhase, Nodes
from rota.compat.dispy.values import DispyJob, DispyNode
from rota.errors import CallError, RotaError


class Listener(Protocol):
    job_status: Callable[[DispyJob], object] | None
    cluster_status: Callable[[int, DispyNode | None, DispyJob | None], object] | None


@dataclass(slots=True)
class Unfinished:
    job: DispyJob
    future: Future[bytes]
    pinned: KnownNode | None
    running_on: KnownNode | None = None
    is_cancelled: bool = False
    abandoned_because: str | None = None


class Tracker:
    def __init__(self, cluster: Listener, callbacks: Callbacks, classes: dict[str, type]) -> None:
        self.nodes = Nodes(cluster, callbacks.gate, lambda known: self._inbox.put(known))
        self.changed = threading.Condition()
        self.classes = classes
        self.unfinished: dict[DispyJob, Unfinished] = {}
        self._by_future: dict[object, Unfinished] = {}
        self._cluster = cluster
        self._callbacks = callbacks
        self._inbox: queue.SimpleQueue[rota.Event | KnownNode | None] = queue.SimpleQueue()
        self.listen = self._inbox.put

    def start(self, client: rota.Client, heartbeat_s: float) -> None:
        self._thread = threading.Thread(
            target=self._run, args=(client, heartbeat_s), name="dispy", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()
        for known in self.nodes.all():
            self._close(known)

    def add(self, job: DispyJob, future: Future[bytes], pinned: KnownNode | None) -> None:
        """With the lock held since before the call was submitted."""
        self.unfinished[job] = self._by_future[future] = Unfinished(job, future, pinned)
        self._tell(DispyJob.Created, None, job)
        future.add_done_callback(self._notice)

    def cancel(self, job: object) -> bool:
        with self.changed:
            entry = self.unfinished.get(job) if isinstance(job, DispyJob) else None
            if not entry or entry.is_cancelled or entry.future.done():
                return False
            entry.is_cancelled = True
            entry.job.status = DispyJob.Cancelled
            self.nodes.executor.interrupt(entry.future)
            return True

    def running_on(self, known: KnownNode) -> list[DispyJob]:
        with self.changed:
            return [entry.job for entry in self.unfinished.values() if entry.running_on is known]

    def _notice(self, future: Any) -> None:
        """No event tells of a call that ends here: one that is stopped, or whose server is gone."""
        if future.cancelled() or not isinstance(future.exception(), CallError | None):
            self._inbox.put(rota.Event("ended", None, future))
        elif future._is_unfetched:  # now, and not later with the lock held, where a failure is reported
            with contextlib.suppress(Exception):
                future.result()

    def _run(self, client: rota.Client, heartbeat_s: float) -> None:
        heartbeat_at = time.monotonic() + heartbeat_s
        while True:
            try:
                if (left_s := heartbeat_at - time.monotonic()) <= 0:
                    heartbeat_at = time.monotonic() + heartbeat_s
                    self._heartbeat(client)
                elif (news := self._inbox.get(timeout=left_s)) is None:
                    return
                else:
                    with self.changed:
                        if isinstance(news, KnownNode):
                            self._give_up_on(news)
                        else:
                            self._handle(news)
            except queue.Empty:
                pass
            except BaseException:  # one event must not leave every other job waiting
                logger.exception("an event could not be handled")

    def _heartbeat(self, client: rota.Client) -> None:
        if self._cluster.cluster_status:
            with contextlib.suppress(RotaError):
                for known in map(self.nodes.see, client.nodes()):
                    if known.is_open and known.node.avail_info:
                        self._tell(DispyNode.AvailInfo, known, None)

    def _handle(self, event: rota.Event) -> None:
        known = self.nodes.named(event.node)
        entry = self._by_future.get(event.future)
        match event.kind:
            case "ended" if entry:
                self._end(entry, known)
            case "started" if entry and known:
                self._begin(entry, known)
            case "provisional" if entry and known:
                self._begin(entry, known)
                if isinstance(event.value, BaseException):
                    raise event.value
                entry.job.result = outcomes.load(event.value, self.classes)
                if not entry.is_cancelled:
                    entry.job.status = DispyJob.ProvisionalResult
                    self._tell(DispyJob.ProvisionalResult, known, entry.job)
            case "node_up":
                self.nodes.see(event.value).is_lost = False
            case "node_ready" if known:
                self._close(known)  # if it has been set up again
                known.is_open = True
                self._tell(DispyNode.Initialized, known, None)
            case "node_lost" if known:
                known.is_lost = True
                self._give_up_on(known)
            case "setup_failed" if known:  # the executor has said why
                known.phase = NodePhase.SKIPPED
                self._give_up_on(known)

    def _begin(self, entry: Unfinished, known: KnownNode) -> None:
        if entry.running_on is known:
            return
        self._leave(entry)
        entry.running_on = known
        job = entry.job
        known.node.busy += 1
        job.ip_addr = known.node.ip_addr
        job.start_time = time.time()
        if not entry.is_cancelled:
            job.status = DispyJob.Running
            self._tell(DispyJob.Running, known, job)

    def _leave(self, entry: Unfinished) -> None:
        if entry.running_on:
            entry.running_on.node.busy -= 1
            entry.running_on = None

    def _end(self, entry: Unfinished, known: KnownNode | None) -> None:
        job = entry.job
        known = known or entry.running_on
        if known and not entry.future.cancelled():
            self._begin(entry, known)  # a short call is never reported as started
        self._leave(entry)
        status = outcomes.fill(job, entry.future, self.classes)
        if entry.abandoned_because and entry.future.cancelled() and not entry.is_cancelled:
            status = DispyJob.Abandoned
            job.exception = entry.abandoned_because
            known = entry.pinned
        if status == DispyJob.Cancelled:
            known = None
        elif known and status != DispyJob.Abandoned:
            known.node.jobs_done += 1
            known.node.cpu_time += (job.end_time or 0) - (job.start_time or 0)
            known.node.update_time = time.time()
        job.status = status
        del self.unfinished[job], self._by_future[entry.future]
        self._tell(status, known, job)
        job.finish.set()
        if known and known.phase is NodePhase.CLOSED and not known.node.busy:
            self._close(known)
        if not self.unfinished:
            self.changed.notify_all()

    def _give_up_on(self, known: KnownNode) -> None:
        """End the jobs that would wait for this node for ever."""
        if known.takes_jobs:
            return
        why = f"node {known.node.name} " + ("was lost" if known.is_lost else "is not used by this cluster")
        for entry in self.unfinished.values():
            if entry.pinned is known and (known.is_lost or not entry.running_on):
                entry.abandoned_because = why
                entry.future.stop()
            elif entry.running_on is known and known.is_lost and not entry.future.done():
                self._leave(entry)
                if not entry.is_cancelled:
                    entry.job.status = DispyJob.Created
        if known.is_lost or not known.node.busy:
            self._close(known)

    def _close(self, known: KnownNode) -> None:
        if known.is_open:
            known.is_open = False
            self._tell(DispyNode.Closed, known, None)

    def _tell(self, status: int, known: KnownNode | None, job: DispyJob | None) -> None:
        cluster = self._cluster
        # A node's event is always queued, since a program may set its callback just after the constructor.
        if job is None or cluster.cluster_status or (cluster.job_status and status > DispyJob.Running):
            node = copy.copy(known.node) if known else None
            self._callbacks.put(self._deliver, status, node, job, job and copy.copy(job))

    def _deliver(self, status: int, node: Any, job: DispyJob | None, twin: DispyJob | None) -> None:
        cluster = self._cluster
        if job and twin:
            twin.id = job.id  # a quick job ends before the program has given it its own id
            if cluster.job_status and status > DispyJob.Running:
                try:
                    cluster.job_status(twin)
                except Exception:
                    logger.exception("job_status failed")
        if cluster.cluster_status:
            cluster.cluster_status(status, node, twin)
