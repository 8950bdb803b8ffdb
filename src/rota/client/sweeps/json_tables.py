"""Reading a table of parameters from JSON, and telling it and YAML from delimited text."""

import json
import re
from typing import Any

from rota.errors import UsageError
from rota.model import input_limits

_HINT = 'write a list of objects, like [{"rate": 0.1}, {"rate": 0.2}]'
_START_OF_JSON = re.compile(r"""\s*(?:\[\s*\{|\{\s*["'])""")
_START_OF_YAML = re.compile(
    r"""(?: \s* \#[^\n]*\n )* \s* (?:
        --- \s*\n | %YAML | -[ ]+ (?: \{ | [\w"'.-]+ : \s )            # a document, or a list of mappings
      | [\w.-]+ : [ ]* (?: \[ | \r?\n [ ]* - [ ] | \r?\n [ ]+ [\w.-]+ : \s )  # a name above a list or a mapping
      | (?: [\w.-]+ : [ ] [^\n,;\t]* (?: \n | \Z ) \s* ){2,} \Z           # nothing but names with values
    )""",
    re.VERBOSE,
)
_NOT_BLANK = re.compile(r"\S")
_OTHER_FORMATS = {".yaml": "YAML", ".yml": "YAML", ".toml": "TOML"}


class _Number(str):
    """As it was typed: 1e-3 does not become 0.001."""


def is_json(path: str, text: str) -> bool:
    return path.lower().endswith((".json", ".jsonl")) or bool(_START_OF_JSON.match(text))


def refuse_other_formats(path: str, text: str, name: str) -> None:
    found = _OTHER_FORMATS.get("." + path.lower().rpartition(".")[2])
    if found or _START_OF_YAML.match(text[:2_000]):
        raise UsageError(
            f"{name} is {found or 'YAML'}, which --params does not read",
            "save it as JSON or CSV; for every combination of some values, use --grid",
        )


def read(text: str, name: str) -> tuple[list[str], list[list[str]]]:
    """A list of objects, or objects one after another."""
    try:
        values = _values(text, name)
        items = values[0] if len(values) == 1 and isinstance(values[0], list) else values
        if not items:
            raise UsageError(f"{name} has no rows, so there would be no tasks")
        if len(values) == 1 and isinstance(values[0], dict) and list in map(type, values[0].values()):
            hint = f"{_HINT}; for every combination of some values, use --grid"
            raise UsageError(f"{name} is one object with lists in it, and no list of tasks", hint)
        input_limits.check_count(f"rows in {name}", len(items), input_limits.MAX_ROWS)
        for number, item in enumerate(items, 1):
            _check_item(item, items[0], f"{name}, item {number}")
        columns = list(items[0])
        return columns, [[_cell(item[column]) for column in columns] for item in items]
    except RecursionError:
        raise UsageError(f"{name} is nested too deeply", _HINT) from None


def _values(text: str, name: str) -> list[Any]:
    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            seen = set[str]()
            twice = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
            raise UsageError(f"{name} has an object that gives {twice[:40]!r} twice")
        return found

    decoder = json.JSONDecoder(
        object_pairs_hook=as_object, parse_float=_Number, parse_int=_Number, parse_constant=_Number
    )
    values = []
    start = 0
    while following := _NOT_BLANK.search(text, start):
        try:
            value, start = decoder.raw_decode(text, following.start())
        except json.JSONDecodeError as error:
            raise UsageError(f"{name}, line {error.lineno}: this is not JSON: {error.msg}", _HINT) from None
        values.append(value)
    return values


def _check_item(item: object, first: dict[str, Any], where: str) -> None:
    if not isinstance(item, dict) or not item:
        raise UsageError(f"{where}: this is no object with values", _HINT)
    if odd := item.keys() ^ first.keys():
        name = min(odd)
        has = f"has {name[:40]!r}, which the first lacks" if name in item else f"lacks {name[:40]!r}"
        raise UsageError(f"{where}: it {has}", "give every object the same names; null is an empty value")


def _cell(value: Any) -> str:
    return "" if value is None else str(value) if isinstance(value, str) else _as_json(value)


def _as_json(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(key)}: {_as_json(each)}" for key, each in value.items()) + "}"
    return str(value) if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)
