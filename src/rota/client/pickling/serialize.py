"""Turning calls into bytes and results back into values.

A call sees its function and arguments as they were at `submit`. So a pickle is reused only where nothing
in it can have changed, and anything else is pickled again and recognised by its hash. A large value rides
with its first call; from its second use, or at once if it is very large, it is a blob that travels once.
Large arrays are hashed where they lie, and copied only if they are new.
"""

import operator
import pickle
import sys
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle

from rota.client.executor.futures import Future
from rota.client.pickling import main_script, script_definitions
from rota.client.pickling.by_value import Carry, Parts, TooLargeError, names_in
from rota.client.pickling.script_definitions import SCALARS, ScriptPickler
from rota.errors import CallError
from rota.inside import definitions, stored
from rota.inside.definitions import Key, OpenBlob
from rota.model.jobs.tasks import Blob, Value

SMALL_BYTES = 4 << 10  # below this, sharing costs more than sending again
_INLINE_BYTES = 128 << 10
_REMEMBERED = 4_096
_CONSTANTS_KEPT = 4
_LONGEST_NAME_BYTES = 1_024
_SIMPLE = SCALARS | {Future}
_PLAIN = SCALARS | {str, bytes, list, tuple, dict}
_UNCHANGING = SCALARS | {str, bytes, range, types.CodeType}

Pickled = tuple[Value, tuple[str, ...]]  # with the blobs that its definitions are in


def dumps(value: object) -> Parts:
    """A pickle that needs no blob."""
    return ScriptPickler().dumps(value)


def without_definitions(value: object, carry: Carry) -> Parts:
    return ScriptPickler(carry=carry).without_definitions(value)


class _NotPlainError(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        raise _NotPlainError  # it is asked of everything but the built-in kinds of data


def _if_plain(value: object) -> bytes | None:
    """Small built-in data, for which setting up the full pickler would take longer than the pickling."""
    parts = Parts()
    parts.most_bytes = SMALL_BYTES
    try:
        _PlainPickler(parts, 5).dump(value)
    except (_NotPlainError, RecursionError):
        return None
    return b"".join(parts)


class Packer:
    """Pickles one job's calls, and hands each new blob to `store`."""

    def __init__(self, store: Callable[[str, Parts], None], carry: Carry) -> None:
        self._store = store
        self._seen: set[str] = set()
        self._stored: dict[str, Blob] = {}  # by fingerprint
        self._functions: dict[int, tuple[list[object], Pickled]] = {}
        self._constants: dict[int, tuple[object, Value]] = {}
        self._pickler = ScriptPickler(self._share, carry)
        self.class_blobs = self._pickler.class_blobs

    def function(self, function: Callable[..., Any], *, reused: bool = False) -> Pickled:
        captured: list[object] = []
        is_constant = _capture(function, captured)
        if is_constant and main_script.current().changes:
            is_constant = all(
                _capture(v, captured) for _, values in script_definitions.changed_values() for v in values
            )
        known = self._functions.get(id(function)) if is_constant else None
        if known and len(known[0]) == len(captured) and all(map(operator.is_, known[0], captured)):
            return known[1]
        parts = self._pickler.dumps(function, with_changes=True, reused=reused)
        value = self._share(parts, reused)
        if is_constant and (isinstance(value, Blob) or len(value) <= SMALL_BYTES):
            if len(self._functions) >= 64:
                self._functions.clear()
            self._functions[id(function)] = captured, (value, parts.blobs)
        return value, parts.blobs

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bytes, tuple[str, ...]]:
        """A call's arguments, and the blobs that they refer to."""
        if not kwargs and _SIMPLE.issuperset(map(type, args)):
            item = pickle.dumps((args, kwargs), 5)
            if len(item) <= _INLINE_BYTES:
                return item, ()
        try:
            if _PLAIN.issuperset(map(type, (*args, *kwargs.values()))) and (
                plain := _if_plain((args, kwargs))
            ):
                return plain, ()
            parts = self._pickler.dumps((args, kwargs), SMALL_BYTES)
        except TooLargeError:
            return self._large_arguments(args, kwargs)
        if parts.size_bytes > 2 * _INLINE_BYTES:
            return self._large_arguments(args, kwargs)
        return b"".join(parts), parts.blobs

    def _large_arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[bytes, tuple[str, ...]]:
        # Each large object, as a pickle or a blob's digest, with the places where it was passed.
        shared: dict[int, tuple[bytes | str, list[object]]] = {}
        blobs: set[str] = set()
        for where, argument in (*enumerate(args), *kwargs.items()):
            if id(argument) in shared:
                shared[id(argument)][1].append(where)
            elif value := self._large(argument, blobs):
                shared[id(argument)] = value.digest if isinstance(value, Blob) else value, [where]
        rest = [None if id(argument) in shared else argument for argument in args]
        named = {name: None if id(argument) in shared else argument for name, argument in kwargs.items()}
        parts = self._pickler.dumps((rest, named, list(shared.values())))
        blobs |= {*parts.blobs, *(value for value, _ in shared.values() if isinstance(value, str))}
        if parts.size_bytes > 2 * _INLINE_BYTES and isinstance(whole := self._share(parts), Blob):
            return pickle.dumps(whole.digest, 5), tuple(sorted({whole.digest, *blobs}))
        return b"".join(parts), tuple(sorted(blobs))

    def _large(self, argument: object, blobs: set[str]) -> Value | None:
        if known := self._constants.get(id(argument)):
            return known[1]
        parts = self._pickler.dumps(argument)
        if parts.size_bytes <= SMALL_BYTES:
            return None
        blobs.update(parts.blobs)
        value = self._share(parts)
        if isinstance(value, Blob) and type(argument) in (bytes, str):
            if len(self._constants) >= _CONSTANTS_KEPT:
                self._constants.clear()
            self._constants[id(argument)] = argument, value
        return value

    def _share(self, parts: Parts, reused: bool = False) -> Value:
        if parts.size_bytes <= SMALL_BYTES:
            return b"".join(parts)
        fingerprint = parts.fingerprint
        if known := self._stored.get(fingerprint):
            return known
        if parts.size_bytes <= _INLINE_BYTES and not reused and fingerprint not in self._seen:
            if len(self._seen) >= _REMEMBERED:
                self._seen.clear()
            self._seen.add(fingerprint)
            return b"".join(parts)
        copy = parts.copied()  # its own fingerprint counts, since another thread may have changed an array
        self._store(copy.digest, copy)
        blob = self._stored[copy.fingerprint] = Blob(copy.digest)
        return blob


def _capture(value: Any, captured: list[object]) -> bool:
    """List the objects that a pickle of `value` depends on. False if one of them could change in place."""
    kind = type(value)
    if kind is types.FunctionType and captured and any(value is earlier for earlier in captured):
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
    uses = names_in(value.__code__)
    if uses.reads_any_global:
        return False
    captured.append(value.__code__)
    held = [names[name] for name in uses.globals if name in names] if uses.globals else []
    if value.__defaults__ or value.__kwdefaults__:
        held += value.__defaults__, *(value.__kwdefaults__ or {}).values()
    try:
        for cell in value.__closure__ or ():
            held.append(cell.cell_contents)
    except ValueError:  # a variable that is not yet assigned
        return False
    return not held or all(_capture(item, captured) for item in held)


def load_result(data: bytes, open_blob: OpenBlob) -> Any:
    # A plain value. Any other has a header, or its type's name after the pickle.
    if data.endswith(pickle.STOP) and not data.startswith(stored.HEADER):
        return pickle.loads(data)
    return load_contents(stored.of_bytes(data), open_blob)


def load_contents(contents: stored.Contents, open_blob: OpenBlob) -> Any:
    """Of a result."""
    try:
        return unpickle(contents, open_blob)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise
        contents.pickled.seek(max(contents.pickle_bytes - _LONGEST_NAME_BYTES, 0))
        end = contents.pickled.read()
        name = "value" if end.endswith(pickle.STOP) else end.rpartition(b"\n")[2].decode(errors="replace")
        raise CallError(f"the call's result, a {name}, cannot be loaded: {why_not_loaded(error)}") from error


def why_not_loaded(error: BaseException) -> str:
    return "it does not fit in this process's memory" if isinstance(error, MemoryError) else repr(error)


def load_exception(data: bytes, open_blob: OpenBlob) -> BaseException:
    """The call's own exception or, where that cannot travel, one that describes it."""
    name, message, traceback, pickles, trouble = pickle.loads(data)
    for pickled in pickles:
        try:
            error = unpickle(stored.of_bytes(pickled), open_blob)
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


def unpickle(contents: stored.Contents, open_blob: OpenBlob, known: Mapping[Key, Any] | None = None) -> Any:
    """A class that this process never had, as after `attach`, gets globals of its own. They start as `known`."""
    private = definitions.Definitions(open_blob)
    for (namespace, name), value in (known or {}).items():
        private.namespace(namespace)[name] = value
    token = definitions.current.set(private)
    try:
        return contents.load()
    finally:
        definitions.current.reset(token)
