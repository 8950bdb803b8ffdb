"""A job that is connected to whoever started it: by a terminal, or by its standard input alone."""

from msgspec import Struct

MAX_SIDE = 10_000


class Terminal(Struct, frozen=True, tag="terminal"):
    rows: int = 24
    columns: int = 80
    modes: dict[str, int] = {}  # by their termios names, since the numbers differ between systems


class Pipe(Struct, frozen=True, tag="pipe"):
    pass


Console = Terminal | Pipe
