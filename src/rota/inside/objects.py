"""Pickling what a script ordinarily holds and cloudpickle cannot carry, or would copy where there must be one."""

import contextlib
import functools
import io
import os
import sys
import types
import weakref
from collections.abc import Iterable
from importlib import import_module
from typing import Any

from rota.inside import definitions, imports, paths

# Each process has its own of these, and code that names one means that of its process.
_OF_THE_PROCESS = (
    ("random", "_inst"),
    ("numpy.random.mtrand", "_rand"),
    ("os", "environ"),
    ("sys", "stdin"),
    ("sys", "stdout"),
    ("sys", "stderr"),
    ("dataclasses", "MISSING"),
    ("dataclasses", "_HAS_DEFAULT_FACTORY"),
)
_CACHED = type(functools.cache(print))
_LOCKS = {"lock": "Lock", "RLock": "RLock", "_local": "local"}  # of `_thread`, and their names in `threading`
_PATHS = "PosixPath", "PurePosixPath"
_FILES = io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO

open_texts: list[Any] = []  # for the worker to flush after each call
_sentinels: dict[str, object] = {}
_sentinel_tokens: dict[int, str] = {}
_kinds_of_the_process: dict[type, list[tuple[str, str]]] = {}
_modules_seen = 0


def reduce(value: Any) -> Any:
    """For anything in a call or a result."""
    kind = type(value)
    if kind is object:
        return sentinel, (_sentinel_token(value),)
    if kind.__name__ in _PATHS and kind.__module__.startswith("pathlib"):
        return kind, (str(value),)  # and not in parts, so that `paths` finds it
    if kind is _CACHED and not is_importable(value):
        token = definitions.tokens.setdefault(value, definitions.new_token())
        definitions.by_token[token] = value
        attributes = {name: held for name, held in vars(value).items() if name != "cache_parameters"}
        return definitions.make_cached, (token, value.__wrapped__, value.cache_parameters(), attributes)
    for module, name in _places_of(kind):
        if getattr(sys.modules.get(module), name, None) is value:
            return definitions.imported, (module, name)
    return NotImplemented


def reduce_global(value: Any) -> Any:
    """For what only globals may hold: a pool's workers get their own by running the script."""
    kind = type(value)
    if kind.__module__ == "_thread" and kind.__name__ in _LOCKS:
        return make_lock, (_LOCKS[kind.__name__],)
    if kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
        return kind, (), None, None, iter(list(value.items()))
    if kind in _FILES:
        return _reduce_file(value)
    return NotImplemented


def is_importable(value: Any) -> bool:
    """Whether a function or a class can be found again by its name, other than in the script."""
    found: Any = sys.modules.get(value.__module__) if value.__module__ != "__main__" else None
    for name in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is value


def is_of_script(value: Any) -> bool:
    """Whether it is a function or a class that a pool would find by its name in the script."""
    is_named = issubclass(type(value), types.FunctionType | type)
    return is_named and getattr(sys.modules.get("__main__"), value.__name__, None) is value


def _places_of(kind: type) -> list[tuple[str, str]]:
    """Asked for every object that is pickled, so it looks again only after an import."""
    global _modules_seen, _kinds_of_the_process
    if _modules_seen != len(sys.modules):
        found: dict[type, list[tuple[str, str]]] = {}
        for module, name in _OF_THE_PROCESS:
            found.setdefault(type(getattr(sys.modules.get(module), name, None)), []).append((module, name))
        _kinds_of_the_process, _modules_seen = found, len(sys.modules)
    return _kinds_of_the_process.get(kind, [])


def _sentinel_token(value: object) -> str:
    if id(value) not in _sentinel_tokens:
        _sentinels[_sentinel_tokens.setdefault(id(value), definitions.new_token())] = value
    return _sentinel_tokens[id(value)]


def sentinel(token: str) -> object:
    """A bare `object()` is good only for `is`, so it stays one object however often it travels."""
    found = _sentinels.setdefault(token, object())
    _sentinel_tokens[id(found)] = token
    return found


def make_lock(name: str) -> Any:
    return getattr(import_module("threading"), name)()


def _reduce_file(file: Any) -> Any:
    if file.closed:
        return closed_file, ()
    mode, is_text = getattr(file, "mode", ""), isinstance(file, io.TextIOWrapper)
    path = getattr(file, "name", None)
    is_plain = type(file.buffer if is_text else file) in _FILES  # not compressed, say
    if not is_plain or not isinstance(path, str) or not os.path.isfile(path):
        return NotImplemented
    if is_text and not file.writable():  # cloudpickle sends its text
        return NotImplemented
    if file.writable():
        file.flush()
    options = {"encoding": file.encoding, "errors": file.errors} if is_text else {}
    if mode.startswith("r"):
        return open_again, (os.path.abspath(path), mode, options, file.tell())
    with contextlib.suppress(ImportError):  # or the submitter's next write would land on what calls wrote
        import fcntl

        fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) | os.O_APPEND)
    return open_again, (os.path.abspath(path), "a" + mode[1:], options, None)


def open_again(path: str, mode: str, options: dict[str, Any], position: int | None) -> Any:
    """Never emptied, as by "w". What is written goes out at once, since a worker may be killed."""
    buffering = -1 if mode == "rb" else 0 if "b" in mode else 1
    file: Any = open(paths.moved(path), mode, buffering, **options)  # noqa: SIM115
    if position is not None:
        file.seek(position)
    if "b" not in mode:
        open_texts.append(file)
    return file


def closed_file() -> io.StringIO:
    with io.StringIO() as file:
        return file


def share(module: str, name: str, copy: Any) -> Any:
    """What came by `from module import name` stays the module's own object, with the submitter's content."""
    if not definitions.current.get().is_a_workers:
        return copy
    try:
        original = definitions.imported(module, name)
    except (ImportError, AttributeError):
        return copy
    if type(original) is not type(copy):
        return copy
    _overwrite(original, copy)
    return original


def can_overwrite(value: Any) -> bool:
    """Whether it is a container, or has all its state in its `__dict__`."""
    kind: Any = type(value)
    return issubclass(kind, list | dict | set | types.SimpleNamespace) or bool(
        kind.__new__ is object.__new__
        and kind.__reduce_ex__ is object.__reduce_ex__
        and kind.__reduce__ is object.__reduce__
        and not hasattr(kind, "__setstate__")
        and not hasattr(kind, "__slots__")
        and hasattr(value, "__dict__")
    )


def _overwrite(original: Any, copy: Any) -> None:
    if original is copy:
        return
    if isinstance(original, list):
        original[:] = copy
    elif isinstance(original, dict | set):
        original.clear()
        original.update(copy)
    else:
        vars(original).update(vars(copy))


def import_all(names: Iterable[str]) -> None:
    """For what importing them does, as in a pool. One that fails here fails again for a call that needs it."""
    for name in names:
        with contextlib.suppress(Exception, SystemExit):
            import_module(name)


def change_module(module: str, first: Iterable[str], changes: list[tuple[Any, bool, Any]]) -> None:
    """Do to a module what the script did to it, once it is imported here.

    The modules in `first` were imported before that, and may have copied an old value. A change is a path of
    attribute names and `(key,)`s, whether what is there was changed in place, and the value.
    """

    def change(root: Any) -> None:
        for (*path, last), in_place, value in changes:
            holder = follow(root, path)
            if in_place and can_overwrite(value) and type(old := follow(holder, [last])) is type(value):
                _overwrite(old, value)
            elif isinstance(last, str):
                setattr(holder, last, value)
            else:
                holder[last[0]] = value

    import_all(first)
    imports.when_imported(module, change)


def follow(found: Any, path: Iterable[Any]) -> Any:
    for step in path:
        found = getattr(found, step) if isinstance(step, str) else found[step[0]]
    return found
