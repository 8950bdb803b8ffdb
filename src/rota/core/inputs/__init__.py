"""Everything that can be asked of the core or told to it, as plain values. `core/apply.py` has the handlers.

A command is imperative (`CancelJob`) and news is in the past tense (`TasksEnded`). Jobs, slots and machines are
named by id, and nodes and pools by name. Whoever makes an input has seen to it that they exist.
"""

from typing import Generic, TypeVar

from msgspec import Struct

Answer = TypeVar("Answer")


class Input(Struct, Generic[Answer]):
    """`Answer` is the type of what `apply` returns for it."""
