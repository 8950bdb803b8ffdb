"""Showing users' text."""

from collections.abc import Sequence


def plain(text: str) -> str:
    """Text that cannot move a terminal's cursor or start a new row."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shown(path: str) -> str:
    """A name that is safe and short enough to print."""
    text = "".join(letter if letter.isprintable() else "?" for letter in path)
    return text if len(text) <= 80 else f"{text[:30]}...{text[-47:]}"


def listed(items: Sequence[str], total: int | None = None, most: int = 4) -> str:
    """The first few of them, for a one-line note."""
    more = (len(items) if total is None else total) - len(items[:most])
    return ", ".join(items[:most]) + (f" and {more:,} more" if more else "")


def folded(text: str) -> str:
    """For a search, to which letter case and the way that an accent is encoded are all one."""
    if text.isascii():
        return text.lower()
    import unicodedata

    return unicodedata.normalize("NFC", text).lower()
