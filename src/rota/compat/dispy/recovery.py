"""`recover_jobs`: the results of a client that died."""

import glob
import os
import pickle
import sys
import threading
import time
from concurrent import futures

import rota
from rota.client.executor.forked import ForkedExecutor
from rota.compat.dispy import outcomes, remote
from rota.compat.dispy.nodes import Nodes
from rota.compat.dispy.recover_file import Chosen, Opened, Record, Submitted, read
from rota.compat.dispy.values import DispyJob
from rota.errors import RotaError


def recover_jobs(
    recover_file: str | None = None, timeout: float | None = None, terminate_pending: bool = False
) -> list[DispyJob]:
    """The jobs of a client that died, in the order of their submission, once they have ended.

    After `timeout` it gives those that have, and keeps the file for another try, unless `terminate_pending`
    cancels the rest.
    """
    deadline = None if timeout is None else time.monotonic() + timeout
    path = recover_file or max(glob.glob("_dispy_*"), default=None)
    jobs: list[DispyJob] = []
    try:
        if path is None:
            raise RotaError("there is no _dispy_* file in this directory")
        records = list(read(path))
        is_whole = True
        for opened in (record for record in records if isinstance(record, Opened)):
            own = [record for record in records if record.job == opened.job]
            is_whole &= _recover(opened, own, deadline, terminate_pending, jobs)
        if is_whole:
            os.unlink(path)
    except (OSError, RotaError) as error:
        print(f"The jobs cannot be recovered: {error}", file=sys.stderr)
    return jobs


def _recover(
    opened: Opened, records: list[Record], deadline: float | None, terminate: bool, jobs: list[DispyJob]
) -> bool:
    if rota.Client().show(opened.job).submitted_at != opened.submitted_at:
        raise RotaError(
            f"job {opened.job} was on another cluster", "set ROTA_HOME or log in as that client did"
        )
    executor = ForkedExecutor.attach(opened.job)
    if Chosen(opened.job) not in records and not _choose_nodes(executor, opened.allocations):
        print(f"The client of job {opened.job} died before it had chosen a node.", file=sys.stderr)
        deadline = 0
        terminate = True
    noted = [record for record in records if isinstance(record, Submitted)]
    calls = list(executor.futures)
    calls += [_submit(executor, record) for record in noted if record.position >= len(executor.futures)]
    futures.wait(calls, None if deadline is None else max(deadline - time.monotonic(), 0))
    late = {call for call in calls if not call.done()}
    if late and not terminate:
        executor.flush()
        executor._session.abandon()
    else:
        for call in late:
            call.stop()
        executor.shutdown()
        late = set()
    for number, call in enumerate(calls, 1):
        if call not in late:
            job = DispyJob(number)
            jobs.append(job)
            job.status = outcomes.fill(job, call, {})
            job.finish.set()
    return not late


def _choose_nodes(executor: ForkedExecutor, pickled: bytes | None) -> bool:
    nodes = Nodes(None, threading.Event(), lambda known: None)
    try:
        nodes.allocations = pickle.loads(pickled or b"")
    except Exception:  # they needed the dead program's own code
        return False
    nodes.start(executor, lambda: None)
    executor._nodes.choose_with(nodes.choose)
    return True


def _submit(executor: rota.Executor, record: Submitted) -> rota.Future[bytes]:
    try:
        return executor.submit(remote.run, record.arguments)
    except RotaError as error:  # the job has been closed meanwhile
        failed: rota.Future[bytes] = rota.Future()
        failed.set_exception(error)
        return failed
