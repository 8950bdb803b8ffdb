"""Turning calls into bytes and results back into values.

A call sees its function and arguments as they were at `submit`. So a pickle is reused only where nothing
in it can have changed, and anything else is pickled again and recognised by its hash. A large value rides
with its first call; from its second use, or at once if it is very large, it is a blob that travels once.
"""

import functools
import hashlib
import io
import marshal
import math
import operator
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

from rota.errors import CallError
from rota.model.tasks import Blob, Value

_SMALL_BYTES = 4 << 10  # below this, sharing costs more than sending again
_INLINE_BYTES = 128 << 10
_REMEMBERED = 4_096
_CONSTANTS_KEPT = 4
_SCALARS = frozenset({type(None), bool, int, float, complex})
_UNCHANGING = _SCALARS | {str, bytes, range, types.CodeType}
_sent_classes: "weakref.WeakSet[type]" = weakref.WeakSet()


class _TooLargeError(Exception):
    pass


class Parts(list[bytes]):
    """A pickle as it was written. A large `bytes` in it is the caller's own object, and was never copied."""

    size_bytes = 0
    most_bytes: float = math.inf

    def write(self, data: Any) -> None:
        self.size_bytes += memoryview(data).nbytes
        if self.size_bytes > self.most_bytes:
            raise _TooLargeError
        # Anything else is memory that the caller may change before it is sent.
        self.append(data if type(data) is bytes else memoryview(data).tobytes("A"))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:  # cloudpickle may drop the file's name, which tracebacks need
            return marshal.loads, (_marshalled(value, value.co_filename),)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type):
            _sent_classes.add(value)
        return reduced


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name != "_class_setstate" or not module.startswith("cloudpickle"):
            return found
        # A class that comes home would have its methods replaced by copies that see stale globals.
        return lambda kind, state: kind if kind in _sent_classes else found(kind, state)


@functools.lru_cache(maxsize=1_024)
def _marshalled(code: types.CodeType, file_name: str) -> bytes:
    """Kept, because marshal's bytes vary from call to call. Code from two files may compare equal."""
    return marshal.dumps(code)


def dumps(value: object, most_bytes: float = math.inf) -> Parts:
    parts = Parts()
    parts.most_bytes = most_bytes
    _Pickler(parts, protocol=5).dump(value)
    return parts


class Packer:
    """Pickles one job's calls, and hands each new blob to `store`."""

    def __init__(self, store: Callable[[str, Parts], None]) -> None:
        self._store = store
        self._seen: set[str] = set()
        self._stored: set[str] = set()
        self._functions: dict[int, tuple[list[object], Value]] = {}
        self._constants: dict[int, tuple[object, Value]] = {}

    def function(self, function: Callable[..., Any], *, reused: bool = False) -> Value:
        captured: list[object] = []
        if not _capture(function, captured):
            return self._share(dumps(function), reused)
        known = self._functions.get(id(function))
        if known and len(known[0]) == len(captured) and all(map(operator.is_, known[0], captured)):
            return known[1]
        value = self._share(dumps(function), reused)
        if isinstance(value, Blob) or len(value) <= _SMALL_BYTES:
            if len(self._functions) >= 64:
                self._functions.clear()
            self._functions[id(function)] = captured, value
        return value

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bytes, tuple[str, ...]]:
        """A call's arguments, and the blobs that they refer to."""
        if not kwargs and _SCALARS.issuperset(map(type, args)):
            item = pickle.dumps((args, kwargs), 5)
            if len(item) <= _INLINE_BYTES:
                return item, ()
        try:
            return b"".join(dumps((args, kwargs), _SMALL_BYTES)), ()
        except _TooLargeError:
            pass
        # Each large object, as a pickle or a blob's digest, with the places where it was passed.
        shared: dict[int, tuple[bytes | str, list[object]]] = {}
        for where, argument in (*enumerate(args), *kwargs.items()):
            if id(argument) in shared:
                shared[id(argument)][1].append(where)
            elif value := self._large(argument):
                shared[id(argument)] = value.digest if isinstance(value, Blob) else value, [where]
        rest = [None if id(argument) in shared else argument for argument in args]
        named = {name: None if id(argument) in shared else argument for name, argument in kwargs.items()}
        parts = dumps((rest, named, list(shared.values())))
        blobs = {value for value, _ in shared.values() if isinstance(value, str)}
        if parts.size_bytes > 2 * _INLINE_BYTES and isinstance(whole := self._share(parts), Blob):
            return pickle.dumps(whole.digest, 5), tuple(sorted({whole.digest, *blobs}))
        return b"".join(parts), tuple(sorted(blobs))

    def _large(self, argument: object) -> Value | None:
        if known := self._constants.get(id(argument)):
            return known[1]
        parts = dumps(argument)
        if parts.size_bytes <= _SMALL_BYTES:
            return None
        value = self._share(parts)
        if isinstance(value, Blob) and type(argument) in (bytes, str):
            if len(self._constants) >= _CONSTANTS_KEPT:
                self._constants.clear()
            self._constants[id(argument)] = argument, value
        return value

    def _share(self, parts: Parts, reused: bool = False) -> Value:
        if parts.size_bytes <= _SMALL_BYTES:
            return b"".join(parts)
        hashed = hashlib.sha256()
        for part in parts:
            hashed.update(part)
        digest = hashed.hexdigest()
        if digest not in self._stored:
            if parts.size_bytes <= _INLINE_BYTES and not reused and digest not in self._seen:
                if len(self._seen) >= _REMEMBERED:
                    self._seen.clear()
                self._seen.add(digest)
                return b"".join(parts)
            self._store(digest, parts)
            self._stored.add(digest)
        return Blob(digest)


def _capture(value: Any, captured: list[object]) -> bool:
    """List the objects that a pickle of `value` depends on. False if one of them could change in place."""
    kind = type(value)
    if kind is types.FunctionType and any(value is earlier for earlier in captured):
        return True
    captured.append(value)
    if kind in _UNCHANGING:
        return True
    if kind is tuple:
        return len(value) < 100 and all(_capture(item, captured) for item in value)
    if kind is types.ModuleType:
        return not cloudpickle.list_registry_pickle_by_value()
    if kind not in (types.FunctionType, types.BuiltinFunctionType) and not isinstance(value, type):
        return False
    if (
        value.__module__ != "__main__"
        and getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value
    ):
        return not cloudpickle.list_registry_pickle_by_value()  # it travels as its name
    if kind is not types.FunctionType or value.__dict__:
        return False
    names = value.__globals__
    used = [
        value.__code__,
        value.__defaults__,
        *(names[name] for name in _names(value.__code__) if name in names),
    ]
    used += (value.__kwdefaults__ or {}).values()
    try:
        used += (cell.cell_contents for cell in value.__closure__ or ())
    except ValueError:  # a variable that is not yet assigned
        return False
    return all(_capture(item, captured) for item in used)


@functools.lru_cache(maxsize=1_024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = (
        name
        for constant in code.co_consts
        if isinstance(constant, types.CodeType)
        for name in _names(constant)
    )
    return (*code.co_names, *inner)


def load_result(data: bytes) -> Any:
    if data.endswith(pickle.STOP):  # a plain value; any other has its type's name after the pickle
        return pickle.loads(data)
    try:
        return _Unpickler(io.BytesIO(data)).load()
    except BaseException as error:
        name = data[data.rfind(b"\n") + 1 :].decode()
        raise CallError(f"the call's result, a {name}, cannot be loaded: {error!r}") from error


def load_exception(data: bytes) -> BaseException:
    """The call's own exception or, where that cannot travel, one that describes it."""
    name, message, traceback, pickles, trouble = pickle.loads(data)
    for pickled in pickles:
        try:
            error = _Unpickler(io.BytesIO(pickled)).load()
        except BaseException as failure:
            trouble = f"it cannot be loaded: {failure!r}"
            continue
        if isinstance(error, BaseException):
            if error.__traceback__ is None:
                error.__cause__ = CallError(f"in the call:\n{traceback}")
            return error
    return CallError(
        f"{name}: {message}\n\nThe call raised this, but {trouble or 'it came back changed'}\n{traceback}"
    )
