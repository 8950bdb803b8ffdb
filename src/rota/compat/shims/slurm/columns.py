"""The formats of `squeue` and `sinfo`, like "%.18i %9P"."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from rota.errors import UsageError

T = TypeVar("T")
_LONG_WIDTH = 20


class Column(NamedTuple, Generic[T]):
    title: str
    long_name: str
    value: Callable[[T], object]
    order: Callable[[T], Any] | None = None  # what it is sorted by, if not its text


def sort(rows: list[T], columns: Mapping[str, Column[T]], keys: list[str]) -> None:
    """By the letters of --sort, each with - before it to go from high to low."""
    for key in reversed(keys):
        if not (column := columns.get(key.lstrip("+-"))):
            raise UsageError(f"Invalid sort specification: {key[:20]}", f"there are {' '.join(columns)}")
        rows.sort(key=column.order or partial(_as_read, column), reverse=key.startswith("-"))


def _as_read(column: Column[T], row: T) -> list[tuple[str, int]]:
    """So that n9 comes before n10."""
    parts = re.findall(r"([^0-9]*)([0-9]{0,30})", str(column.value(row)))
    return [(text, int(number or -1)) for text, number in parts]


class Format(Generic[T]):
    def __init__(self, columns: Mapping[str, Column[T]], text: str) -> None:
        self._prefix, *rest = text.split("%")
        self._parts: list[tuple[Column[T], bool, int, str]] = []
        for part in rest:
            match = re.fullmatch(r"(\.?)([0-9]{0,4})(.?)(.*)", part, re.DOTALL)
            assert match
            if match[3] not in columns:
                raise UsageError(
                    f"Invalid format specification: %{part[:20]}", f"there are {' '.join(columns)}"
                )
            self._parts.append((columns[match[3]], bool(match[1]), int(match[2] or 0), match[4]))

    @classmethod
    def of_names(cls, columns: Mapping[str, Column[T]], text: str) -> "Format[T]":
        """From --Format, like JobID:.10,State:|."""
        letters = {column.long_name.lower(): letter for letter, column in columns.items()}
        parts = []
        for name, colon, layout in (item.partition(":") for item in text.split(",")):
            if name.lower() not in letters:
                raise UsageError(
                    f"Invalid format specification: {name[:40]}", f"there are {', '.join(letters)}"
                )
            suffix = layout.lstrip(".0123456789")
            width = layout.removesuffix(suffix) if colon else _LONG_WIDTH
            parts.append(f"%{width}{letters[name.lower()]}{suffix}")
        return cls(columns, "".join(parts))

    def has(self, column: Column[T]) -> bool:
        return any(own is column for own, *_ in self._parts)

    def header(self) -> str:
        return self._line(column.title for column, *_ in self._parts)

    def lines(self, rows: Iterable[T]) -> Iterator[str]:
        return (self._line(str(column.value(row)) for column, *_ in self._parts) for row in rows)

    def _line(self, cells: Iterable[str]) -> str:
        return self._prefix + "".join(
            (cell if not width else cell[:width].rjust(width) if right else cell[:width].ljust(width))
            + suffix
            for cell, (_, right, width, suffix) in zip(cells, self._parts, strict=True)
        )
