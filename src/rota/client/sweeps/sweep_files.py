"""Reading the files behind --each and --params: text or a workbook, and which sheet or section of it."""

import io
import os
import re
import sys
from itertools import islice
from typing import NamedTuple

from rota.client.notices import tell
from rota.client.sweeps import delimited, json_tables, table_rows
from rota.client.sweeps.table_rows import Row
from rota.errors import UsageError
from rota.model import input_limits
from rota.model.jobs import templates
from rota.model.units import counted, format_size

_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # of .xlsx and .ods, and of .xls
_HEADING = r'(?:\A|(?<=[\r\n]))[ ,;\t]*"?\[([\w -]{1,100})\][" ,;\t]*(?=[\r\n]|\Z)'
_SAMPLES = ("data", "bclconvert_data")  # where Illumina's sheets list them, in versions 1 and 2
_PROSE = r"read[ _-]?me|notes?|instructions|about|legend"  # the titles of sheets that explain the others
_SHOWN = 5
_MAX_SECTIONS = 100


class _Part(NamedTuple):
    """A whole text, a sheet or a section."""

    title: str
    text: str
    separator: str | None = None  # if it is known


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


def read_lines(source: str) -> list[list[str]]:
    path, wanted = _locate(source)
    name = _name(path)
    part = _choose(_read_parts(path, wanted), wanted, set(), name)
    if part.separator:
        rows = list(islice(delimited.rows(part.text, part.separator, name), input_limits.MAX_ROWS + 1))
        if wide := next((row for row in rows if row.filled > 1), None):
            raise UsageError(f"{name}, line {wide.line}: --each takes one column", "use --params for a table")
        _check_computed(rows, name)
        rows = [Row(row.line, [row.label]) for row in rows]
    else:
        lines = enumerate(io.StringIO(part.text, newline=None), 1)
        filled = (Row(number, [_trimmed(line)]) for number, line in lines if line.strip())
        rows = list(islice(filled, input_limits.MAX_ROWS + 1))
    _check_count(rows, name)
    comments = [row for row in table_rows.comments(rows) if not os.path.lexists(row.cells[0])]
    rows = _without(rows, comments, "comment", name)
    return _tasks([row.cells for row in _without_totals(rows, name)], name)


def read_table(source: str, used: set[str]) -> tuple[list[str], list[list[str]]]:
    """The columns and rows. `used` holds the names that the command asks for, which help to find the header."""
    path, wanted = _locate(source)
    name = _name(path)
    used = used - {""}
    parts = _read_parts(path, wanted)
    if len(parts) == 1 and not parts[0].separator:
        json_tables.refuse_other_formats(path, parts[0].text, name)
        if json_tables.is_json(path, parts[0].text):
            columns, values = json_tables.read(parts[0].text, name)
            delimited.check_names(columns, name)
            return columns, values
    if sheets := [part for part in parts if _is_called(part, wanted)]:
        parts = sheets
        wanted = None
    part = _choose([section for each in parts for section in _sections(each, wanted)], wanted, used, name)
    table = delimited.read(part.text, part.separator, used, name)
    _check_count(table.rows, name)
    rows = _task_rows(table, name)
    values = [delimited.values(row, table.columns, name) for row in rows]
    columns = [column for column in table.columns if column]
    if part.separator:
        _check_computed(rows, name)
    for index in sorted({at for word, at in templates.column_names(columns).items() if word in used}):
        _check_column(columns[index], [each[index] for each in values], rows, name)
    return columns, _tasks(values, name)


def _name(path: str) -> str:
    return "standard input" if path == "-" else path


def _locate(source: str) -> tuple[str, str | None]:
    """FILE:PART names a sheet or a section."""
    path, colon, part = source.rpartition(":")
    return (path, part) if colon and not os.path.exists(source) and os.path.exists(path) else (source, None)


def _read_parts(path: str, wanted: str | None) -> list[_Part]:
    data = read_bytes(path, input_limits.MAX_SWEEP_BYTES)
    name = _name(path)
    if not data.startswith(_WORKBOOK_STARTS):
        return [_Part("", _decoded(data, name))]
    from rota.client.sweeps import workbooks

    book = workbooks.read(data, name)
    for note in book.notes:
        tell(f"{name}: {note}")
    parts = [_Part(title, text, ",") for title, text in book.sheets.items()]
    return [part for part in parts if part.title not in book.hidden or _is_called(part, wanted)]


def _decoded(data: bytes, name: str) -> str:
    hint = 'save it as "CSV UTF-8", or as UTF-8 text'
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}, line {line}: this is not UTF-8 text", hint) from None
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise UsageError(f"{name}, line {line}: a NUL character, so this is not UTF-8 text", hint)
    return text


def _sections(whole: _Part, wanted: str | None) -> list[_Part]:
    """The tables in a sample sheet, which has headings like [Header] and [Data]. Any other text is one table."""
    text = whole.text
    headings = list(islice(re.finditer(_HEADING, text), _MAX_SECTIONS)) if "[" in text else []
    if not any(re.fullmatch(r"header|(\w+_)?data", heading[1], re.IGNORECASE) for heading in headings):
        return [whole]
    sections = []
    for heading, end in zip(headings, [*(each.start() for each in headings[1:]), len(text)], strict=True):
        above = len(re.findall(r"\r\n?|\n", text[: heading.end()]))
        body = text[heading.end() : end]
        if body.strip(' ,;\t"\r\n'):  # empty lines before it keep the lines' numbers
            sections.append(_Part(heading[1], "\r\n" * above + body, whole.separator))
    return [each for each in sections if each.title.lower().endswith("data") or _is_called(each, wanted)]


def _is_called(part: _Part, wanted: str | None) -> bool:
    return wanted is not None and part.title.strip().casefold() == wanted.strip("[] ").casefold()


def _choose(parts: list[_Part], wanted: str | None, used: set[str], name: str) -> _Part:
    """The one that was asked for, or else the one that has most of the command's columns."""
    titles = ", ".join(part.title for part in parts[:20])
    if wanted is not None:
        if called := next((part for part in parts if _is_called(part, wanted)), None):
            return called
        raise UsageError(f"{name} has no sheet or section {wanted} with rows", titles and f"it has {titles}")
    if not parts:
        raise UsageError(f"{name} has no rows, so there would be no tasks")
    if len(parts) == 1:
        return parts[0]
    scores = [delimited.count_named(part.text, part.separator, used) for part in parts]
    best = [part for part, score in zip(parts, scores, strict=True) if score == max(scores)]
    best = [part for part in best if part.title.lower() in _SAMPLES] or best
    best = [part for part in best if not re.fullmatch(_PROSE, part.title, re.IGNORECASE)] or best
    if len(best) > 1:
        raise UsageError(f"{name} has several tables: {titles}", f"choose one, like '{name}:{best[0].title}'")
    tell(f"{name}: the tasks come from {best[0].title}, one of {titles}")
    return best[0]


def _task_rows(table: delimited.Table, name: str) -> list[Row]:
    first = next(index for index, column in enumerate(table.columns) if column)
    comments = table.comments + table_rows.comments(table.rows, first, table.columns[first])
    rows = _without(table.rows, comments, "comment", name)
    rows = _without(rows, [row for row in rows if row.cells == table.header.cells], "repeated header", name)
    if rows and table_rows.gives_units(rows[0], rows[1:], first):
        rows = _without(rows, rows[:1], "units", name)
    rows = _without_totals(rows, name)
    if (
        len(rows) > 1 and rows[-1].filled == 1 and all(row.filled > 1 for row in rows[:-1])
    ):  # as a footnote has
        _tell_doubt(rows[-1], name)
    return rows


def _tell_doubt(last: Row, name: str) -> None:
    tell(
        f"{name}, line {last.line}: the last row, {last.label[:40]}, becomes a task; put a # before it if it is none"
    )


def _trimmed(line: str) -> str:
    """Spaces around a value are slips of the hand, unless they are part of a file's name."""
    line = line.removesuffix("\n")
    return line if line == line.strip() or os.path.lexists(line) else line.strip()


def _without(rows: list[Row], skipped: list[Row], kind: str, name: str) -> list[Row]:
    if not skipped:
        return rows
    shown = ", ".join(str(row.line) for row in skipped[:_SHOWN])
    if len(skipped) > _SHOWN:
        shown += ", ..."
    noun = "lines" if len(skipped) > 1 else "line"
    tell(f"{name}: skipped {counted(len(skipped), f'{kind} row')} ({noun} {shown})")
    lines = {row.line for row in skipped}
    return [row for row in rows if row.line not in lines]


def _without_totals(rows: list[Row], name: str) -> list[Row]:
    if len(rows) < 2 or not table_rows.is_named_total(last := rows[-1]):
        return rows
    where = f"{name}, line {last.line}"
    if table_rows.sums_up(last, rows[:-1]):
        tell(
            f"{where}: skipped the last row, {last.label}, which sums up the others; move it up if it is a task"
        )
        return rows[:-1]
    _tell_doubt(last, name)
    return rows


def _check_computed(rows: list[Row], name: str) -> None:
    if row := next((row for row in rows if table_rows.UNCOMPUTED in row.cells), None):
        raise UsageError(
            f"{name}, line {row.line}: a formula was saved without its result",
            "open the file in a spreadsheet program, and save it again",
        )


def _check_column(column: str, values: list[str], rows: list[Row], name: str) -> None:
    """For one that the command uses."""
    errors = table_rows.SHEET_ERRORS - {"#N/A"}  # which many programs take for a missing value
    padded = None
    for value, row in zip(values, rows, strict=True):
        if value in errors:
            raise UsageError(
                f"{name}, line {row.line}: {column} is {value}", "mend the formula that gives it"
            )
        if padded is None and value != value.strip():
            padded = (
                f"{name}, line {row.line}: {column} is {value[:40]!r}, and its task gets those spaces too"
            )
    if padded:
        tell(padded)


def _check_count(rows: list[Row], name: str) -> None:
    if len(rows) > input_limits.MAX_ROWS:
        raise UsageError(f"{name} has more rows than the limit of {input_limits.MAX_ROWS:,}")


def _tasks(rows: list[list[str]], name: str) -> list[list[str]]:
    if not rows:
        raise UsageError(f"{name} has no rows, so there would be no tasks")
    return rows
