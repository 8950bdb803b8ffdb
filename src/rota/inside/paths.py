"""Absolute paths into the submit directory, for a task that runs in a copy of it.

On a node that lacks the directory, a path such as `Path(__file__).parent / "data"` must mean the copy's.
It can be anywhere in a call's arguments or globals, so the strings are changed in the pickle, before it is loaded.
"""

import io
import os
from collections.abc import Callable
from typing import IO, NamedTuple

_STRINGS = frozenset({"SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"})


class Copy(NamedTuple):
    original: str
    path: str
    is_away: bool  # the node lacks the original

    def translate(self, text: str) -> str:
        """Each path in the text, unless the node has its own file there: it may have a home of the same name."""
        if not self.is_away or self.original == "/" or self.original not in text or self.path in text:
            return text
        import re

        def in_copy(found: re.Match[str]) -> str:
            name = found[1] or ""
            is_the_nodes = os.path.lexists(self.original + name) and not os.path.lexists(self.path + name)
            return found[0] if is_the_nodes else self.path + name

        # After a colon it names the file on another host.
        return re.sub(rf"""(?<![\w.~:-]){re.escape(self.original)}(?:(/[^/\s'"]*)|$)""", in_copy, text)


copy: Copy | None = None  # of a worker


def is_away() -> bool:
    return bool(copy and copy.is_away)


def moved(path: str) -> str:
    """Where a file of the snapshot is, on any node."""
    if copy and path.startswith(copy.original + os.sep) and not path.startswith(copy.path + os.sep):
        return copy.path + path.removeprefix(copy.original)
    return path


def into_copy(file: IO[bytes], size_bytes: int) -> IO[bytes]:
    """A pickle from the submitter, which starts where the file is. What follows it is never searched."""
    if not copy or not copy.is_away:
        return file
    import mmap

    start = file.tell()
    is_in_memory = isinstance(file, io.BytesIO)
    data = file.getvalue() if is_in_memory else mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)  # type: ignore[attr-defined]
    if data.find(os.fsencode(copy.original), start, start + size_bytes) < 0:
        return file
    return io.BytesIO(_with_strings(data[start : start + size_bytes], copy.translate))


def out_of_copy(pickled: bytes) -> bytes:
    """A pickle for the submitter, to whom the copy's files go back."""
    if not copy or os.fsencode(copy.path) not in pickled:
        return pickled
    original, path, _ = copy
    return _with_strings(pickled, lambda text: text.replace(path, original))


def _with_strings(pickled: bytes, change: Callable[[str], str]) -> bytes:
    """Without frames, which are optional and hold lengths."""
    import pickle
    import pickletools

    source, changed, start = io.BytesIO(pickled), io.BytesIO(), 0
    for opcode, argument, _ in pickletools.genops(source):
        if opcode.name in _STRINGS and (text := change(str(argument))) != argument:
            encoded = text.encode(errors="surrogatepass")
            changed.write(pickle.BINUNICODE8 + len(encoded).to_bytes(8, "little") + encoded)
        elif opcode.name != "FRAME":
            changed.write(pickled[start : source.tell()])
        start = source.tell()
    changed.write(pickled[start:])
    return changed.getvalue()
