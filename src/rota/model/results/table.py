"""A job's results as a table, with a row for each task.

The server gives rows, in which parameters and reported values are apart, and the columns that all rows have between
them. A command's parameters stay as they were typed, and the column says whether they are numbers.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum

from msgspec import Struct

from rota.errors import UsageError
from rota.model.jobs.job import State
from rota.model.text import listed

Scalar = bool | int | float | str | None
NOT_FINITE = ("NaN", "Infinity", "-Infinity")  # JSON has no such numbers, so they travel as these texts

# Not 007, which is a name.
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]{0,17})(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?")
_DECIMAL_COMMA = re.compile(r"-?(?:0,[0-9]+|[0-9]+,(?![0-9]{3}$)[0-9]+)")
_DIGITS = re.compile(r"[0-9]+")
_STARTS_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


class ResultRow(Struct, omit_defaults=True, gc=False):
    task: int
    state: State
    parameters: dict[str, Scalar] = {}
    reported: dict[str, Scalar] = {}
    function: str | None = None  # of a call
    elapsed_s: float | None = None
    peak_memory_bytes: int | None = None
    error: str | None = None


class ResultPage(Struct, frozen=True):
    rows: list[ResultRow]
    cursor: int | None  # None after the last page


class Source(StrEnum):
    TASK = "task"  # a field of the row itself
    PARAMETER = "parameters"
    REPORTED = "reported"


class Column(Struct, frozen=True):
    name: str  # its key, unless an earlier column has that
    source: Source
    key: str
    is_number: bool


class Columns(Struct, frozen=True):
    columns: list[Column]
    is_cut: bool = False  # tasks have more names than a table may have columns


def arranged(
    parameters: Mapping[str, bool], reported: Mapping[str, bool], *, has_functions: bool
) -> list[Column]:
    """Each name comes with whether its values are numbers."""
    leading = {"task": True, "state": False} | ({"function": False} if has_functions else {})
    trailing = {"elapsed_s": True, "peak_memory_bytes": True, "error": False}
    taken = {*leading, *trailing}
    columns = [Column(name, Source.TASK, name, is_number) for name, is_number in leading.items()]
    for source, prefix, keys in (
        (Source.PARAMETER, "param.", parameters),
        (Source.REPORTED, "result.", reported),
    ):
        for key, is_number in keys.items():
            name = key
            while name in taken:
                name = prefix + name
            taken.add(name)
            columns.append(Column(name, source, key, is_number))
    return columns + [Column(name, Source.TASK, name, is_number) for name, is_number in trailing.items()]


def cells(row: ResultRow, columns: Sequence[Column]) -> list[Scalar]:
    return [
        getattr(row, column.key)
        if column.source is Source.TASK
        else getattr(row, column.source).get(column.key)
        for column in columns
    ]


def as_object(values: Sequence[Scalar], columns: Sequence[Column], *, for_json: bool) -> dict[str, Scalar]:
    found = {}
    for column, value in zip(columns, values, strict=True):
        if column.is_number and type(value) is str and not (for_json and value in NOT_FINITE):
            number = number_in(value)
            value = value if number is None and value else number
        found[column.name] = value
    return found


def number_in(text: str) -> int | float | None:
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return float(text) if text in NOT_FINITE else None


class Order:
    """Numbers come before text, and text is sorted by the numbers in it. Missing values are always last."""

    def __init__(self, asked: str, columns: Sequence[Column]) -> None:
        names = [column.name for column in columns]
        self.is_descending = asked.startswith("-") and asked not in names
        name = asked.removeprefix("-") if self.is_descending else asked
        alike = [each for each in names if each.casefold() == name.strip().casefold()]
        if name not in names and len(alike) != 1:
            raise UsageError(f"there is no column {name[:40]!r}", f"there are {listed(names, most=30)}")
        self._index = names.index(name if name in names else alike[0])

    def key(self, values: Sequence[Scalar]) -> tuple[int, float | str]:
        """For a sort with `reverse=is_descending`."""
        value = values[self._index]
        direction = -1 if self.is_descending else 1
        if value is None or value == "":
            return 3 * direction, 0
        if not isinstance(value, str):
            return 0, value
        if value == "NaN":
            return 2 * direction, 0
        number = number_in(value.replace(",", ".") if _DECIMAL_COMMA.fullmatch(value) else value)
        if number is not None:
            return 0, number
        return direction, _DIGITS.sub(lambda digits: digits[0].zfill(20), value.casefold())


def as_csv(rows: Iterable[Sequence[Scalar]]) -> str:
    """A text that a spreadsheet would take for a formula gets an apostrophe before it."""
    import csv
    import io

    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{value}" if type(value) is str and _is_formula(value) else value for value in row] for row in rows
    )
    return text.getvalue()


def _is_formula(text: str) -> bool:
    return bool(_STARTS_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def describe(values: Mapping[str, Scalar], separator: str = " ") -> str:
    return separator.join(f"{name}={value}" for name, value in values.items())
