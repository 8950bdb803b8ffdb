"""Reading a table of settings strictly: an unknown key is named, with the one that was probably meant."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from rota.errors import UsageError
from rota.model.input_limits import check_number

Parser = Callable[[Any], Any]


def parse(given: object, parsers: Mapping[str, Parser], where: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise UsageError(f"{where} must be a table")
    values = {}
    for key, value in given.items():
        if key not in parsers:
            import difflib

            close = difflib.get_close_matches(key.lower(), parsers, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(parsers)}"
            raise UsageError(f"{where} has an unknown setting, {key}", hint)
        try:
            values[key] = parsers[key](value)
        except UsageError as error:
            raise UsageError(f"{key} in {where}: {error.message}", error.hint) from None
    return values


def texts(value: object) -> tuple[str, ...]:
    found: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in found):
        raise UsageError(f"{value!r} is neither text nor a list of texts")
    return tuple(found)


def whole(least: int, most: int, value: Any) -> Any:
    number = convert(int, value)
    check_number("it", number, least, most)
    return number


def convert(kind: Any, value: Any) -> Any:
    """As people write it: one item for a list, a number for a name, and on a command line, text for anything."""
    for form in (value, [value], *([str(value)] if type(value) is int else ())):
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.to_builtins(msgspec.convert(form, kind, strict=False))
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"{str(value)[:60]!r} cannot be used: {error}") from None
