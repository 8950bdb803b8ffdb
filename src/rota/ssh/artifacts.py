"""Trees of files to send to hosts: named by their content, packed once, and kept in the local cache."""

import contextlib
import fcntl
import gzip
import hashlib
import importlib.util
import io
import marshal
import os
import shutil
import tarfile
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec import Struct

from rota.errors import RefusedError
from rota.model import os_errors

LAST_MEMBER = ".complete"  # tar takes a stream that stops between two members for a whole one
_KEEP_S = 30 * 86_400


class Artifact(Struct, frozen=True):
    name: str
    files: dict[str, Path]
    compiled: bool  # whether to add bytecode, for this process's version of Python

    @classmethod
    def of(cls, kind: str, files: dict[str, Path], *, compiled: bool = False) -> "Artifact":
        digest = hashlib.sha256(importlib.util.MAGIC_NUMBER if compiled else b"")
        for name, path in sorted(files.items()):
            content = os.fsencode(path.readlink()) if path.is_symlink() else path.read_bytes()
            digest.update(
                repr((name, path.is_symlink(), path.lstat().st_mode & 0o100, len(content))).encode()
            )
            digest.update(content)
        return cls(f"{kind}-{digest.hexdigest()[:20]}", files, compiled)

    def archive(self) -> Path:
        """A .tar.gz that unpacks into a directory with the artifact's name."""
        return cached(f"{self.name}.tar.gz", self._pack)

    def _pack(self, path: Path) -> None:
        with (
            gzip.open(path, "wb", compresslevel=1) as stream,
            tarfile.open(fileobj=stream, mode="w", format=tarfile.GNU_FORMAT) as tar,
        ):

            def add(name: str, content: bytes, mode: int = 0o644, mtime: float = 0, link: str = "") -> None:
                member = tarfile.TarInfo(f"{self.name}/{name}")
                member.size = len(content)
                member.mode = mode
                member.mtime = int(mtime)
                member.linkname = link
                member.type = tarfile.SYMTYPE if link else tarfile.REGTYPE
                tar.addfile(member, io.BytesIO(content))

            for name, source in sorted(self.files.items()):
                status = source.lstat()  # an interpreter's own bytecode holds only while mtimes are kept
                if source.is_symlink():
                    add(name, b"", mtime=status.st_mtime, link=os.readlink(source))
                    continue
                content = source.read_bytes()
                add(name, content, status.st_mode & 0o755, status.st_mtime)
                if self.compiled and name.endswith(".py") and (bytecode := _bytecode(name, content)):
                    stem = Path(importlib.util.cache_from_source(name, optimization="")).name
                    add(str(Path(name).parent / "__pycache__" / stem), bytecode, mtime=status.st_mtime)
            add(LAST_MEMBER, b"", mtime=time.time())


def files_under(root: Path, skip: Callable[[Path], bool]) -> Iterator[Path]:
    """Files and links, without following links below the root."""
    for path in root.iterdir():
        if skip(path):
            continue
        if path.is_symlink() or path.is_file():
            yield path
        elif path.is_dir():
            yield from files_under(path, skip)


def cached(name: str, make: Callable[[Path], None]) -> Path:
    """A file or directory in the local cache, made by only one of the threads and processes that want it."""
    import platformdirs

    cache = platformdirs.user_cache_path("rota") / "outgoing"
    path = cache / name
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (cache / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                _remove_unused(cache)
                with tempfile.TemporaryDirectory(dir=cache) as scratch:
                    make(Path(scratch, name))
                    Path(scratch, name).rename(path)
            path.touch()
    except OSError as error:
        raise RefusedError(
            f"cannot prepare {name} in {cache}: {os_errors.explain(error, cache)}",
            "make room there, or set XDG_CACHE_HOME",
        ) from None
    return path


def _remove_unused(cache: Path) -> None:
    for path in cache.iterdir():
        with contextlib.suppress(OSError):  # another process is doing the same
            if path.stat().st_mtime >= time.time() - _KEEP_S:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def _bytecode(name: str, source: bytes) -> bytes | None:
    """An unchecked hash-based .pyc, as in PEP 552: an artifact never changes."""
    try:
        with warnings.catch_warnings(action="ignore"):
            code = compile(source, name, "exec", dont_inherit=True, optimize=0)
    except SyntaxError:  # a library's module for a later Python
        return None
    flags = (1).to_bytes(4, "little")
    return importlib.util.MAGIC_NUMBER + flags + importlib.util.source_hash(source) + marshal.dumps(code)
