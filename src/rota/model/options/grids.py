"""The value of --grid: names, each with the values that it takes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from rota.errors import UsageError
from rota.model.input_limits import MAX_GRID_VALUES, check_count
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.task_spec import Axis

Grid = Mapping[str, Iterable[object]] | str | Iterable[str]  # text is like "lr=0.1,0.01"

_HINT = "write it like lr=0.1,0.01 or seed=1..20"
_NUMBERS = re.compile(r"([0-9]{1,15})(?:\.\.([0-9]{1,15})(?::[0-9]{1,15})?)?")


def parse(grid: Grid) -> tuple[Axis, ...]:
    if isinstance(grid, Mapping):
        return tuple(_of_values(str(name), values) for name, values in grid.items())
    given: Iterable[object] = [grid] if isinstance(grid, str) else grid
    return tuple(each if isinstance(each, Axis) else _of_text(each) for each in given)


def merged(earlier: Grid, later: Grid) -> tuple[Axis, ...]:
    axes = parse(later)
    names = {axis.name.casefold() for axis in axes}
    return (*(axis for axis in parse(earlier) if axis.name.casefold() not in names), *axes)


def show(grid: Sequence[Axis]) -> list[str]:
    return [
        f"{axis.name}={(axis.numbers or '').replace('-', '..') or ','.join(axis.values)}" for axis in grid
    ]


def _of_values(name: str, values: Iterable[object]) -> Axis:
    if isinstance(values, range) and values and values.start >= 0 and values.step > 0:
        return Axis(name, numbers=f"{values[0]}-{values[-1]}:{values.step}".removesuffix(":1"))
    if isinstance(values, str | bytes | Mapping | set | frozenset) or not isinstance(values, Iterable):
        raise UsageError(f"the values of {name[:40]} are no list", 'write it like {"lr": [0.1, 0.01]}')
    return _listing(name, [str(value) for value in islice(values, MAX_GRID_VALUES + 1)])


def _of_text(text: object) -> Axis:
    import csv

    name, equals, listed = str(text).partition("=")
    name = name.strip()
    if not equals:
        raise UsageError(f"{name[:40]!r} gives no values", _HINT)
    try:
        [cells] = csv.reader([listed], skipinitialspace=True, strict=True)
    except csv.Error as error:
        raise UsageError(
            f"the values of {name[:40]}: {error}", 'put one that has a comma in "quotes"'
        ) from None
    values = [cell.strip() for cell in cells]
    if '"' not in listed:
        _refuse_slips(name, values)
        if ".." in listed and all(map(_NUMBERS.fullmatch, values)):
            numbers = ",".join(values).replace("..", "-")
            Numbering(numbers)
            return Axis(name, numbers=numbers)
    return _listing(name, values)


def _refuse_slips(name: str, values: list[str]) -> None:
    """Each would run as it stands, and be noticed only in the results."""
    in_quotes = "if it is meant so, put it in quotes, like '{}=\"{}\"'".format
    if "" in values:
        raise UsageError(f"{name[:40]} has an empty value", in_quotes(name[:40], ""))
    if len(values) == 1 and (span := re.fullmatch(r"([0-9]{1,15})-([0-9]{1,15})", values[0])):
        hint = f"write a range as {name[:40]}={span[1]}..{span[2]}; {in_quotes(name[:40], values[0])}"
        raise UsageError(f"{values[0]} could be a range or one value", hint)
    for value in values:
        if re.fullmatch(r"[-0-9.e]+\.\.[-0-9.e:]+", value[:100]) and not all(map(_NUMBERS.fullmatch, values)):
            raise UsageError(
                f"{value[:40]} is no range",
                "a range has whole numbers from 0, like 1..20; list others, like 0,0.25,0.5",
            )
        if re.match(r"[^\s=]*\s+\w+=", value[:100]) or (re.match(r"\w+=", value) and "=" not in values[0]):
            hint = f"give each name a --grid of its own; {in_quotes(name[:40], value[:40])}"
            raise UsageError(f"{value[:40]!r} seems to begin another name", hint)
    joined = ",".join(values)
    if len(values) > 1 and joined[0] + joined[-1] in ("[]", "()", "{}"):
        hint = f'leave the brackets out, or put each value that has a comma in "quotes"; {_HINT}'
        raise UsageError(f"the values of {name[:40]} stand in brackets", hint)


def _listing(name: str, values: list[str]) -> Axis:
    if not values:
        raise UsageError(f"{name[:40]} has no values, so there would be no tasks", _HINT)
    check_count(f"values of {name[:40]}", len(values), MAX_GRID_VALUES)
    return Axis(name, tuple(values))
