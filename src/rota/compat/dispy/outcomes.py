"""A job's arguments on their way out, and its outcome on the way back."""

import io
import pickle
import time
import traceback
from collections.abc import Mapping
from typing import Any

from rota.client.executor.futures import Future
from rota.compat.dispy.namespace import Definition
from rota.compat.dispy.remote import Outcome
from rota.compat.dispy.values import DispyJob
from rota.errors import CallError
from rota.model.jobs.tasks import Cause


class _Unpickler(pickle.Unpickler):
    classes: Mapping[str, type]

    def find_class(self, module: str, name: str) -> Any:
        """On the node every class that was sent is in `__main__`, wherever it is here."""
        if module == "__main__" and name in self.classes:
            return self.classes[name]
        return super().find_class(module, name)


def pack(definitions: list[Definition], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    return pickle.dumps(definitions, 5) + pickle.dumps((args, kwargs), 5)


def load(data: bytes, classes: Mapping[str, type]) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.classes = classes
    return unpickler.load()


def fill(job: DispyJob, future: Future[bytes], classes: Mapping[str, type]) -> int:
    """Copy what a call that has ended gave into its job. Gives the status, which the caller sets last."""
    job.result = None
    job.end_time = time.time()
    if future.cancelled():
        return DispyJob.Cancelled if job.start_time is None else DispyJob.Terminated
    if error := future.exception():
        job.exception = "".join(traceback.format_exception(error))
        lost = isinstance(error, CallError) and error.cause == Cause.NODE_LOST
        return DispyJob.Abandoned if lost else DispyJob.Terminated
    try:
        outcome = Outcome(*pickle.loads(future.result()))
        job.stdout = outcome.stdout
        job.stderr = outcome.stderr
        job.exception = outcome.exception
        job.start_time = outcome.start_time
        job.end_time = outcome.end_time
        job.ip_addr = outcome.ip_addr
        if outcome.result is not None:
            job.result = load(outcome.result, classes)
    except BaseException:  # loading runs the user's code, and the job must end whatever that raises
        job.exception = f"The job's result cannot be loaded here.\n{traceback.format_exc()}"
        return DispyJob.Terminated
    return DispyJob.Finished if outcome.exception is None else DispyJob.Terminated
