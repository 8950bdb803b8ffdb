"""joblib's backend "rota". Each batch is a call, and the Parallels of one `parallel_config` share a job.

joblib's callbacks take its lock and read the user's iterable. On the thread that receives results that could
deadlock, so each Parallel has a thread that submits its batches and runs its callbacks.
"""

import functools
import inspect
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn

from joblib import parallel as joblib

from rota.client.executor.executor import Executor
from rota.client.submit import drafts
from rota.errors import UsageError

_IDLE_S = 30.0
_SCALARS = frozenset({type(None), bool, int, float})

_Callback = Callable[[Future[Any]], None]


class _Lease:
    """An Executor that is made when it is needed. Its job is closed when idle, or when the backend has gone."""

    def __init__(self, given: Executor | None, options: dict[str, Any]) -> None:
        self._given = given
        self._options = options
        self._own: Executor | None = None
        self._lock = threading.RLock()
        self._users = 0
        self._lingers = True
        self._timer: threading.Timer | None = None
        self._pid = os.getpid()

    def take(self) -> Executor:
        with self._lock:
            if self._own and not _is_open(self._own):  # as after `rota cancel`
                self._own._session.close()
                self._own = None
            executor = self._given or self._own
            if executor is None:
                executor = self._own = Executor(**self._options)
            self._users += 1
            return executor

    def give_back(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._lingers:
                self._close_if_idle()
            elif self._own and not self._users:
                if self._timer:
                    self._timer.cancel()
                self._timer = threading.Timer(_IDLE_S, self._close_if_idle)
                self._timer.daemon = True
                self._timer.start()

    def end(self) -> None:
        self._lingers = False
        if os.getpid() == self._pid:
            self._close_if_idle()

    def _close_if_idle(self) -> None:
        with self._lock:
            if self._own and not self._users:
                executor, self._own = self._own, None
                executor._session.close()  # unlike shutdown(wait=False), the program's exit still sees it out
                if self._timer:
                    self._timer.cancel()


class _Base(joblib.ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = -1
    supports_retrieve_callback = True
    _lease: _Lease

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        executor = self._lease.take()
        try:
            connection = executor._session.client._connection
            slots = connection.request("GET", f"/jobs/{executor.job}/concurrency", int)
        finally:
            self._lease.give_back()
        return max(slots + 1 + (n_jobs or -1), 2)  # with 1, joblib would run the tasks in this process


class Backend(_Base):
    def __init__(
        self, nesting_level: int | None = None, executor: Executor | None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        if executor is not None and not isinstance(executor, Executor):
            raise UsageError(f"executor must be a rota.Executor, not a {type(executor).__name__}")
        if executor and options:
            raise UsageError(
                f"executor goes with no other option, but {', '.join(options)} was given",
                "give the options to the Executor",
            )
        own = inspect.signature(Executor).parameters
        for_job = {name: value for name, value in options.items() if name not in own}
        drafts.check_options_of_calls(for_job)
        self._lease = _Lease(executor, options)
        # joblib does not say when a `parallel_config` ends, but it lets go of the backend then.
        weakref.finalize(self, self._lease.end).atexit = False

    def configure(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Each Parallel gets a backend of its own, so that aborting one leaves the others running."""
        raise joblib.FallbackToBackend(RotaBackend(self._lease, self.nesting_level))


class RotaBackend(joblib.AutoBatchingMixin, _Base):  # type: ignore[misc]
    """Serves one Parallel, which prints this name when verbose."""

    def __init__(self, lease: _Lease, nesting_level: int | None) -> None:
        super().__init__(nesting_level=nesting_level)
        self._lease = lease
        self._feeder: _Feeder | None = None
        self._limit: int | None = None

    def configure(self, n_jobs: int = -1, parallel: Any = None, **ignored: Any) -> int:
        self.parallel = parallel
        effective = self.effective_n_jobs(n_jobs)
        self._limit = None if n_jobs == -1 else effective
        return effective

    def start_call(self) -> None:
        self._feeder = _Feeder(self._lease, self._limit, self.get_nested_backend(), self.parallel)

    def submit(self, func: Any, callback: _Callback) -> None:
        if feeder := self._feeder:
            feeder.add(func.items, callback)

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def stop_call(self) -> None:
        feeder, self._feeder = self._feeder, None
        if feeder:
            feeder.end()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self.stop_call()

    def terminate(self) -> None:
        self.stop_call()
        self.reset_batch_stats()


class _Feeder:
    """Runs the batches of one call of a Parallel, at most `limit` at once. All state belongs to its thread."""

    def __init__(
        self, lease: _Lease, limit: int | None, nested: tuple[Any, int | None], parallel: Any
    ) -> None:
        self._lease = lease
        self._executor = lease.take()
        self._limit = limit
        self._nested = nested
        self._parallel = parallel
        self._steps: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._waiting: deque[tuple[list[Any], _Callback]] = deque()
        self._running: dict[Any, _Callback] = {}
        self._ended = False
        threading.Thread(target=self._serve, name="rota-joblib", daemon=True).start()

    def add(self, tasks: list[Any], callback: _Callback) -> None:
        self._steps.put(lambda: self._waiting.append((tasks, callback)))

    def end(self) -> None:
        """Whatever is unfinished is stopped."""
        self._ended = True
        self._steps.put(lambda: None)

    def _serve(self) -> None:
        try:
            while not self._ended:
                self._steps.get()()
                self._submit_waiting()
        except BaseException as error:  # like `sys.exit` in the user's iterable, which joblib lets through
            _fail(_stand_in_batch(self._parallel), error)
        finally:
            for future in reversed(self._running):
                future.stop()
            self._lease.give_back()

    def _submit_waiting(self) -> None:
        while self._waiting and not self._ended and (not self._limit or len(self._running) < self._limit):
            tasks, callback = self._waiting.popleft()
            try:
                plan, values = _take_apart(tasks)
                future = self._executor.submit(_run_batch, self._nested, plan, *values)
            except Exception as error:
                _fail(callback, error)
                return
            self._running[future] = callback
            future.add_done_callback(lambda done: self._steps.put(functools.partial(self._report, done)))

    def _report(self, future: Future[Any]) -> None:
        self._running.pop(future)(future)


def _stand_in_batch(parallel: Any) -> _Callback:
    """A Parallel hears of an error only as that of a batch."""
    with parallel._lock:
        callback: _Callback = joblib.BatchCompletionCallBack(0, 1, parallel)
        parallel._register_new_job(callback)
    return callback


def _fail(callback: _Callback, error: BaseException) -> None:
    failed: Future[Any] = Future()
    failed.set_exception(error)
    callback(failed)


def _is_open(executor: Executor) -> bool:
    try:
        executor._session.check_open()
    except Exception:
        return False
    return True


def _take_apart(tasks: list[Any]) -> tuple[list[Any], list[Any]]:
    """Make each function and argument an argument of the call itself, which is what rota stores only once.

    In the plan, a number is a place among those values, and a tuple holds a scalar itself.
    """
    places: dict[int, int] = {}
    values: list[Any] = []

    def refer(value: Any) -> int | tuple[Any]:
        if type(value) in _SCALARS:
            return (value,)
        if id(value) not in places:
            places[id(value)] = len(values)
            values.append(value)
        return places[id(value)]

    plan = [
        (refer(function), [refer(value) for value in args], {name: refer(v) for name, v in kwargs.items()})
        for function, args, kwargs in tasks
    ]
    return plan, values


def _by_value() -> Callable[..., list[Any]]:
    """A local function is pickled whole, so the worker's Python needs joblib but not rota."""

    def run_batch(nested: Any, plan: Any, *values: Any) -> Any:
        import joblib

        def find(reference: Any) -> Any:
            return values[reference] if type(reference) is int else reference[0]

        with joblib.parallel_config(backend=nested[0], n_jobs=nested[1]):
            return [
                find(function)(*map(find, args), **{name: find(v) for name, v in kwargs.items()})
                for function, args, kwargs in plan
            ]

    return run_batch


_run_batch = _by_value()
