"""Reading a table of settings strictly: an unknown key is named, with the one that was probably meant."""

from collections.abc import Callable, Mapping
from typing import Any

from rota.errors import UsageError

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
