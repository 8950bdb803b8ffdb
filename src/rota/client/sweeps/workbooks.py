"""A spreadsheet's sheets as comma-separated text, so that they are read like any other table.

calamine reads the file in a child process with a memory limit. It sets aside memory for every cell up to the
furthest one, and aborts its process if there is none.
"""

import contextlib
import csv
import io
import re
import resource
import subprocess
import sys
import zipfile
from datetime import timedelta
from typing import Any

import msgspec

from rota.client.sweeps.table_rows import UNCOMPUTED
from rota.errors import UsageError
from rota.host.launch import python_command
from rota.model import input_limits
from rota.model.units import format_size

_MEMORY_BYTES = 2 << 30
_MAX_UNPACKED_BYTES = 512 << 20
_TOO_LARGE = "copy the table to a new workbook, or save it as CSV"

# calamine gives nothing, or 0, for an error and for a formula without a result, so these make text of them.
_AS_TEXT = [
    (re.compile(rb'(<c [^<>]*)t="e"'), rb'\1t="str"'),
    (
        re.compile(rb'<c (r="\w+")(?![^<>]*t="str")[^<>]*><f\b[^<]*(?:</f>)?(?:<v ?/>|<v></v>)?</c>'),
        rb'<c \1 t="str"><v>%s</v></c>' % UNCOMPUTED.encode(),
    ),
    (
        re.compile(
            rb'<table:table-cell( table:number-columns-repeated="\d+")?[^<>]*calcext:value-type="error"[^<>/]*>'
        ),
        rb'<table:table-cell\1 office:value-type="string">',
    ),
]
# What a sheet shows, and calamine does not tell.
_UNSEEN = {
    "zeros that only a cell's format puts before a number are lost; store such values as text": re.compile(
        rb'formatCode="00+"|<number:number [^<>]*min-integer-digits="[2-9]'
    ),
    "a merged cell gives its value only to its first row": re.compile(rb'number-rows-spanned="(?!1")'),
}


class Workbook(msgspec.Struct, frozen=True):
    sheets: dict[str, str]  # those that hold anything
    hidden: list[str]
    notes: list[str]


def read(data: bytes, name: str) -> Workbook:
    done = subprocess.run(python_command(__name__), input=data, capture_output=True, check=False)
    if done.returncode:
        problem = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if done.returncode < 0 or problem == "MemoryError":
            problem = f"its cells reach too far to be read in {format_size(_MEMORY_BYTES)} of memory"
        raise UsageError(f"{name} cannot be read as a spreadsheet: {problem[:200]}", _TOO_LARGE)
    return msgspec.msgpack.decode(done.stdout, type=Workbook)


def main() -> None:
    import python_calamine as calamine

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # a lower limit is in force, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    try:
        data, notes = _prepared(sys.stdin.buffer.read())
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        about = [each for each in book.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
        texts = {each.name: _text(book.get_sheet_by_name(each.name)) for each in about}
    except (calamine.CalamineError, zipfile.BadZipFile, UsageError) as error:
        sys.exit(str(error))
    sheets = {name: text for name, text in texts.items() if text.strip(',"\r\n ')}
    hidden = [each.name for each in about if each.visible != calamine.SheetVisibleEnum.Visible]
    sys.stdout.buffer.write(msgspec.msgpack.encode(Workbook(sheets, hidden, notes)))


def _prepared(data: bytes) -> tuple[bytes, list[str]]:
    if not data.startswith(b"PK"):
        return data, []
    copy = io.BytesIO()
    notes = set[str]()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(copy, "w") as target:
        if sum(part.file_size for part in source.infolist()) > _MAX_UNPACKED_BYTES:
            raise UsageError(f"unpacked, it is larger than the limit of {format_size(_MAX_UNPACKED_BYTES)}")
        for part in source.infolist():
            content = source.read(part)
            if part.filename.endswith(".xml"):
                notes.update(note for note, sign in _UNSEEN.items() if sign.search(content))
                if any(sign in content for sign in (b't="e"', b"<f", b'"error"')):
                    for pattern, replacement in _AS_TEXT:
                        content = pattern.sub(replacement, content)
            target.writestr(part.filename, content)
    return copy.getvalue(), sorted(notes)


def _text(sheet: Any) -> str:
    if not sheet.end:
        return ""
    input_limits.check_count(f"columns in sheet {sheet.name}", sheet.end[1] + 1, input_limits.MAX_COLUMNS)
    rows = sheet.to_python(skip_empty_area=False)  # so that a line's number is its row's
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        if left == right <= sheet.end[1]:
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    size = 0
    for row in rows:
        cells = list(map(_cell, row))
        if (size := size + sum(map(len, cells)) + len(cells)) > input_limits.MAX_SWEEP_BYTES:
            limit = format_size(input_limits.MAX_SWEEP_BYTES)
            raise UsageError(f"sheet {sheet.name} holds more than the limit of {limit}")
        writer.writerow(cells)
    return text.getvalue()


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        # Every number is a float there, and has 15 digits: 3 is not 3.0, nor 0.1 + 0.2 anything but 0.3.
        return str(int(value)) if value.is_integer() and abs(value) <= 2**53 else f"{value:.15g}"
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        sign = "-" if value.days < 0 else ""
        return f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)
