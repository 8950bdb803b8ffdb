"""Giving futures what their calls came to: a value, an exception, or the reason that there is neither."""

import concurrent.futures
from typing import Any

from rota.client.executor.events import Event, Events
from rota.client.executor.futures import Future
from rota.client.executor.values.downloads import Downloads
from rota.client.pickling import serialize
from rota.errors import CallError, RotaError
from rota.model.jobs.tasks import NEVER_SUBMITTED, Blob, Cause, Value
from rota.wire import calls


class Resolver:
    """It runs on the session's receiving thread, outside the lock."""

    def __init__(self, downloads: Downloads, events: Events) -> None:
        self._downloads = downloads
        self._events = events

    def resolve(self, results: calls.Results, futures: list[Future[Any] | None]) -> None:
        cause = results.ending.cause
        downloads = self._downloads
        open_blob = downloads.open
        for hit in filter(None, futures) if results.cached else ():
            hit.cached = True
        for index, future in enumerate(futures):
            if future is None:
                continue
            try:
                if cause is Cause.SUCCESS:
                    value = results.values[index]
                    if isinstance(value, Blob):
                        future.set_result(downloads.result(value.digest, future.task))
                    else:
                        future.set_result(serialize.load_result(value, open_blob))
                elif cause is Cause.EXCEPTION:
                    future.set_exception(self._exception(results.values[index]))
                elif cause is Cause.CANCELLED:
                    future._set_cancelled()
                elif cause is Cause.DEPENDENCY:
                    self._end_like_origin(future, results)
                else:
                    future._fail(self._failed(future, results))
            except concurrent.futures.InvalidStateError:  # the program has set it itself
                pass
            except BaseException as error:  # it is no longer pending, so nothing else would end it
                error.__traceback__ = None  # whose frames may hold most of the memory
                what = f"call {future.task} has ended, but its result"
                future._fail(error if isinstance(error, RotaError) else downloads.not_loaded(what, error))
            if self._events.listeners:
                self._events.emit(Event("ended", results.node, future))

    def fail_for_files(self, futures: list[Future[Any]], trouble: str) -> None:
        """In place, these calls would have failed to write."""
        job = self._downloads.job
        for future in futures:
            error = CallError(
                f"call {future.task} has ended, but files that calls wrote did not land as in place: {trouble}",
                f"`rota fetch {job} --to DIR` gets the files, and `Executor.attach({job})` the result",
                cause=Cause.FILES_LOST,
            )
            future._fail(error)
            self._events.emit(Event("ended", future=future))

    def _exception(self, value: Value) -> BaseException:
        data = self._downloads.fetch(value.digest).pickled.read() if isinstance(value, Blob) else value
        return serialize.load_exception(data, self._downloads.open)

    def _end_like_origin(self, future: Future[Any], results: calls.Results) -> None:
        """It was skipped, and ends as the call that kept it from running did."""
        origin = results.ending.origin
        ending = results.origin_ending
        assert origin
        if ending and ending.cause is Cause.CANCELLED:
            future._set_cancelled()
            return
        if not ending:
            what = (
                "a call that was never submitted" if origin == NEVER_SUBMITTED else f"call {origin.as_call}"
            )
            message = f"call {future.task} did not run, for want of the result of {what}"
            future._fail(CallError(message, cause=Cause.DEPENDENCY))
            return
        if ending.cause is Cause.EXCEPTION and results.values:
            error = self._exception(results.values[0])
        else:
            error = CallError(f"call {origin.as_call} failed: {ending.message}", cause=ending.cause)
        note = f"This is the failure of call {origin.as_call}. Call {future.task} needs its result, and so did not run."
        # Not `add_note`, which an exception that is a frozen dataclass refuses.
        vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]
        future._fail(error)

    def _failed(self, future: Future[Any], results: calls.Results) -> CallError:
        ending = results.ending
        message = f"call {future.task} failed: {ending.message}"
        # Only a setup that failed everywhere keeps a call from reaching any node.
        lacked_setup = ending.cause is Cause.COULD_NOT_START and results.node is None
        if lacked_setup and self._events.setup_failure:
            message += f"; {self._events.setup_failure}"
        return CallError(message, cause=ending.cause)
