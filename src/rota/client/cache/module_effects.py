"""What importing one of the user's modules does, as far as its text and its globals show."""

import argparse
import ast
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from types import ModuleType, SimpleNamespace

from rota.client.pickling import main_script, own_modules

_CHANGES_SYS_PATH = re.compile(
    rb"^[^#\n]*?(?:sys\.path(?:\.(?:insert|append|extend)|(?:\[[^]\n]*\])? *\+?=[^=])|addsitedir\()",
    re.MULTILINE,
)
_LITERAL = (ast.Constant, ast.List, ast.Tuple, ast.Dict, ast.UnaryOp, ast.unaryop, ast.expr_context)


def only_defines(text: bytes) -> bool:
    """Whether it has nothing but imports, plain functions and constants, and so can register or change nothing."""
    tree = main_script.parse(text)
    return tree is not None and all(map(_only_defines, tree.body))


def _only_defines(statement: ast.stmt) -> bool:
    match statement:
        case ast.Import() | ast.ImportFrom() | ast.Expr(ast.Constant()):
            return True
        case ast.FunctionDef(args=arguments, decorator_list=[]):
            return not any(isinstance(node, ast.Call) for node in ast.walk(arguments))
        case ast.Assign([ast.Name()], value):
            return all(isinstance(node, _LITERAL) for node in ast.walk(value))
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]), orelse=[]):
            return True
    return False


def will_change_sys_path(text: bytes, *, is_imported: bool) -> bool:
    """What its top level has done in this process is already in the `sys.path` that rota searches."""
    starts = [match.start() for match in _CHANGES_SYS_PATH.finditer(text)]
    tree = main_script.parse(text) if starts and is_imported else None
    if tree is None:
        return bool(starts)
    lines = [text.count(b"\n", 0, start) + 1 for start in starts]
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    return any(each.lineno <= line <= (each.end_lineno or line) for each in functions for line in lines)


def digest_of_data(modules: Iterable[ModuleType]) -> bytes:
    """Of the data among their globals. A module of settings often fills those from a file."""
    digest = hashlib.sha256()
    for module in modules:
        for name, value in sorted(vars(module).items(), key=lambda item: item[0]):
            if name.startswith("__") or callable(value):
                continue
            try:
                digest.update(json.dumps((name, value), default=_as_data, skipkeys=True).encode())
            except Exception:  # as for one that holds itself
                continue
    return digest.digest()


def _as_data(value: object) -> object:
    """None for what is no data, like a logger."""
    if isinstance(value, os.PathLike | bytes):
        return repr(value)
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(each, default=_as_data) for each in value)
    if isinstance(value, Mapping) and value is not os.environ:
        return list(value.items())
    library = type(value).__module__.partition(".")[0]
    if library in ("numpy", "pandas") and hasattr(value, "__array__"):
        array = value.__array__()
        return array.shape, array.tolist() if array.dtype.hasobject else hashlib.sha256(
            array.tobytes()
        ).hexdigest()
    is_own = library in sys.modules and own_modules.is_own_module(sys.modules[library])
    if is_own or isinstance(value, SimpleNamespace | argparse.Namespace):
        return getattr(value, "__dict__", None)
    return None
