"""The one namespace, on a node, of everything that the program sent. It imports only the standard library.

dispy's jobs run among its daemon's own globals, and programs have come to rely on the modules there. Loading
them all would triple the cost of each job's fork. So those that the program's code names are loaded once,
and the others when they are first used.
"""

import linecache
import marshal
import os
import pickle
import sys
import types
from importlib import import_module
from typing import Any, NamedTuple

STAND_IN_PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "path")

_PROVIDED = (
    "copy dispy dispynode_logger errno glob hashlib io marshal multiprocessing os pickle platform re shutil "
    "signal socket stat struct subprocess sys tempfile threading time traceback"
)

_main = types.ModuleType("__main__")
_replaced: list[types.ModuleType] = []  # kept alive, because its code may still be running
names = vars(_main)


class Definition(NamedTuple):
    """A function or class: the marshalled code of its source text or, if it has none, a pickle."""

    name: str
    data: bytes
    file: str | None = None
    first_line: int = 1
    lines: tuple[str, ...] = ()


class _Unloaded:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(_load(self._name), attribute)


def open_with(**given: object) -> None:
    _replaced.append(sys.modules["__main__"])
    sys.modules["__main__"] = _main
    sys.path.insert(1, STAND_IN_PATH)
    names.update({name: _Unloaded(name) for name in _PROVIDED.split()}, **given)


def define(definition: Definition) -> None:
    if definition.file is None:
        names[definition.name] = pickle.loads(definition.data)
    else:
        _remember_lines(definition.file, definition.first_line - 1, definition.lines)
        exec(_prepared(marshal.loads(definition.data)), names)
    if definition.name == "init_depends":
        names[definition.name]()


def make_function(code: bytes, cells: int) -> types.FunctionType:
    closure = tuple(types.CellType() for _ in range(cells))
    return types.FunctionType(_prepared(marshal.loads(code)), names, closure=closure)


def fill_function(function: types.FunctionType, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    """Apart from `make_function`, because a method's closure may hold its own class."""
    attributes, cells = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for index, cell in enumerate(function.__closure__ or ()):
        if index in cells:
            cell.cell_contents = cells[index]


def _prepared(code: types.CodeType) -> types.CodeType:
    for name in code.co_names:
        if type(names.get(name)) is _Unloaded:
            _load(name)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            _prepared(constant)
    return code


def _load(name: str) -> Any:
    is_logger = name == "dispynode_logger"
    loaded = import_module("rota.compat.dispy.log").logger if is_logger else import_module(name)
    if type(names.get(name)) is _Unloaded:
        names[name] = loaded
    return loaded


def _remember_lines(file: str, start: int, text: tuple[str, ...]) -> None:
    """So that a traceback shows them where the file is not."""
    known = linecache.cache.get(file, ())
    lines = list(known[2]) if len(known) == 4 else []
    lines += ["\n"] * (start - len(lines))
    lines[start : start + len(text)] = text
    linecache.cache[file] = (0, None, lines, file)
