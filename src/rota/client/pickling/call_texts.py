"""What people are shown of a call: its function's name, and its arguments under their parameters' names."""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rota.inside import summaries
from rota.inside.summaries import LARGEST, Scalar
from rota.model.jobs.task_spec import MOST_SHOWN_ARGUMENTS, Arguments, positional_names

_MOST_WRAPPERS = 10


class Signature(NamedTuple):
    function: str
    names: tuple[str, ...]  # of the positional parameters that are left to give
    bound: Mapping[str, Scalar] = {}  # by `functools.partial`

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        if not kwargs and not self.bound and len(args) <= MOST_SHOWN_ARGUMENTS:
            for value in args:  # most calls of a fast map end here
                if type(value) is not float and not (type(value) is int and -LARGEST <= value <= LARGEST):
                    break
            else:
                return args
        return _summary(
            {**self.bound, **dict(zip(positional_names(self.names), args, strict=False)), **kwargs}
        )


def signature_of(function: Callable[..., Any], wrappers: int = 0) -> Signature:
    """Not by `inspect`, which takes as long as several submits."""
    kind = type(function)
    if wrappers > _MOST_WRAPPERS:
        return Signature(kind.__name__, ())
    if isinstance(function, types.FunctionType) and "__wrapped__" not in vars(function):
        return _of_code(function.__code__)
    if isinstance(function, functools.partial):
        name, names, _ = signature_of(function.func, wrappers + 1)
        bound = dict(zip(positional_names(names), function.args, strict=False)) | function.keywords
        return Signature(name, names[len(function.args) :], _summary(bound))
    if isinstance(function, types.MethodType):
        name, names, _ = signature_of(function.__func__, wrappers + 1)
        return Signature(name, names[1:])
    if kind.__module__ in ("builtins", "functools") and hasattr(function, "__wrapped__"):
        return signature_of(function.__wrapped__, wrappers + 1)
    owner = function if isinstance(function, type) else kind
    method = getattr(owner, "__init__" if owner is function else "__call__", None)
    if isinstance(method, types.FunctionType):
        return Signature(owner.__name__, _of_code(method.__code__).names[1:])
    return Signature(ascii(getattr(function, "__name__", kind.__name__))[:100].strip("'"), ())


@functools.lru_cache(maxsize=256)
def _of_code(code: types.CodeType) -> Signature:
    return Signature(code.co_qualname.rpartition("<locals>.")[2], code.co_varnames[: code.co_argcount])


def _summary(named: Mapping[str, Any]) -> dict[str, Scalar]:
    try:
        return summaries.of_arguments(named, MOST_SHOWN_ARGUMENTS)
    except Exception:  # the call can run, whatever an argument does when it is looked at
        return {}
