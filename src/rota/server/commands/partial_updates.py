"""Applying a request that names only what it changes."""

from typing import TypeVar

from msgspec import UNSET, Struct
from msgspec.structs import asdict, replace

S = TypeVar("S", bound=Struct)


def patched(record: S, change: Struct) -> S:
    """The record, with those of its fields that the change sets."""
    given = {name: value for name, value in asdict(change).items() if value is not UNSET}
    return replace(record, **{name: given[name] for name in given.keys() & set(record.__struct_fields__)})
