"""Putting the path of an environment's copy in place of the original's, in a file of the copy."""

import mmap
import os
import re
from pathlib import Path

_CONDA_PATH_BYTES = 255  # the room that conda's compiled files have for the path
_MAX_FIRST_LINE_BYTES = 127  # that every kernel reads of a script


def relocate(file: Path, old: str, new: str) -> bool:
    """Says whether the file named the original."""
    before, after = os.fsencode(old), os.fsencode(new)
    status = file.stat()
    if not status.st_size:
        return False
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        if mapped.find(before) < 0:
            return False
        content = mapped[:]
    content = _in_binary(content, before, after) if b"\0" in content else _in_text(content, before, after)
    file.unlink()  # it may be read-only
    file.write_bytes(content)
    file.chmod(status.st_mode)
    return True


def _in_text(content: bytes, old: bytes, new: bytes) -> bytes:
    content = re.sub(re.escape(old) + rb"(?![\w.-])", lambda _: new, content)
    first_line = content.partition(b"\n")[0]
    programs = b"#!" + new + b"/bin/"
    if first_line.startswith(programs) and (b" " in new or len(first_line) > _MAX_FIRST_LINE_BYTES):
        return b"#!/usr/bin/env " + content.removeprefix(programs)  # tasks have that directory first on PATH
    return content


def _in_binary(content: bytes, old: bytes, new: bytes) -> bytes:
    """Only in strings that conda has padded with zeros, since nothing else in the file may move."""

    def replace(match: re.Match[bytes]) -> bytes:
        text, padding = match.groups()
        is_padded = len(padding) > text.count(old) * (_CONDA_PATH_BYTES - len(old))
        if not is_padded or len(new) > _CONDA_PATH_BYTES:
            return match[0]
        return text.replace(old, new).ljust(len(match[0]), b"\0")

    return re.sub(b"(" + re.escape(old) + rb"[^\0]*)(\0+)", replace, content)
