"""The values that each task of a command is given.

A sweep is a product: the rows of --params or --each vary slowest, then come the axes of the grid in their order. A
task's values follow from its position, so only the rows are stored, and those once.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rota.model.jobs import templates
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.task_spec import ARRAY_AXIS, Axis, Command

ITEM = "item"  # the name of a line of --each


class _Axis(NamedTuple):
    name: str
    size: int
    value_at: Callable[[int], str]
    stride: int  # how many neighbouring tasks share a value


class Sweep:
    def __init__(self, command: Command) -> None:
        self.numbering = Numbering(command.array)
        self.tasks_per_row = math.prod(map(size_of, command.grid))
        self._command = command
        self._axes = []
        stride = self.tasks_per_row
        for axis in command.grid:
            size = size_of(axis)
            stride //= size
            value_at = _as_typed(axis.numbers) if axis.numbers else axis.values.__getitem__
            self._axes.append(_Axis(axis.name, size, value_at, stride))
        self._number_at = _as_typed(command.array)

    def rows_of(self, tasks: range) -> range:
        return range(tasks.start // self.tasks_per_row, (tasks.stop - 1) // self.tasks_per_row + 1)

    def is_named_by(self, words: set[str]) -> bool:
        """Whether these placeholders tell each point of the grid from every other."""
        named = words | {ARRAY_AXIS} if "" in words else words
        return all(
            axis.name.casefold() in named and len(set(axis.values)) == len(axis.values)
            for axis in self._command.grid
            if size_of(axis) > 1
        )

    def parameters(self, position: int, row: Sequence[str]) -> dict[str, str]:
        values = dict(zip(self._command.columns or (ITEM,), row, strict=False))
        for name, size, value_at, stride in self._axes:
            values[name] = value_at(position // stride % size)
        return values

    def placeholders(self, position: int, row: Sequence[str]) -> dict[str, str]:
        """By what stands in the braces, in lower case."""
        command = self._command
        if not (row or command.grid):
            return {} if command.array is None else {"": self._number_at(position)}
        values = self.parameters(position, row)
        if command.columns and not row:  # its rows have been deleted
            return {}
        if row and not command.columns:
            bare = values[ITEM]
        else:
            bare = values[ARRAY_AXIS] if command.has_array_axis else self._number_at(position)
        named = templates.spellings(command.names)
        return {"": bare} | {spelling.casefold(): values[name] for spelling, name in named}

    def variables(self, position: int, row: Sequence[str]) -> dict[str, str]:
        command = self._command
        if not (row or command.grid):
            return {}
        of_item = {"ROTA_ITEM": row[0]} if row and not command.columns else {}
        values = self.parameters(position, row)
        named = templates.spellings(command.names)
        return of_item | {templates.variable_name(spelling): values[name] for spelling, name in named}


def size_of(axis: Axis) -> int:
    return Numbering(axis.numbers).total if axis.numbers else len(axis.values)


def _as_typed(array: str | None) -> Callable[[int], str]:
    """From a position to its number, with the zeros of 001-100."""
    number = Numbering(array).number
    padded = re.match(r"\s*(0[0-9]+)", array or "")
    width = len(padded[1]) if padded else 0
    return lambda position: str(number(position)).zfill(width)
