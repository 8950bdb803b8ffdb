"""Loading a job's calls and its setup, and what state may last from one to the next. It runs beside `worker.py`."""

import contextlib
import functools
import os
import pickle
import signal
import types
from collections.abc import Callable
from typing import IO, Any

from rota.inside import definitions, file_values, paths, stored
from rota.inside.objects import is_of_script, open_texts
from rota.inside.submitter import Submitter

__all__ = ["Loader", "file_values", "open_texts"]

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_FUNCTIONS_KEPT = 32

Context = tuple[str | None, bytes | None, dict[str, bytes]]  # modules, settings and seeds; None is the job's


class Loader:
    def __init__(
        self,
        setup: Any,
        main: dict[str, Any],
        open_blob: Callable[[str], IO[bytes]],
        tell_warning: Callable[[str], None],
    ) -> None:
        self._prepare = setup["prepare"]
        self._settings = setup.get("settings", b"")
        self._modules = setup.get("modules")
        self._retried_modules, self._retried_stop = setup.get("retried", (None, 0))
        self._definitions = definitions.Definitions(open_blob, main)
        definitions.current.set(self._definitions)
        file_values.serve_worker(setup.get("scratch"))
        if source := setup.get("copy_of"):
            paths.copy = paths.Copy(source, os.getcwd(), setup.get("is_away", False))
        self._opens = None
        if setup.get("opens"):
            from rota.inside.opens import Recorder

            self._opens = Recorder(setup["opens"])
            self._opens.start()
        self._is_away = paths.is_away()
        # A client that sends no settings may be too old for warnings, or for results that name `inside`.
        definitions.of_worker = self._definitions
        definitions.is_understood = bool(self._settings)
        self._submitter = Submitter(self._definitions, tell_warning if self._settings else None)
        self._kept: dict[bytes | str, tuple[Context, Callable[..., Any]]] = {}
        self._changes = 0  # of the definitions, when the functions were kept
        self._current: bytes | str | None = None  # whose callable the next call may use again
        self._callable: Any = None
        self._is_retried = False
        self._is_set_up = False
        self._cleanup: Callable[[], object] | None = None

    def set_up(self) -> None:
        self._is_retried = bool(self._retried_stop)
        self._enter((None, None, {}))

    def clean_up(self) -> None:
        cleanup = self._cleanup
        self._cleanup = None
        if cleanup:
            cleanup()

    def call(self, task: int, function: bytes | str, item: bytes) -> tuple[Callable[..., Any], Any, Any]:
        called = self.function(task, function)
        # Only a pickle that names something can import, or hold a function.
        is_plain = pickle.STACK_GLOBAL[0] not in item and not self._is_away
        arguments = pickle.loads(item) if is_plain else self._read(item)
        args, kwargs, *shared = self._read(arguments) if type(arguments) is str else arguments
        if shared:
            args = self._put_back(list(args), kwargs, shared[0])
        self._submitter.begin_call(task)
        if self._opens:
            self._opens.begin_call()
        return called, args, kwargs

    def result(self, value: bytes | str) -> Any:
        """A new value from any call's stored result: its bytes, or the digest of a blob that is on this node."""
        filters = self._submitter.begin_loading()
        try:
            return self._definitions.load(value)
        finally:
            self._submitter.end_loading(filters)

    def function(self, task: int, pickled: bytes | str) -> Any:
        """It is kept for later calls, like one in a module, unless that would carry state into them."""
        is_retried = task <= self._retried_stop
        if self._changes != self._definitions.changes:  # so its globals may not be as it was sent with
            self._kept.clear()
        elif pickled == self._current and is_retried == self._is_retried:
            return self._callable
        self._current = None
        self._is_retried = is_retried
        if pickled in self._kept:
            self._enter(self._kept[pickled][0])
        if pickled in self._kept and self._changes == self._definitions.changes:
            self._current = pickled
            self._callable = self._kept[pickled][1]
            return self._callable
        context, inner = self._unwrap(pickled)
        self._enter(context)
        self._callable = self._read(inner)
        if self._changes != self._definitions.changes:
            self._kept.clear()
            self._changes = self._definitions.changes
        if is_stateless(self._callable) or is_of_script(self._callable):
            if len(self._kept) >= _FUNCTIONS_KEPT:
                del self._kept[next(iter(self._kept))]
            self._current = pickled
            self._kept[pickled] = (context, self._callable)
        return self._callable

    def _unwrap(self, pickled: bytes | str) -> tuple[Context, bytes | str]:
        if isinstance(pickled, bytes) and pickled.startswith(definitions.IN_CONTEXT):
            modules, settings, seeds, inner = pickle.loads(pickled.removeprefix(definitions.IN_CONTEXT))
            return (modules, settings, seeds), inner
        return (None, None, {}), pickled

    def _enter(self, context: Context) -> None:
        modules, settings, seeds = context
        if self._is_retried:
            modules = self._retried_modules
        if self._submitter.use_modules(self._modules if modules is None else modules):
            self._is_set_up = False
            try:
                self.clean_up()
            finally:
                self._submitter.start_afresh()
        settings = settings or self._settings
        if settings:
            self._submitter.use_settings(settings)
        self._submitter.use_seeds(seeds)
        if not self._is_set_up:
            self._run_setup()
            self._is_set_up = True

    def _run_setup(self) -> None:
        if not self._prepare:
            return
        hooks, arguments = self._prepare
        setup, cleanup = self._read(hooks)
        args = self._read(arguments) if arguments else ()
        self._cleanup = cleanup and functools.partial(cleanup, *args)
        if not setup:
            return
        names = getattr(setup.func if isinstance(setup, functools.partial) else setup, "__globals__", {})
        before = dict(names)
        with self._submitter.noting_seeds() if self._settings else contextlib.nullcontext():
            setup(*args)
        # What it has assigned, or may have changed in place, is the worker's own from now on.
        made = {
            name: value
            for name, value in names.items()
            if not name.startswith("__")
            and (before.get(name, before) is not value or not (is_stateless(value) or is_of_script(value)))
        }
        self._definitions.pin(names, made)
        self._submitter.follow_setup(list(made.values()), names.get("__name__", ""))

    def _put_back(
        self, args: list[Any], kwargs: dict[str, Any], shared: list[tuple[bytes | str, list[Any]]]
    ) -> list[Any]:
        """Large arguments are loaded anew for each call, so that one call's changes reach no other."""
        for pickled, places in shared:
            value = self._read(pickled)
            for where in places:
                (args if isinstance(where, int) else kwargs)[where] = value
        return args

    def _read(self, pickled: bytes | str) -> Any:
        filters = self._submitter.begin_loading()
        try:
            if not self._settings:
                return self._definitions.load(pickled, _FirstFormat)
            if type(pickled) is bytes and not self._is_away and not pickled.startswith(stored.HEADER):
                return pickle.loads(pickled)
            return self._definitions.load(pickled)
        finally:
            self._submitter.end_loading(filters)


class _FirstFormat(pickle.Unpickler):
    """For the calls that rota 0.1 stored, in which each function comes with its globals."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        held = definitions.current.get()
        if not module.startswith("cloudpickle"):
            return found
        if name == "_class_setstate":
            held.changes += 1

        def make_function(code: types.CodeType, about: dict[str, Any], *rest: Any) -> Any:
            names = held.namespace(about.get("__name__") or "")
            return found(code, definitions.described(names, about), *rest)

        def fill_function(function: types.FunctionType, state: Any) -> None:
            namespace = function.__globals__.get("__name__") or ""
            given = state[1]["__globals__"]
            if state[1]["__qualname__"].isidentifier():  # plain pickle looks for it there
                given.setdefault(state[1]["__qualname__"], function)
            for name in list(given):
                if (namespace, name) in held.pinned:
                    del given[name]
            if given:
                held.changes += 1
            found(function, state)

        return {"_make_function": make_function, "_function_setstate": fill_function}.get(name, found)


def interruptibly(called: Callable[..., object], args: Any, kwargs: dict[str, Any]) -> object:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return called(*args, **kwargs)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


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
