"""Making a global that cannot be pickled, like a connection, again in a worker, by the script's own statements."""

import ast
import re
import sys
import types
from typing import Any

from rota.client.pickling import main_script
from rota.client.pickling.main_script import top_level

_ENDING_METHODS = "close", "shutdown"
_EMPTYING_MODE = re.compile(r"[wx][bt+]*([:|]\w*)?")


def maker_of(name: str) -> types.FunctionType | None:
    """A function that makes a global as the top level did, if that is all it would take and is safe to repeat."""
    trees = main_script.current().trees
    for index, (file_name, tree) in reversed(list(enumerate(trees))):
        made = [s for s in top_level(tree.body) if name in map(_plain_name, _targets(s))]
        if made:
            later = [s for s in top_level(tree.body) if _start(s) > _start(made[0])]
            later += (s for _, cell in trees[index + 1 :] for s in top_level(cell.body))
            # Like a C function's `restype`.
            adjusted = [s for s in later if name in map(_root_name, _targets(s))]
            if len(made) > 1 or _may_empty_a_file(made[0]) or any(_works_on(s, name) for s in later):
                return None
            return _as_function(name, [*made, *adjusted], file_name)
    return None


def _start(statement: ast.stmt) -> tuple[int, int]:
    return statement.lineno, statement.col_offset


def _targets(statement: ast.stmt) -> list[ast.expr]:
    if isinstance(statement, ast.AnnAssign) and statement.value:
        return [statement.target]
    return statement.targets if isinstance(statement, ast.Assign) else []


def _plain_name(node: ast.expr) -> str | None:
    return node.id if isinstance(node, ast.Name) else None


def _root_name(node: ast.expr) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return _plain_name(node)


def _may_empty_a_file(statement: ast.stmt) -> bool:
    constants = (node.value for node in ast.walk(statement) if isinstance(node, ast.Constant))
    return any(_EMPTYING_MODE.fullmatch(str(constant)) for constant in constants)


def _works_on(statement: ast.stmt, name: str) -> bool:
    """Like `model.fit(data)` or `train(model)`, without which a new one would give other answers."""
    blocks = ast.walk(statement) if isinstance(statement, ast.For | ast.While) else [statement]
    for node in blocks:
        call = node.value if isinstance(node, ast.Expr | ast.Assign) else None
        if isinstance(call, ast.Call):
            method = getattr(call.func, "attr", "") if _root_name(call.func) == name else None
            is_given = name in map(_plain_name, [*call.args, *(keyword.value for keyword in call.keywords)])
            is_for_effect = isinstance(node, ast.Expr) and (
                is_given or method not in (None, *_ENDING_METHODS)
            )
            if is_for_effect or method == "fit":
                return True
    return False


def _as_function(name: str, statements: list[ast.stmt], file_name: str) -> types.FunctionType | None:
    tree: Any = ast.parse(f"def make(): return {name}")
    tree.body[0].body[:0] = statements
    try:
        module = compile(tree, file_name, "exec")
    except SyntaxError:  # a notebook's `await`
        return None
    code = next(constant for constant in module.co_consts if isinstance(constant, types.CodeType))
    return types.FunctionType(code, vars(sys.modules["__main__"]))
