"""The submitter's warning filters in a worker. A category goes by its name, so that no filter imports a library."""

import builtins
import re
import sys
from typing import Any, cast

Filter = tuple[str, Any, tuple[str, str], Any, int]  # as in `warnings.filters`, with the category's name


class _Named(type):
    """Of a class that stands for the category with the same module and name."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any(name_of(base) == name_of(cls) for base in other.__mro__)


def name_of(category: type) -> tuple[str, str]:
    return category.__module__, category.__qualname__


def named(module: str, name: str) -> type[Warning]:
    """The category itself if it is imported, or else one that stands for it."""
    found = getattr(sys.modules.get(module), name, None)
    if isinstance(found, type) and issubclass(found, Warning):
        return found
    return _stand_in(module, name)


def _stand_in(module: str, name: str) -> type[Warning]:
    attributes = {"__module__": module, "__qualname__": name}
    return cast(type[Warning], _Named(name.rpartition(".")[2], (Warning,), attributes))


def describe(filters: list[Any]) -> list[Filter]:
    return [
        (action, _pattern(message), name_of(category), _pattern(module), line)
        for action, message, category, module, line in filters
        if isinstance(category, type)
    ]


def _pattern(given: re.Pattern[str] | str | None) -> tuple[str, int] | str | None:
    return (given.pattern, given.flags) if isinstance(given, re.Pattern) else given


def read(warnings: Any) -> list[Filter]:
    return describe(warnings.filters)


def apply(warnings: Any, filters: list[Filter]) -> None:
    warnings.resetwarnings()
    for action, message, (home, name), module, line in filters:
        category = getattr(builtins, name) if home == "builtins" else _stand_in(home, name)
        message, module = (re.compile(*p) if isinstance(p, tuple) else p for p in (message, module))
        warnings.filters.append((action, message, category, module, line))
