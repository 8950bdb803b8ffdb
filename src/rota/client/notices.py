"""Things that the user should know, but that are no errors."""

import sys

from rota.model.text import plain


def tell(text: str, detail: str = "") -> None:
    """`detail` may have several lines, like a traceback."""
    lines = [f"rota: {plain(text)}", *(f"    {plain(line)}" for line in detail.splitlines())]
    print("\n".join(lines), file=sys.stderr)
