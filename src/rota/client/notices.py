"""Things that the user should know, but that are no errors."""

import contextlib
import sys

from rota.model.text import plain


def tell(text: str, detail: str = "") -> None:
    """`detail` may have several lines, like a traceback."""
    lines = [f"rota: {plain(text)}", *(f"    {plain(line)}" for line in detail.splitlines())]
    with contextlib.suppress(OSError, ValueError):  # a closed or full stderr must not stop the work
        print("\n".join(lines), file=sys.stderr)
