"""Showing users' text."""


def plain(text: str) -> str:
    """Text that cannot move a terminal's cursor or start a new row."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
