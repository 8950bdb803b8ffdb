"""What the text of the running script, or of a notebook's cells, tells that its objects cannot."""

import ast
import contextlib
import dis
import functools
import os
import re
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from rota.client.pickling import own_modules

SEEDING = re.compile(rb"seed|setstate", re.IGNORECASE)

_CELL = "<cell>"
_OF_THE_PROCESS = ("os", "sys")  # a worker's environment, path and streams are its own
_CHANGING_METHODS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}

Path = tuple[Any, ...]  # of attribute names, and of keys, each in a tuple


class Change(NamedTuple):
    """What one statement of the script has changed in an imported module."""

    module: str
    targets: tuple[tuple[Path, bool], ...]  # each with whether it was changed in place
    first: tuple[str, ...]  # the user's modules that the script had imported by then


class Script:
    def __init__(self, texts: list[tuple[str, bytes]] | None) -> None:
        """With each text its file's name. None if there is a program, but no text of it."""
        self.may_seed = texts is None or any(SEEDING.search(text) for _, text in texts)
        self.trees = [(name, tree) for name, text in texts or () if (tree := parse(text))]
        self._imported: dict[str, tuple[str, Path]] = {}
        self._own: list[str] = []
        changes = (change for _, tree in self.trees for change in self._changes(tree))
        self.changes = list({change[:2]: change for change in changes}.values())
        self.imports = [name for file, tree in self.trees if file != _CELL for name in _for_effect(tree)]

    def _changes(self, tree: ast.Module) -> Iterator[Change]:
        at_top = set(top_level(tree.body))
        statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
        for statement in sorted(statements, key=lambda node: (node.lineno, node.col_offset)):
            match statement:
                case ast.Import() | ast.ImportFrom():
                    self._note_import(statement)
                case ast.Assign(targets):
                    for target in targets:
                        yield from self._assigned(target)
                case ast.AugAssign(target) | ast.AnnAssign(target):
                    yield from self._assigned(target)
                case ast.Expr(ast.Call(function)):
                    yield from self._called(function, statement in at_top)
                case ast.FunctionDef() | ast.ClassDef() if statement in at_top:
                    for decorator in statement.decorator_list:
                        yield from self._called(getattr(decorator, "func", decorator), True)

    def _note_import(self, statement: ast.Import | ast.ImportFrom) -> None:
        for alias in statement.names:
            module = _module_of(statement, alias)
            if isinstance(statement, ast.ImportFrom):
                self._imported[alias.asname or alias.name] = module, (alias.name,)
            else:
                top = module.partition(".")[0]
                self._imported[alias.asname or top] = module if alias.asname else top, ()
            for name in (module, f"{module}.{alias.name}"):
                if name not in self._own and own_modules.is_own_module(sys.modules.get(name)):
                    self._own.append(name)

    def _place(self, node: ast.expr) -> tuple[str, Path, bool] | None:
        """Its module, the path from there as far as the text fixes it, and whether that is all the way."""
        match node:
            case ast.Name(name) if name in self._imported:
                module, path = self._imported[name]
                is_whole = True
            case ast.Attribute(holder) | ast.Subscript(holder) if found := self._place(holder):
                module, path, is_whole = found
                if is_whole and isinstance(node, ast.Attribute):
                    path += (node.attr,)
                elif is_whole and isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
                    path += ((node.slice.value,),)
                else:
                    is_whole = False
            case _:
                return None
        if len(path) == 1 and f"{module}.{path[0]}" in sys.modules:
            module = f"{module}.{path[0]}"
            path = ()
        return None if module.partition(".")[0] in _OF_THE_PROCESS else (module, path, is_whole)

    def _change(self, module: str, *targets: tuple[Path, bool]) -> Change:
        is_own = own_modules.is_own_module(sys.modules.get(module))
        return Change(module, targets, tuple(self._own) if is_own else ())

    def _assigned(self, target: ast.expr) -> Iterator[Change]:
        if isinstance(target, ast.Tuple):
            for part in target.elts:
                yield from self._assigned(part)
        elif not isinstance(target, ast.Name) and (place := self._place(target)):
            module, path, is_whole = place
            if path and (is_whole or own_modules.is_own_module(sys.modules.get(module))):
                yield self._change(module, (path, not is_whole))

    def _called(self, function: ast.expr, is_at_top: bool) -> Iterator[Change]:
        """Like `config.OPTIONS.update(...)`; or, where a pool's workers would run it too, `config.load(...)`."""
        module, path, _ = self._place(function) or ("", (), False)
        if not path or not own_modules.is_own_module(sys.modules.get(module)):
            return
        called = vars(sys.modules[module]).get(path[0])
        if len(path) > 1 and path[-1] in _CHANGING_METHODS:
            yield self._change(module, (path[:-1], True))
        elif len(path) > 1 and is_at_top and not isinstance(called, type | types.ModuleType):
            yield self._change(module, (path[:1], True))
        elif is_at_top and isinstance(called, types.FunctionType) and (targets := _changed_by(called)):
            yield self._change(called.__globals__["__name__"], *targets)


def _module_of(statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> str:
    if isinstance(statement, ast.Import):
        return alias.name
    package = getattr(sys.modules["__main__"], "__package__", None) or ""
    parent = [package.rsplit(".", statement.level - 1)[0]] if statement.level else []
    return ".".join(filter(None, [*parent, statement.module]))


def _for_effect(tree: ast.Module) -> Iterator[str]:
    """The top level's imports that may register something: the user's modules, and libraries that it never uses."""
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for statement in top_level(tree.body):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                module = _module_of(statement, alias)
                module = below if (below := f"{module}.{alias.name}") in sys.modules else module
                is_library = module.partition(".")[0] not in (*sys.stdlib_module_names, "rota")
                is_unused = (alias.asname or alias.name).partition(".")[0] not in used
                if module in sys.modules and (
                    own_modules.is_own_module(sys.modules[module]) or (is_library and is_unused)
                ):
                    yield module


def _changed_by(function: types.FunctionType) -> list[tuple[Path, bool]]:
    """The globals that it, or a function that it calls in its module, assigns or may change in place."""
    names = function.__globals__
    codes = [function.__code__]
    changed = {}
    for code in codes:
        codes += (inner for inner in code.co_consts if isinstance(inner, types.CodeType))
        steps = list(dis.get_instructions(code))
        may_change = any(step.opname == "STORE_SUBSCR" for step in steps) or _CHANGING_METHODS & {
            *code.co_names
        }
        for step in steps:
            value = names.get(step.argval) if step.opname == "LOAD_GLOBAL" else None
            if step.opname == "STORE_GLOBAL":
                changed[step.argval] = False
            elif may_change and isinstance(value, dict | list | set):
                changed.setdefault(step.argval, True)
            elif getattr(value, "__globals__", None) is names and value and value.__code__ not in codes:
                codes.append(value.__code__)
    return [((name,), in_place) for name, in_place in changed.items()]


def top_level(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Those that an import of the script would run."""
    for statement in statements:
        yield statement
        if isinstance(statement, ast.Try | ast.With) or (
            isinstance(statement, ast.If) and "__name__" not in ast.dump(statement.test)
        ):
            yield from top_level(statement.body)


@functools.lru_cache(maxsize=4_096)
def parse(text: bytes) -> ast.Module | None:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has given them once
        return ast.parse(text)
    return None


_last: tuple[object, int, Script] | None = None


def current() -> Script:
    """Asked at each submit, so it is read again only when a notebook has a new cell."""
    global _last
    main = sys.modules.get("__main__")
    cells = vars(main).get("_ih", ()) if main else ()  # IPython's, as Python
    if _last is None or _last[0] is not main or _last[1] != len(cells):
        texts = [(_CELL, cell.encode(errors="replace")) for cell in cells] or _texts(main)
        _last = main, len(cells), Script(texts)
    return _last[2]


def _texts(main: types.ModuleType | None) -> list[tuple[str, bytes]] | None:
    if path := getattr(main, "__file__", None):
        if not own_modules.is_own(os.path.realpath(path)):  # a tool's, like pytest's
            return []
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return [(path, file.read())]
    elif "-c" in sys.orig_argv[:-1]:
        return [("<string>", os.fsencode(sys.orig_argv[sys.orig_argv.index("-c") + 1]))]
    return None
