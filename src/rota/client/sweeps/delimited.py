"""Finding the separator, the header and the rows in a table's text."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from rota.client.sweeps.table_rows import NUMBER, Row, is_marked
from rota.errors import UsageError
from rota.model import input_limits
from rota.model.jobs import templates

_SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas"}
_SAMPLE_ROWS = 50
_SAMPLE_LENGTH = 1 << 20


class Table(NamedTuple):
    header: Row
    columns: list[str]  # an empty name stands for a column that must be empty too
    rows: list[Row]  # below the header, at most one more than the limit
    comments: list[Row]  # above it


class _Reading(NamedTuple):
    """What the first rows look like under one separator."""

    separator: str
    rows: list[Row]  # without comments
    header: int  # the rows before it are a title
    named: bool  # the header has a column that the command uses

    @property
    def width(self) -> int:
        return len(self.rows[self.header].cells)

    @property
    def even(self) -> bool:
        return all(len(row.cells) == self.width for row in self.rows[self.header :])


def read(text: str, separator: str | None, used: set[str], name: str) -> Table:
    if declared := re.match(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', text, re.IGNORECASE):  # Excel's way to say it
        text = text[declared.end() :]
        separator = separator or declared[1]
    reading = _choose(text, [separator] if separator else _SEPARATORS, used, name)
    # "a, b" on every line is a way of typing the separator, and no part of the values.
    spaced = all(cell[:1] in " " for row in reading.rows[reading.header :] for cell in row.cells[1:])
    found = rows(text, reading.separator, name, spaced)
    comments = []
    while (header := next(found)).line < reading.rows[reading.header].line:
        if is_marked(header.label):
            comments.append(header)
    return Table(header, _columns(header, name), list(islice(found, input_limits.MAX_ROWS + 1)), comments)


def count_named(text: str, separator: str | None, used: set[str]) -> int:
    """How many of these columns the table has."""
    readings = (_try(text, each, used, "") for each in ([separator] if separator else _SEPARATORS))
    return max((len(used & _names(r.rows[r.header])) for r in readings if r), default=0)


def rows(text: str, separator: str, name: str, spaced: bool = False, strict: bool = True) -> Iterator[Row]:
    """Those that are not empty."""
    line = 1  # on which the next row starts

    def lines() -> Iterator[str]:
        for number, each in enumerate(io.StringIO(text, newline=""), 1):
            is_prose = number == line and each.startswith(("# ", "##"))
            yield each.replace('"', "") if is_prose else each  # or its quote could swallow the next rows

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=spaced, strict=strict)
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
    if best.named and any(row.filled >= header.filled for row in best.rows[: best.header]):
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


def _names(row: Row) -> set[str]:
    return set(templates.column_names([cell.strip(' \t\xa0"') for cell in row.cells])) - {""}


def _has_number(row: Row) -> bool:
    return any(NUMBER.fullmatch(cell.strip(' \t\xa0"#')) for cell in row.cells)


def _try(text: str, separator: str, used: set[str], name: str) -> _Reading | None:
    found = list(islice(rows(text[:_SAMPLE_LENGTH], separator, name, strict=False), _SAMPLE_ROWS * 100))
    # A # that is a whole cell names a column of row numbers.
    plain = [row for row in found if not is_marked(row.label) or (row.label == "#" and row.filled > 1)]
    plain = plain[:_SAMPLE_ROWS]
    above = list(takewhile(lambda row: not plain or row.line < plain[0].line, found))
    named = next((index for index, row in enumerate(plain) if used & _names(row)), None)
    if named != 0 and (header := _marked_header(above, plain, used)):
        return _Reading(separator, [header, *plain], 0, named=bool(used & _names(header)))
    if named is not None:
        return _Reading(separator, plain, named, named=True)
    wide = next((index for index, row in enumerate(plain) if row.filled > 1), 0)
    if wide and _has_number(plain[wide]):  # a decimal comma in the only column
        wide = 0
    return _Reading(separator, plain, wide, named=False) if plain else None


def _marked_header(above: list[Row], plain: list[Row], used: set[str]) -> Row | None:
    """Among the rows that start with # above all others, one like `#SampleID<tab>site` or `# x,y`."""
    least = plain[0].filled if plain else 1
    wide = [row for row in above if row.filled >= least and not _has_number(row)]
    if named := next((row for row in wide if used & _names(row)), None):
        return named
    if any(used & _names(row) for row in plain):
        return None
    for row in wide:
        # An older header, commented out, shares names with the new one.
        if plain and (len(row.cells) != len(plain[0].cells) or _names(row) & _names(plain[0])):
            continue
        is_terse = " " not in row.label.lstrip("# ") and not any(cell.startswith(" ") for cell in row.cells)
        if (plain and _has_number(plain[0])) or (
            is_terse and (row.filled > 1 or re.match(r"#\w", row.label))
        ):
            return row
    return None


def _plainly_titled(reading: _Reading) -> bool:
    """A title is padded to the table's width, or set off by an empty row, or the table holds numbers."""
    title, header, *body = reading.rows[reading.header - 1 :]
    return len(title.cells) > 1 or header.line > title.line + 1 or any(map(_has_number, body))


def _columns(header: Row, name: str) -> list[str]:
    columns = [cell.strip() for cell in header.cells]
    where = f"{name}, line {header.line}"
    input_limits.check_count(f"columns in {name}", len(columns), input_limits.MAX_COLUMNS)
    if all(NUMBER.fullmatch(column) for column in columns if column):
        raise UsageError(
            f"{where}: these are numbers, not the names of columns", "add a header, or use --each"
        )
    check_names(columns, where)
    return columns


def check_names(columns: list[str], where: str) -> None:
    seen: set[str] = set()
    for column in filter(None, columns):
        if (variable := templates.variable_name(column).casefold()) in seen:
            raise UsageError(f"{where}: the column {column!r} has the name of an earlier one", "rename one")
        seen.add(variable)


def values(row: Row, columns: list[str], name: str) -> list[str]:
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
