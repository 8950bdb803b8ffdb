"""Telling the header of a new file from its rows. Each task in a copy finds the file new, so each writes the header.

A line is left out only if its task has checked whether the file is new, and it has words above numbers.
Any other first line that such tasks repeat may be either, and their versions are not merged.
"""

import codecs
import os
import re
from typing import IO

from rota.model.files.snapshots import Append

MOST_BYTES, MOST_LINES = 4_096, 5
_SEPARATOR = re.compile(rb"[,;\t]")
_NUMBER, _DIGIT = re.compile(rb'\s*"?[-+.]*\d'), re.compile(rb"\d")
_NO_NUMBER = (b"na", b"n/a", b"nan", b"none", b"null", b"inf", b"-inf", b"-")


def is_table(path: str) -> bool:
    return path.lower().endswith((".csv", ".tsv", ".jsonl"))


def first_lines(file: IO[bytes]) -> list[bytes]:
    *lines, _ = os.pread(file.fileno(), MOST_BYTES, 0).split(b"\n", MOST_LINES)
    return [line + b"\n" for line in lines]


def byte_order_mark(lines: list[bytes]) -> bytes:
    """Python writes one only to an empty file."""
    return codecs.BOM_UTF8 if lines and lines[0].startswith(codecs.BOM_UTF8) else b""


def after_check(path: str, lines: list[bytes]) -> Append:
    if len(lines) > 1 and _is_header(lines[0], lines[1], is_table=is_table(path)):
        return Append(0, lines[0])
    if path.endswith(".log"):  # runs tend to begin alike, and nothing is computed from it
        return Append(0, byte_order_mark(lines))
    wordy = (line for line in lines[1:] if line.strip() and not _DIGIT.search(line))
    return Append(0, byte_order_mark(lines), (*lines[:1], *wordy))


def _is_header(first: bytes, second: bytes, *, is_table: bool) -> bool:
    """Words above numbers. One column alone may be the first line of a log."""
    if _SEPARATOR.search(first):
        above, below = _SEPARATOR.split(first), _SEPARATOR.split(second)
    else:
        above, below = first.split(), second.split()
        if not all(map(_NUMBER.match, below)):
            return False
    has_title = any(
        _is_word(title) and _NUMBER.match(cell) for title, cell in zip(above, below, strict=False)
    )
    return has_title and len(above) == len(below) and (is_table or len(above) > 1)


def _is_word(cell: bytes) -> bool:
    return not _NUMBER.match(cell) and cell.strip().lower() not in (b"", *_NO_NUMBER)
