"""Runs a job's calls, in the submitter's Python. That Python may lack rota, so nothing of it is imported.

The runner writes a batch into the inbox and says GO. For each call after the first, the worker takes one
token from a pipe. So the tokens left tell which call is running, and by emptying the pipe the runner takes
back exactly those that have not started, even while a call holds the GIL. Each outcome is appended to a
file before the next call starts, which wakes nobody. The worker says DONE at the end of the batch, and
WAITING when the runner must first read what a call printed.
"""

import contextlib
import functools
import io
import os
import pickle
import resource
import select
import struct
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import IO, Any, TypedDict

GO, DONE, WAITING = b"g", b"d", b"w"
OUTCOME = struct.Struct("<BdddQII")  # flags, start, end, CPU seconds, peak KiB, size of label, size of value
FAILED, REFUSED, IN_FILE = 1, 2, 4
BROUGHT = ("cloudpickle", "tblib")
VERSION = "{}.{}".format(*sys.version_info)

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_FUNCTIONS = types.FunctionType, types.MethodType
_INLINE_BYTES = 256 << 10
_UNREAD_BYTES = 4 << 20
_FUNCTIONS_KEPT = 32


class Setup(TypedDict):
    descriptors: list[int]  # control, tokens, inbox, outcomes, and the reading ends of stdout and stderr
    version: str
    path: list[str]
    main_file: str | None
    blobs: str
    results: str
    brought: dict[str, str]


class Brought:
    """The last finder on the path: it gives rota's own copy of a library that this Python lacks."""

    def __init__(self, origins: dict[str, str]) -> None:
        self._origins = origins

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, self._origins[name]) if name in self._origins else None


class Unpickler(pickle.Unpickler):
    set_a_class = False

    def find_class(self, module: str, name: str) -> Any:
        self.set_a_class |= name == "_class_setstate"
        return super().find_class(module, name)


class Process:
    """Makes the worker look like the program that submitted the calls."""

    def __init__(self, setup: Setup) -> None:
        import ctypes

        self._own_main = sys.modules["__main__"]  # kept, or this module's globals would be cleared
        self._main = sys.modules["__main__"] = types.ModuleType("__main__")
        if setup["main_file"]:  # multiprocessing runs this in the children that it spawns
            self._main.__file__ = setup["main_file"]
        sys.argv = [setup["main_file"] or ""]
        sys.path[:] = dict.fromkeys(setup["path"] + sys.path)
        sys.meta_path.append(Brought(setup["brought"]))
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        self._streams, self._cwd, self._pid = (sys.stdout, sys.stderr), os.getcwd(), os.getpid()
        self._libc = ctypes.PyDLL(None)
        # setenv keeps every value that it was ever given, so ROTA_TASK lives in one buffer instead.
        self._task = ctypes.create_string_buffer(b"ROTA_TASK=0", 32)
        self._libc.putenv(self._task)
        self._environ: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]

    def enter(self, task: int) -> None:
        self._environ[b"ROTA_TASK"] = number = b"%d" % task
        self._task.value = b"ROTA_TASK=" + number

    def leave(self) -> None:
        if os.getpid() != self._pid:  # the call forked, and this is the child
            os._exit(0)
        sys.stdout, sys.stderr = self._streams
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        except ValueError:  # the call closed one
            self._streams = tuple(open(n, "w", 1, closefd=False) for n in (1, 2))  # type: ignore[assignment]  # noqa: SIM115
            sys.stdout, sys.stderr = self._streams
        self._libc.fflush(None)
        with contextlib.suppress(OSError):
            os.chdir(self._cwd)

    def publish(self, function: Any) -> None:
        """Put what came from the submitter's `__main__` into this one, where plain pickle looks for it."""
        function = function.func if isinstance(function, functools.partial) else function
        names = getattr(function, "__globals__", {}) if isinstance(function, _FUNCTIONS) else {}
        if names.get("__name__") == "__main__":
            vars(self._main).update({n: v for n, v in names.items() if not n.startswith("__")})
            setattr(self._main, function.__name__, function)


class Worker:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._process = setup, Process(setup)
        self._control, self._tokens, self._inbox, self._outcomes, *printed = setup["descriptors"]
        for descriptor in setup["descriptors"]:
            os.set_inheritable(descriptor, False)
        self._printed = select.poll()
        for descriptor in printed:
            self._printed.register(descriptor, select.POLLIN)
        self._functions: dict[bytes | str, Callable[..., Any]] = {}
        self._current: bytes | str | None = None  # whose callable the next call may use again
        self._callable: Any = None

    def serve(self) -> None:
        while os.read(self._control, 1):
            first, attempt, pieces = pickle.loads(os.pread(self._inbox, os.fstat(self._inbox).st_size, 0))
            os.environ["ROTA_ATTEMPT"] = str(attempt)
            self._run(first, ((function, item) for function, items in pieces for item in items))
            os.write(self._control, DONE)

    def _run(self, first: int, calls: Iterator[tuple[bytes | str, bytes]]) -> None:
        cpu_s, unread_bytes = _usage()[0], 0
        for task, (function, item) in enumerate(calls, first):
            self._process.enter(task)
            started = time.monotonic()
            flags, label, value = self._call(function, item)
            self._process.leave()
            if self._printed.poll(0) or unread_bytes > _UNREAD_BYTES:
                os.write(self._control, WAITING)
                os.read(self._control, 1)
                unread_bytes = 0
            earlier_cpu_s, (cpu_s, peak_kib) = cpu_s, _usage()
            header = OUTCOME.pack(
                flags, started, time.monotonic(), cpu_s - earlier_cpu_s, peak_kib, len(label), len(value)
            )
            unread_bytes += os.write(self._outcomes, header + label + value)
            try:
                os.read(self._tokens, 1)
            except BlockingIOError:
                return

    def _call(self, function: bytes | str, item: bytes) -> tuple[int, bytes, bytes]:
        if self._setup["version"] != VERSION:
            reason = (
                f"the calls were made in Python {self._setup['version']}, but {sys.executable} is {VERSION}"
            )
            return FAILED | REFUSED, reason.encode(), b""
        try:
            arguments = pickle.loads(item)
            args, kwargs, *shared = self._read(arguments) if isinstance(arguments, str) else arguments
            if shared:
                args = self._put_back(list(args), kwargs, shared[0])
            if function != self._current:
                self._switch_to(function)
            if b"_make_function" in item:
                for argument in (*args, *kwargs.values()):
                    self._process.publish(argument)
            result = self._callable(*args, **kwargs)
            flags, value = self._place(_pickle_result(result))
            return flags, b"", value
        except BaseException as error:
            label, described = _describe(error)
            flags, value = self._place(described)
            return FAILED | flags, label, value

    def _switch_to(self, pickled: bytes | str) -> None:
        """A function is kept for later calls, like one in a module, unless that would carry state into them."""
        self._current = None
        if pickled in self._functions:
            self._callable, self._current = self._functions[pickled], pickled
        else:
            with self._open(pickled) as file:
                self._callable = (unpickler := Unpickler(file)).load()
            if _is_stateless(self._callable):
                self._current = pickled
                if not unpickler.set_a_class:  # loading another function may set the same class otherwise
                    if len(self._functions) >= _FUNCTIONS_KEPT:
                        del self._functions[next(iter(self._functions))]
                    self._functions[pickled] = self._callable
        self._process.publish(self._callable)

    def _put_back(
        self, args: list[Any], kwargs: dict[str, Any], shared: list[tuple[bytes | str, list[Any]]]
    ) -> list[Any]:
        """Large arguments are loaded anew for each call, so that one call's changes reach no other."""
        for pickled, places in shared:
            value = self._read(pickled)
            for where in places:
                (args if isinstance(where, int) else kwargs)[where] = value
        return args

    def _open(self, pickled: bytes | str) -> IO[bytes]:
        if isinstance(pickled, bytes):
            return io.BytesIO(pickled)
        return open(os.path.join(self._setup["blobs"], pickled), "rb")

    def _read(self, pickled: bytes | str) -> Any:
        with self._open(pickled) as file:
            return pickle.load(file)

    def _place(self, value: bytes) -> tuple[int, bytes]:
        if len(value) <= _INLINE_BYTES:
            return 0, value
        import hashlib

        digest, results = hashlib.sha256(value).hexdigest(), self._setup["results"]
        os.makedirs(results, exist_ok=True)
        with open(os.path.join(results, "partial"), "wb") as file:
            file.write(value)
        os.replace(file.name, os.path.join(results, digest))
        return IN_FILE, digest.encode()


def _is_stateless(value: Any, depth: int = 0) -> bool:
    """Whether calling it can change nothing that it holds, other than its module's globals."""
    if type(value) in _PLAIN or isinstance(value, type | types.ModuleType):
        return True
    if isinstance(value, types.BuiltinFunctionType):
        return _is_stateless(value.__self__)
    if isinstance(value, types.FunctionType):
        try:
            held = [cell.cell_contents for cell in value.__closure__ or () if cell.cell_contents is not value]
        except ValueError:
            return False
        if _sets_nonlocal(value.__code__):
            return False
        held += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    elif isinstance(value, functools.partial):
        held = [value.func, *value.args, *value.keywords.values()]
    elif type(value) is tuple:
        held = list(value)
    else:
        return False
    return depth < 5 and all(_is_stateless(item, depth + 1) for item in held)


def _sets_nonlocal(code: types.CodeType) -> bool:
    if not code.co_freevars:
        return False
    import dis

    return any(
        step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        for step in dis.get_instructions(code)
    )


def _usage() -> tuple[float, int]:
    own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    return own[0] + own[1] + children[0] + children[1], max(own[2], children[2])


def _pickle_result(result: object) -> bytes:
    if type(result) in _PLAIN:
        return pickle.dumps(result, 5)
    import cloudpickle

    name = type(result).__qualname__
    try:
        # Loading stops at the end of the pickle. The name after it is for the message if that fails.
        return b"%b\n%b" % (cloudpickle.dumps(result, 5), name.encode())
    except Exception as error:
        raise pickle.PicklingError(f"the call's result, a {name}, cannot be pickled: {error}") from error


def _pickle_exception(error: BaseException, *, bare: bool) -> bytes:
    """With its traceback and causes unless `bare`, and without changing how the user's own code pickles."""
    import cloudpickle
    from tblib import pickling_support as tblib

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, types.TracebackType):
                return tblib.pickle_traceback(value)
            if not isinstance(value, BaseException):
                return super().reducer_override(value)
            reduced: Any = value.__reduce_ex__(5)
            # Its __init__ sets SystemExit.code, slots and the like, so it runs wherever it takes `args` back.
            if not _rebuilds(value, *reduced[:2]):
                return tblib.pickle_exception(value)
            links = value.__cause__, value.__traceback__, value.__context__, value.__suppress_context__
            return tblib.unpickle_exception, (*reduced[:2], *links), *reduced[2:]

    if bare:
        error.__cause__ = error.__context__ = error.__traceback__ = None
    Pickler(pickled := io.BytesIO(), 5).dump(error)
    return pickled.getvalue()


def _rebuilds(error: BaseException, make: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    try:
        return bool(make(*args).args == error.args)
    except Exception:
        return False


def _describe(error: BaseException) -> tuple[bytes, bytes]:
    """A label for the job's history, and the exception with a description that survives without it."""
    import traceback

    while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
        if error.__traceback__.tb_next is None:
            break
        error.__traceback__ = error.__traceback__.tb_next
    summary = traceback.TracebackException.from_exception(error)
    name, message, text = type(error).__qualname__, str(summary), "".join(summary.format())
    with contextlib.suppress(OSError, ValueError):
        print(text, end="", file=sys.__stderr__)  # as a program would, so that `rota logs` shows it
    pickles, trouble = [], None
    for bare in (False, True):  # a cause that cannot travel, or a very deep traceback, must not cost its type
        try:
            pickles.append(_pickle_exception(error, bare=bare))
        except Exception as failure:
            trouble = f"it cannot be pickled: {failure}"
        if pickles and not (error.__cause__ or error.__context__):
            break
    label = f"{name}\n{message[:500]}".encode(errors="backslashreplace")
    return label, pickle.dumps((name, message, text, pickles, trouble), 5)


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as setup_file:
        worker = Worker(pickle.load(setup_file))
    worker.serve()
