"""A dispy cluster's life, as one ForkedExecutor: submitting, waiting and closing."""

import atexit
import functools
import itertools
import os
import sys
import threading
import time
from types import TracebackType
from typing import Any, Self

from rota.client.api.client import Client
from rota.client.executor.forked import ForkedExecutor
from rota.compat.dispy import callbacks, outcomes, remote
from rota.compat.dispy.depends import Depends, describe
from rota.compat.dispy.log import logger
from rota.compat.dispy.node_methods import NodeMethods
from rota.compat.dispy.nodes import KnownNode
from rota.compat.dispy.recover_file import LARGEST_NOTED_BYTES, RecoverFile
from rota.compat.dispy.tracking import Tracker
from rota.compat.dispy.values import ClusterStatus, DispyJob
from rota.errors import RotaError, UsageError
from rota.model.input_limits import MAX_NAME_LENGTH
from rota.model.units import format_size

_HEARTBEAT_S = 60.0
# dispy does not wait for callbacks, but is slow enough that they have run. One may also wait for the program.
_CATCH_UP_IN_WAIT_S = 0.5
_CATCH_UP_IN_CLOSE_S = 5.0

_ids = itertools.count(1)
_live: dict["Cluster", None] = {}


class Cluster(NodeMethods):
    def __init__(
        self,
        computation: Any,
        *,
        nodes: Any,
        depends: Any,
        job_status: Any,
        cluster_status: Any,
        setup: Any,
        cleanup: Any,
        reentrant: bool,
        recover_file: str | None,
        heartbeat_s: float | None = None,
        alone: bool = False,
    ) -> None:
        self.job_status = callbacks.checked("job_status", job_status, "job")
        self.cluster_status = callbacks.checked("cluster_status", cluster_status, "status", "node", "job")
        self._computation, sent = describe(computation, depends, setup, cleanup)
        self._name = os.fspath(computation) if self._computation.is_program else self._computation.name
        self._callbacks = callbacks.Callbacks()
        self._tracker = Tracker(self, self._callbacks, sent.classes)
        self._is_closed = False
        self._closing = threading.Lock()
        self._submitted = 0
        self._began = time.monotonic()
        client = Client()
        known_nodes = self._tracker.nodes
        for view in client.nodes():
            known_nodes.see(view).is_lost = view.state == "lost"
        if not known_nodes.add(nodes or "*", first=True):
            raise UsageError(f"none of the nodes {nodes!r} is known", "`rota nodes` lists them")
        self._executor = ForkedExecutor(
            setup=functools.partial(remote.set_up, self._computation),
            cleanup=remote.clean_up,
            files=sent.files,
            choose=known_nodes.choose,
            on_event=self._tracker.listen,
            alone=alone,
            rerun=bool(reentrant),
            keep_files=cleanup is False,
            name=f"dispy-{os.path.basename(self._name)}"[:MAX_NAME_LENGTH],
        )
        submitted_at = client.show(self._executor.job).submitted_at
        self._recover_file = RecoverFile.including(
            recover_file, self._executor, submitted_at, known_nodes.allocations
        )
        known_nodes.start(self._executor, lambda: self._recover_file.note_chosen(self._executor))
        _live[self] = None
        self._tracker.start(client, heartbeat_s or _HEARTBEAT_S)
        self._callbacks.start(self)

    @property
    def name(self) -> str:
        """Of the function or program."""
        return self._name

    def submit(self, /, *args: Any, **kwargs: Any) -> DispyJob | None:
        """Queue a job. Gives None, and logs why, if it cannot."""
        return self._submit(None, None, args, kwargs)

    def submit_job_id(self, job_id: Any, /, *args: Any, **kwargs: Any) -> DispyJob | None:
        return self._submit(job_id, None, args, kwargs)

    def submit_node(self, node: Any, /, *args: Any, **kwargs: Any) -> DispyJob | None:
        return self.submit_job_id_node(None, node, *args, **kwargs)

    def submit_job_id_node(self, job_id: Any, node: Any, /, *args: Any, **kwargs: Any) -> DispyJob | None:
        known = self._in_use(node)
        return self._submit(job_id, known, args, kwargs) if known else None

    def cancel(self, job: DispyJob) -> int:
        """A job that runs gets KeyboardInterrupt, and is killed 6 s later. -1 if it has already ended."""
        return 0 if self._tracker.cancel(job) else -1

    def wait(self, timeout: float | None = None) -> bool:
        """Until no job is pending. False if the time ran out first."""
        return self._wait(timeout, _CATCH_UP_IN_WAIT_S)

    def __call__(self) -> bool:
        return self.wait()

    def close(self, timeout: float | None = None, terminate: bool = False) -> bool | None:
        """Wait for the jobs, then run cleanup. After `timeout`, give False, or with `terminate` cancel them."""
        if self._is_closed:
            return None
        if not self._wait(timeout, _CATCH_UP_IN_CLOSE_S) and not terminate:
            return False
        with self._tracker.changed:
            if self._is_closed:
                return None
            self._is_closed = True
            late = list(self._tracker.unfinished) if timeout is not None else []
        with self._closing:
            for job in reversed(late):  # so that none starts in the place of another
                self._tracker.cancel(job)
            self._wait(None, 0)
            self._executor.shutdown()
            self._tracker.stop()
            self._recover_file.remove(self._executor)
        self._callbacks.catch_up(_CATCH_UP_IN_WAIT_S)
        self._callbacks.put(_live.pop, self, None)
        self._callbacks.stop()
        return True

    def shutdown(self) -> None:
        """Close, and wait for the callbacks. A program does this when it exits."""
        self._wait(None, None)
        self.close()
        with self._closing:  # another thread may be the one that closes it
            self._callbacks.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if isinstance(error, Exception):
            logger.error("as in dispy, this exception ends with the cluster's block", exc_info=error)
        self.close()
        return True

    def status(self) -> ClusterStatus:
        return ClusterStatus(self._tracker.nodes.snapshot(), len(self._tracker.unfinished))

    def print_status(self, wall_time: float | None = None) -> None:
        print(_status_table(self.status(), wall_time or time.monotonic() - self._began))

    stats = print_status

    def _submit(
        self, job_id: Any, pinned: KnownNode | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> DispyJob | None:
        try:
            extra = kwargs.pop("dispy_job_depends", None)
            depends = Depends().add_all(extra) if extra else None
            if self._computation.is_program:
                args = tuple(map(str, args))
                kwargs = {}
            arguments = outcomes.pack(depends.in_order() if depends else [], args, kwargs)
            if depends:
                self._tracker.classes.update(depends.classes)
            return self._queue(job_id, pinned, depends.files if depends else {}, arguments)
        except Exception as error:  # pickling may raise anything
            logger.warning("a job of %s was not submitted: %s", self._name, error)
            return None

    def _queue(
        self, job_id: Any, pinned: KnownNode | None, files: dict[str, str], arguments: bytes
    ) -> DispyJob:
        executor = self._executor
        is_plain = not (pinned or files)
        is_noted = is_plain and len(arguments) <= LARGEST_NOTED_BYTES
        with self._tracker.changed:
            if self._is_closed:
                raise RotaError("the cluster is closed")
            if pinned and not pinned.takes_jobs:
                raise RotaError(f"node {pinned.node.name} is no longer used")
            target = (
                executor if is_plain else executor.using(pinned.node.name if pinned else None, files=files)
            )
            future = target.submit(remote.run, arguments)
            if future.task is None:  # it never became a call
                future.result()
            job = DispyJob(job_id or next(_ids), time.time())
            self._tracker.add(job, future, pinned)
            if is_noted:
                self._recover_file.note(executor.job, self._submitted, arguments)
            self._submitted += 1
        if not is_noted:
            executor.flush()
        return job

    def _wait(self, timeout_s: float | None, catch_up_s: float | None) -> bool:
        tracker = self._tracker
        deadline = None if timeout_s is None else time.monotonic() + timeout_s

        def left_s(most_s: float | None) -> float | None:
            if deadline is None:
                return most_s
            return min(max(deadline - time.monotonic(), 0), float("inf") if most_s is None else most_s)

        while True:
            with tracker.changed:
                if not tracker.changed.wait_for(lambda: not tracker.unfinished, left_s(None)):
                    return False
                submitted = self._submitted
            if self.job_status or self.cluster_status:
                self._callbacks.catch_up(left_s(catch_up_s))
            if self._submitted == submitted:  # else a callback has submitted more
                return True


def _status_table(status: ClusterStatus, wall_s: float) -> str:
    rows: list[tuple[str, ...]] = [("Node", "CPUs", "Jobs", "Sec/Job", "Node Time Sec", "Sent", "Rcvd")]
    for node in status.nodes:
        each_s = node.cpu_time / node.jobs_done if node.jobs_done else 0
        name = node.name if node.name == node.ip_addr else f"{node.ip_addr} ({node.name})"
        figures = str(node.cpus), str(node.jobs_done), f"{each_s:.1f}", f"{node.cpu_time:.1f}"
        rows.append((name, *figures, format_size(node.tx), format_size(node.rx)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [" " + " | ".join(map(str.rjust, row, widths)) for row in rows]
    lines.insert(1, "-" * (len(lines[0]) + 1))
    lines.append("")
    if status.jobs_pending:
        lines.append(f"Jobs pending: {status.jobs_pending}")
    job_s = sum(node.cpu_time for node in status.nodes)
    lines.append(
        f"Total job time: {job_s:.3f} sec, wall time: {wall_s:.3f} sec, speedup: {job_s / wall_s:.3f}"
    )
    return "\n".join(["", *lines, ""])


# After the Executor's own, so that it runs first.
@atexit.register
def _at_exit() -> None:
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
        for cluster in list(_live):  # the Executor cancels its job, which leaves nothing to recover
            if not cluster._is_closed:
                cluster._recover_file.remove(cluster._executor)
        return
    for cluster in list(_live):
        cluster.shutdown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_live.clear)
