"""The settings of the submitter's process that change what code does.

A pool's workers get them by running the script again. rota does not, since a worker may start days later and the
script may have no guard, or be a notebook. So they are read in the submitter and applied in the worker, each when its
library is imported there. A value is plain data that is quick to read and to compare.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from rota.inside import log_settings, warning_filters


class Setting(NamedTuple):
    module: str
    read: Callable[[Any], Any]
    apply: Callable[[Any, Any], object]


def _set_argv(sys: Any, argv: list[str]) -> None:
    sys.argv[:] = argv


def _read_decimal(decimal: Any) -> tuple[Any, ...]:
    context = decimal.getcontext()
    traps = [signal.__name__ for signal, is_set in context.traps.items() if is_set]
    return context.prec, context.rounding, context.Emin, context.Emax, context.capitals, context.clamp, traps


def _set_decimal(decimal: Any, value: tuple[Any, ...]) -> None:
    *fields, traps = value
    decimal.setcontext(decimal.Context(*fields, [], [getattr(decimal, name) for name in traps]))


def _set_authkey(managers: Any, key: bytes) -> None:
    managers.process.current_process().authkey = key


def _read_pandas(pandas: Any) -> dict[str, Any]:
    """From its tables, since `get_option` warns of each option that is deprecated."""
    config, changed = pandas._config.config, {}
    for name, option in config._registered_options.items():
        value = config._global_config
        for part in name.split("."):
            value = value[part]
        if value != option.defval:
            changed[name] = value
    return changed


def _read_matplotlib(matplotlib: Any) -> dict[str, Any]:
    """Not the backend, which a worker chooses for a machine without a screen."""
    at_start = dict(dict.items(matplotlib.rcParamsOrig))
    now = dict.items(matplotlib.rcParams)
    return {k: v for k, v in now if v != at_start.get(k) and k not in ("backend", "interactive")}


def _read_torch(torch: Any) -> str:
    return str(torch.get_default_dtype()).removeprefix("torch.")


def _read_copyreg(copyreg: Any) -> dict[type, Any]:
    return {kind: how for kind, how in copyreg.dispatch_table.items() if how.__module__ == "__main__"}


SETTINGS = {
    "argv": Setting("sys", lambda sys: list(sys.argv), _set_argv),
    "recursion": Setting("sys", lambda sys: sys.getrecursionlimit(), lambda sys, n: sys.setrecursionlimit(n)),
    "digits": Setting(
        "sys", lambda sys: sys.get_int_max_str_digits(), lambda sys, n: sys.set_int_max_str_digits(n)
    ),
    "warnings": Setting("warnings", warning_filters.read, warning_filters.apply),
    "logging": Setting("logging", log_settings.read, log_settings.apply),
    "locale": Setting(
        "_locale", lambda locale: locale.setlocale(locale.LC_ALL), lambda m, name: m.setlocale(m.LC_ALL, name)
    ),
    "copyreg": Setting("copyreg", _read_copyreg, lambda copyreg, table: copyreg.dispatch_table.update(table)),
    "csv": Setting("csv", lambda csv: csv.field_size_limit(), lambda csv, n: csv.field_size_limit(n)),
    "decimal": Setting("decimal", _read_decimal, _set_decimal),
    "socket": Setting("_socket", lambda m: m.getdefaulttimeout(), lambda m, s: m.setdefaulttimeout(s)),
    # What a Manager's proxies prove themselves with.
    "authkey": Setting(
        "multiprocessing.managers", lambda m: bytes(m.process.current_process().authkey), _set_authkey
    ),
    "numpy errors": Setting("numpy", lambda np: np.geterr(), lambda np, how: np.seterr(**how)),
    "numpy printing": Setting(
        "numpy", lambda np: np.get_printoptions(), lambda np, o: np.set_printoptions(**o)
    ),
    "sklearn": Setting("sklearn", lambda m: m.get_config(), lambda m, config: m.set_config(**config)),
    "pandas": Setting("pandas", _read_pandas, lambda m, options: [m.set_option(*o) for o in options.items()]),
    "matplotlib": Setting("matplotlib", _read_matplotlib, lambda m, changed: m.rcParams.update(changed)),
    "torch": Setting("torch", _read_torch, lambda m, name: m.set_default_dtype(getattr(m, name))),
}


def read() -> dict[str, Any]:
    found = {}
    for name, setting in SETTINGS.items():
        if module := sys.modules.get(setting.module):
            try:
                found[name] = setting.read(module)
            except (
                AttributeError,
                KeyError,
                TypeError,
            ):  # it is half imported, or the user's own by that name
                continue
    return found
