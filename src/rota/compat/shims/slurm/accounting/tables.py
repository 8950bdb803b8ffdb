"""The tables of `sacct`, `sacctmgr` and `sshare`, whose fields are asked for like JobID,Account%30."""

from collections.abc import Callable, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

from rota.directives.options import Said, count, flag
from rota.errors import UsageError

T = TypeVar("T")
_WIDEST = 1_000

OPTIONS = [
    flag("-n --noheader", "bare"),
    flag("-P --parsable2", "parsable", False),
    flag("-p --parsable", "parsable", True),  # a line then ends with the delimiter
]


class Field(NamedTuple, Generic[T]):
    width: int  # negative if it is set to the left
    value: Callable[[T], object]
    title: str | None = None  # if that is not its name


def choose(fields: Mapping[str, Field[T]], asked: Iterable[str]) -> list[Field[T]]:
    """A name may be cut short, and have a width."""
    chosen = []
    for text in asked:
        typed, _, width = text.partition("%")
        name = min((name for name in fields if name.lower().startswith(typed.lower())), key=len, default=None)
        if not name or not typed:
            raise UsageError(f'Invalid field requested: "{typed[:40]}"', f"there are {', '.join(fields)}")
        field = fields[name]._replace(title=fields[name].title or name)
        if width:
            field = field._replace(width=max(min(count(width, -(10**15)), _WIDEST), -_WIDEST))
        chosen.append(field)
    return chosen


def show(fields: list[Field[T]], rows: Iterable[T], said: Said) -> None:
    """`said` has been parsed with OPTIONS."""

    def line(cells: list[str]) -> str:
        if "parsable" in said:
            return str(said.get("delimiter", "|").join(cells + [""] * said.get("parsable")))
        return "".join(_fitted(cell, field.width) + " " for cell, field in zip(cells, fields, strict=True))

    if "bare" not in said:
        print(line([field.title or "" for field in fields]))
        if "parsable" not in said:
            print(line(["-" * abs(field.width) for field in fields]))
    for row in rows:
        values = (field.value(row) for field in fields)
        print(line(["" if value is None else str(value) for value in values]))


def _fitted(cell: str, width: int) -> str:
    if width and len(cell) > abs(width):
        cell = cell[: abs(width) - 1] + "+"
    return cell.ljust(-width) if width < 0 else cell.rjust(width)
