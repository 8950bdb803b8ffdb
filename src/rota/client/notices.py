"""Things that the user should know, but that are no errors."""

import sys

from rota.model.text import plain


def tell(text: str) -> None:
    print(f"rota: {plain(text)}", file=sys.stderr)
