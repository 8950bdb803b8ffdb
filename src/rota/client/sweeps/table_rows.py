"""Telling a sweep's tasks from the rows that people write among them: comments, units and totals."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

NUMBER = re.compile(r"[-+]?[0-9.,]*[0-9](?:[eE][-+]?[0-9]+)?")
SHEET_ERRORS = frozenset(("#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#SPILL!", "#VALUE!"))
UNCOMPUTED = "=UNCOMPUTED()"  # stands for a formula that a workbook holds without its result
_COLOUR = re.compile(r"#(?:[0-9a-f]{6}|[0-9a-f]{8})", re.IGNORECASE)
_SHORT_COLOUR = re.compile(r"#[0-9a-f]{3,4}", re.IGNORECASE)
_HEXADECIMAL = re.compile(r"[0-9a-f]+", re.IGNORECASE)
_UNIT = re.compile(r"\(.*\)|\[.*\]|-+")
_TOTAL = re.compile(r"(?:(?:grand |sub ?)?totals?|sum|summe|gesamt)(?: \(.*\))? ?:?", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def label(self) -> str:
        """Its first cell that holds anything."""
        return next(filter(None, map(str.strip, self.cells)), "")

    def at(self, column: int) -> str:
        return self.cells[column].strip() if column < len(self.cells) else ""


def is_marked(cell: str) -> bool:
    """Whether it starts as a comment does."""
    return "#" in cell and cell.lstrip().startswith("#") and cell not in SHEET_ERRORS


def comments(rows: Sequence[Row], column: int = 0, name: str = "") -> list[Row]:
    """The rows that a # in the first column, which has this name, comments out.

    It starts a value instead in a column of colours, and where every row has one.
    """
    suspects = (row for row in rows if column or "#" in row.cells[0])  # quicker than a call for each row
    marked = [row for row in suspects if any(map(is_marked, row.cells[: column + 1]))]
    if not marked:
        return []
    lines = {row.line for row in marked}
    plain = [row.at(column) for row in rows if row.line not in lines]
    # Among 10452 or A01, these are the same with a # before them.
    may_be_colours = not any(map(_HEXADECIMAL.fullmatch, plain))
    is_of_colours = bool(re.search("colou?r", name, re.IGNORECASE)) or (
        may_be_colours and any(_COLOUR.fullmatch(row.label) for row in marked)
    )
    width = max(row.filled for row in marked)

    def is_value(row: Row) -> bool:
        if is_of_colours and (_COLOUR.fullmatch(row.label) or _SHORT_COLOUR.fullmatch(row.label)):
            return True
        is_prose = bool(re.match(r"#(?:[\s#!]|q2:|$)", row.label)) or (row.filled == 1 and width > 1)
        return not (plain or is_prose or is_of_colours or is_marked(name))

    return [row for row in marked if not is_value(row)]


def is_named_total(row: Row) -> bool:
    return bool(_TOTAL.fullmatch(row.label))


def sums_up(last: Row, rows: Sequence[Row]) -> bool:
    """Whether a row named Total shows itself to be one: it holds a column's sum, or breaks a column's pattern."""
    for index in range(len(rows[0].cells)):
        own = last.at(index)
        above = [row.at(index) for row in rows]
        if not own and all(above):
            return True
        if not (numbers := _numbers(above)):
            continue
        if own == last.label or (len(numbers) > 1 and math.isclose(_number(own), sum(numbers), rel_tol=1e-6)):
            return True
    return False


def gives_units(first: Row, rows: Sequence[Row], column: int) -> bool:
    """Whether the row under the header has words above all numbers, and either brackets or no first value."""
    is_bracketed = all(_UNIT.fullmatch(cell.strip()) for cell in first.cells if cell.strip())
    if not is_bracketed and (first.at(column) or not all(row.at(column) for row in rows)):
        return False
    own = [first.at(at) for at in range(len(first.cells)) if _numbers([row.at(at) for row in rows])]
    return any(own) and not any(map(NUMBER.fullmatch, own))


def _numbers(cells: list[str]) -> list[float]:
    """None at all, unless every value is one."""
    numbers = [_number(cell) for cell in cells if cell]
    return [] if any(map(math.isnan, numbers)) else numbers


def _number(text: str) -> float:
    """Only to recognise a total, so a comma is taken for whichever mark it most likely is."""
    grouped = re.fullmatch(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?", text)
    try:
        return float(text.replace(",", "" if grouped else "."))
    except ValueError:
        return math.nan
