"""Loading a call's function, and what state may last from one to the next. It runs beside `worker.py`."""

import functools
import pickle
import types
from collections.abc import Callable
from typing import Any

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})


class Unpickler(pickle.Unpickler):
    set_a_class = False
    set_up: dict[str, dict[str, Any]] = {}  # noqa: RUF012 - the globals that the setup has made, by module

    def find_class(self, module: str, name: str) -> Any:
        self.set_a_class |= name == "_class_setstate"
        found = super().find_class(module, name)
        if name != "_function_setstate" or not self.set_up:
            return found

        # A function that travels by value has globals of its own, as they were in the client.
        def set_state(function: types.FunctionType, state: Any) -> None:
            found(function, state)
            function.__globals__.update(self.set_up.get(function.__globals__.get("__name__", ""), ()))

        return set_state


def globals_made_by(setup: Callable[..., object], args: tuple[Any, ...]) -> dict[str, dict[str, Any]]:
    """Run it, and give those of its module that it has assigned, or may have changed in place."""
    names = getattr(setup.func if isinstance(setup, functools.partial) else setup, "__globals__", {})
    before = dict(names)
    setup(*args)
    made = {
        name: value
        for name, value in names.items()
        if not name.startswith("__") and (before.get(name, before) is not value or not is_stateless(value))
    }
    return {names.get("__name__", ""): made} if made else {}


def is_stateless(value: Any, depth: int = 0) -> bool:
    """Whether calling it can change nothing that it holds, other than its module's globals."""
    if type(value) in _PLAIN or isinstance(value, type | types.ModuleType):
        return True
    if isinstance(value, types.BuiltinFunctionType):
        return is_stateless(value.__self__)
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
    return depth < 5 and all(is_stateless(item, depth + 1) for item in held)


def _sets_nonlocal(code: types.CodeType) -> bool:
    if not code.co_freevars:
        return False
    import dis

    return any(
        step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        for step in dis.get_instructions(code)
    )
