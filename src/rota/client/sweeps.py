"""Reading the files behind --each and --params."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from rota.errors import UsageError
from rota.model import limits, templates
from rota.model.units import format_size

_SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas"}
_SAMPLE_ROWS = 50
_NUMBER = re.compile(r"[-+]?[0-9.,]*[0-9](?:[eE][-+]?[0-9]+)?")


class Row(NamedTuple):
    line: int
    cells: list[str]


class _Reading(NamedTuple):
    """What the first rows look like under one separator."""

    separator: str
    rows: list[Row]
    header: int  # the rows before it are a title
    named: bool  # the header has a column that the command uses

    @property
    def width(self) -> int:
        return len(self.rows[self.header].cells)

    @property
    def even(self) -> bool:
        return all(len(row.cells) == self.width for row in self.rows[self.header :])


def read_bytes(path: str, most_bytes: int) -> bytes:
    """The file, or standard input for `-`."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > most_bytes:
        raise UsageError(f"{_name(path)} is larger than the limit of {format_size(most_bytes)}")
    return data


def read_lines(path: str) -> list[list[str]]:
    lines = (line.removesuffix("\n") for line in io.StringIO(_read_text(path), newline=None))
    rows = [[line] for line in islice(filter(str.strip, lines), limits.MAX_ROWS + 1)]
    return _counted(rows, path)


def read_table(path: str, used: set[str]) -> tuple[list[str], list[list[str]]]:
    """The columns and rows. `used` holds the names that the command asks for, which help to find the header."""
    text, name = _read_text(path), _name(path)
    if declared := re.match(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', text, re.IGNORECASE):  # Excel's way to say it
        text = text[declared.end() :]
    reading = _choose(text, [declared[1]] if declared else list(_SEPARATORS), used - {""}, name)
    # "a, b" on every line is a way of typing the separator, and no part of the values.
    spaced = all(cell[:1] in " " for row in reading.rows[reading.header :] for cell in row.cells[1:])
    rows = islice(_rows(text, reading.separator, name, spaced), reading.header, None)
    header = next(rows)
    columns = _columns(header, name)
    table = [_values(row, columns, name) for row in islice(rows, limits.MAX_ROWS + 1)]
    return [column for column in columns if column], _counted(table, path)


def _name(path: str) -> str:
    return "standard input" if path == "-" else path


def _read_text(path: str) -> str:
    data, hint = read_bytes(path, limits.MAX_SWEEP_BYTES), 'save it as "CSV UTF-8", or as UTF-8 text'
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{_name(path)}, line {line}: this is not UTF-8 text", hint) from None
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise UsageError(f"{_name(path)}, line {line}: a NUL character, so this is not UTF-8 text", hint)
    return text


def _counted(rows: list[list[str]], path: str) -> list[list[str]]:
    if not rows:
        raise UsageError(f"{_name(path)} has no rows, so there would be no tasks")
    if len(rows) > limits.MAX_ROWS:
        raise UsageError(f"{_name(path)} has more rows than the limit of {limits.MAX_ROWS:,}")
    return rows


def _rows(text: str, separator: str, name: str, spaced: bool = False, strict: bool = True) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=spaced, strict=strict
    )
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        hint = 'a quoted value ends with a quote, and a quote inside it is written ""'
        raise UsageError(f"{name}, line {line}: {error}", hint) from None


def _choose(text: str, separators: Iterable[str], used: set[str], name: str) -> _Reading:
    readings = [reading for separator in separators if (reading := _try(text, separator, used, name))]
    if not readings:
        raise UsageError(f"{name} is empty", "its first row names the columns, and each later row is a task")

    def rank(reading: _Reading) -> tuple[bool, bool, bool, int]:
        return reading.named, reading.width > 1, reading.even, -reading.header

    best = max(readings, key=rank)
    header = best.rows[best.header]
    rivals = [r for r in readings if rank(r) == rank(best) and r.rows[r.header].cells != header.cells]
    if rivals and best.width > 1 and best.separator != "\t":
        raise UsageError(
            f"{name}, line {header.line}: both {_SEPARATORS[best.separator]} and "
            f"{_SEPARATORS[rivals[0].separator]} could separate the columns",
            f"add a first line that reads sep={best.separator}",
        )
    if best.named and any(_filled(row) >= _filled(header) for row in best.rows[: best.header]):
        raise UsageError(
            f"{name}: the header could be line {best.rows[0].line}, or line {header.line}, which the command names",
            "remove what stands above the header, or change the {name} in the command",
        )
    if best.header and not best.named and not _plainly_titled(best):
        raise UsageError(
            f"{name}, line {best.rows[0].line}: this could be a title, or the name of the only column",
            "remove a title, or put each value of a single column in quotes",
        )
    return best


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _try(text: str, separator: str, used: set[str], name: str) -> _Reading | None:
    rows = list(islice(_rows(text[: 1 << 20], separator, name, strict=False), _SAMPLE_ROWS))
    filled = [[cell.strip(' \t\xa0"').casefold() for cell in row.cells if cell.strip()] for row in rows]
    for index, cells in enumerate(filled):
        if used.intersection(cells):
            return _Reading(separator, rows, index, named=True)
    wide = next((index for index, cells in enumerate(filled) if len(cells) > 1), 0)
    if wide and any(map(_NUMBER.fullmatch, filled[wide])):  # a decimal comma in the only column
        wide = 0
    return _Reading(separator, rows, wide, named=False) if rows else None


def _plainly_titled(reading: _Reading) -> bool:
    """A title is padded to the table's width, or set off by an empty row, or the table holds numbers."""
    title, header, *body = reading.rows[reading.header - 1 :]
    numbers = any(_NUMBER.fullmatch(cell.strip()) for row in body for cell in row.cells)
    return len(title.cells) > 1 or header.line > title.line + 1 or numbers


def _columns(header: Row, name: str) -> list[str]:
    """The header's names; an empty one stands for a column that must be empty too."""
    columns, where = [cell.strip() for cell in header.cells], f"{name}, line {header.line}"
    limits.check_count(f"columns in {name}", len(columns), limits.MAX_COLUMNS)
    if all(_NUMBER.fullmatch(column) for column in columns if column):
        raise UsageError(
            f"{where}: these are numbers, not the names of columns", "add a header, or use --each"
        )
    seen: set[str] = set()
    for column in filter(None, columns):
        if (variable := templates.variable_name(column).casefold()) in seen:
            raise UsageError(f"{where}: the column {column!r} has the name of an earlier one", "rename one")
        seen.add(variable)
    return columns


def _values(row: Row, columns: list[str], name: str) -> list[str]:
    cells = row.cells
    if len(cells) == len(columns) and all(columns):
        return cells
    if any(columns[len(cells) :]) or any(map(str.strip, cells[len(columns) :])):
        hint = "put a value that holds the separator in quotes" if len(cells) > len(columns) else None
        counts = f"{len(cells)} here, and {len(columns)} in the header"
        raise UsageError(f"{name}, line {row.line}: the number of values differs: {counts}", hint)
    for index, (column, cell) in enumerate(zip(columns, cells, strict=False), 1):
        if not column and cell.strip():
            raise UsageError(
                f"{name}, line {row.line}: column {index} has a value, but no name in the header"
            )
    return [cell for column, cell in zip(columns, cells, strict=False) if column]
