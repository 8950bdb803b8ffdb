"""From `depends` to the files and definitions that go to a node.

A function or class goes as its source text, as in dispy: decorators, defaults and base classes are evaluated
on the node, and neither closures nor the client's globals travel. What has no source text (a class of a
notebook, a lambda, anything typed at a prompt) is pickled by value instead, without its globals.
"""

import __future__

import contextlib
import functools
import inspect
import io
import marshal
import os
import pickle
import shutil
import sys
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from rota import inside
from rota.client.pickling.own_modules import is_own
from rota.compat.dispy.namespace import Definition, fill_function, make_function
from rota.compat.dispy.remote import Computation, Hook
from rota.dispy import config
from rota.errors import UsageError


@dataclass
class Depends:
    files: dict[str, str] = field(default_factory=dict)  # the path here, by the name there
    definitions: dict[str, Definition] = field(default_factory=dict)
    classes: dict[str, type] = field(default_factory=dict)

    def add_all(self, items: Iterable[Any], *, on_path: bool = False) -> "Depends":
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise UsageError(f"depends must be a list, not {items!r}")
        for item in items:
            if isinstance(item, str | os.PathLike):
                self.add_file(item, on_path=on_path)
            elif isinstance(item, types.ModuleType):
                self._add_module(item)
            else:
                self.add_code(item)
        return self

    def add_file(self, given: str | os.PathLike[str], *, on_path: bool = False) -> str:
        path = os.fspath(given)
        if on_path and not os.path.isfile(path):
            path = shutil.which(path) or path
        path = checked_file(path)
        name = inside.relative_name(path)
        self.files[name] = path
        return name

    def add_code(self, item: Any) -> str:
        """Give the name that it has on the node."""
        while isinstance(item, functools.partial | types.MethodType):
            item = item.func if isinstance(item, functools.partial) else item.__func__
        if not isinstance(item, type) and not inspect.isfunction(inspect.unwrap(item)):
            item = type(item)
        if item.__module__ == "builtins":
            raise UsageError(f"a {item.__name__} cannot be sent", "give a file, module, function or class")
        definition = _from_source(item) or _by_value(item)
        self.definitions[definition.name] = definition
        if isinstance(item, type):
            self.classes[definition.name] = item
        return definition.name

    def in_order(self) -> list[Definition]:
        return sorted(self.definitions.values(), key=lambda definition: definition.name != "init_depends")

    def _add_module(self, module: types.ModuleType) -> None:
        path = getattr(module, "__file__", None) or ""
        is_package = hasattr(module, "__path__")
        # The first file of an installed package would hide the whole of it on the node.
        if path.endswith(".py") and (not is_package or is_own(os.path.realpath(path))):
            name = module.__name__.replace(".", "/") + ("/__init__.py" if is_package else ".py")
            self.files[name] = checked_file(path)


def checked_file(path: str | os.PathLike[str]) -> str:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        raise UsageError(f"{path} is not a file that can be read")
    if 0 < config.MaxFileSize < os.path.getsize(path):
        raise UsageError(f"{path} is larger than dispy.config.MaxFileSize, {config.MaxFileSize:,} bytes")
    return os.path.abspath(path)


def describe(computation: Any, items: Any, setup: Any, cleanup: Any) -> tuple[Computation, Depends]:
    is_program = isinstance(computation, str | os.PathLike)
    if not is_program and not _is_function(computation):
        raise UsageError(f"the computation must be a function or a program's path, not {computation!r}")
    depends = Depends().add_all(() if items is None else items, on_path=is_program)
    name = depends.add_file(computation, on_path=True) if is_program else depends.add_code(computation)
    before = _hook("setup", setup, depends) if setup else None
    after = _hook("cleanup", cleanup, depends) if cleanup not in (True, False, None) else None
    if inspect.isfunction(setup) and inspect.isfunction(cleanup) and not _takes_as_many(cleanup, setup):
        raise UsageError(f"{cleanup.__name__} must take the same parameters as {setup.__name__}")
    return Computation(name, is_program, depends.in_order(), before, after), depends


def _is_function(value: Any) -> bool:
    return inspect.isfunction(inspect.unwrap(value)) or inspect.ismethod(value)


def _takes_as_many(function: Any, other: Any) -> bool:
    code = function.__code__
    others = other.__code__
    return code.co_argcount == others.co_argcount or bool(
        (code.co_flags | others.co_flags) & inspect.CO_VARARGS
    )


def _hook(role: str, given: Any, depends: Depends) -> Hook:
    bound = given if isinstance(given, functools.partial) else None
    if not _is_function(bound.func if bound else given):
        raise UsageError(f"{role} must be a function, not {given!r}")
    return Hook(depends.add_code(given), pickle.dumps((bound.args, bound.keywords) if bound else ((), {})))


@functools.lru_cache(maxsize=256)  # a program may name the same function in every job's depends
def _from_source(item: Any) -> Definition | None:
    inner: Any = item if isinstance(item, type) else inspect.unwrap(item)
    name = inner.__name__ if isinstance(item, type) else inner.__code__.co_name
    try:
        lines, first_line = inspect.getsourcelines(inner)
        file = inspect.getfile(inner)
    except (OSError, TypeError):
        return None
    if name == "<lambda>":  # its source is the whole statement around it
        return None
    # Blank lines keep the line numbers of tracebacks right, and indented text needs a block to be in.
    is_indented = lines[0][0].isspace()
    text = "\n" * (first_line - 2) + "if 1:\n" if is_indented else "\n" * (first_line - 1)
    # A function's annotations may name what only the client has imported. A class may need its own.
    lazy = __future__.annotations
    is_lazy = not isinstance(item, type) or getattr(sys.modules[item.__module__], "annotations", None) is lazy
    flags = lazy.compiler_flag if is_lazy else 0
    try:
        code = compile(text + "".join(lines), file, "exec", flags, dont_inherit=True)
    except SyntaxError as error:
        raise UsageError(f"{name} cannot run apart from the code around it: {error.msg}") from None
    return Definition(name, marshal.dumps(code), file, first_line, tuple(lines))


class _WithoutGlobals(cloudpickle.Pickler):  # type: ignore[misc]
    """Gives the functions of one module the node's globals instead of their own."""

    home: dict[str, Any]

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not types.FunctionType or value.__globals__ is not self.home:
            return super().reducer_override(value)
        kept = "__name__", "__qualname__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__"
        closure = value.__closure__ or ()
        cells = {}
        for index, cell in enumerate(closure):
            with contextlib.suppress(ValueError):  # a variable that is not yet assigned
                cells[index] = cell.cell_contents
        state = {name: getattr(value, name) for name in kept}, cells
        made = marshal.dumps(value.__code__), len(closure)
        return make_function, made, state, None, None, fill_function


def _by_value(item: Any) -> Definition:
    data = io.BytesIO()
    pickler = _WithoutGlobals(data, protocol=5)
    pickler.home = getattr(inspect.unwrap(item), "__globals__", None) or vars(sys.modules[item.__module__])
    try:
        pickler.dump(item)
    except Exception as error:
        raise UsageError(f"{item.__name__} has no source text, and cannot be pickled: {error}") from None
    return Definition(item.__name__, data.getvalue())
