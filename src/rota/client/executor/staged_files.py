"""What a job of calls sends to nodes besides its calls: a setup, its arguments, and files."""

import os
import stat
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rota import inside
from rota.client.pickling.script_definitions import ScriptPickler
from rota.client.submit import submitter
from rota.errors import UsageError
from rota.model.input_limits import MAX_SENT_FILES, check_count
from rota.model.jobs.node_setup import SentFile, check_file_name
from rota.model.options.kinds import FilePath
from rota.net.http import Content

# Paths, which keep their names relative to the working directory; or each path by its name on the node.
Files = FilePath | Iterable[FilePath] | Mapping[str, FilePath]
_REMEMBERED = 10_000


@dataclass(frozen=True)
class Use:
    """How to use a node: the CPUs there, all by default, and its own arguments for the setup and its own files."""

    cpus: int | None = None
    args: Iterable[Any] | None = None
    files: Files | None = None


class StagedFiles:
    """Turns them into blobs, and hands each new one to `store`."""

    def __init__(self, store: Callable[[str, Content], None]) -> None:
        self._store = store
        self._digests: dict[tuple[object, ...], str] = {}

    def pickled(self, value: object) -> str:
        parts = ScriptPickler().dumps(value, with_changes=True).copied()
        self._store(parts.digest, parts)
        return parts.digest

    def arguments(self, args: Iterable[Any] | None) -> str | None:
        if isinstance(args, str | bytes | Mapping) or not isinstance(args, Iterable | None):
            raise UsageError(f"a setup's arguments are a tuple or a list, not {type(args).__name__}")
        return None if args is None else self.pickled(tuple(args))

    def files(self, given: Files | None) -> tuple[SentFile, ...]:
        if not isinstance(given, Mapping):
            paths = [given] if isinstance(given, str | os.PathLike) else list(given or ())
            given = {inside.relative_name(path): path for path in paths}
            if len(given) < len(set(map(os.path.abspath, paths))):
                raise UsageError(
                    "two of the files would have the same name", "give a dict of names and paths"
                )
        check_count("files", len(given), MAX_SENT_FILES)
        return tuple(self._file(str(name), os.fspath(path)) for name, path in given.items())

    def _file(self, name: str, path: str) -> SentFile:
        check_file_name(name)
        try:
            status = os.stat(path)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        if not stat.S_ISREG(status.st_mode):
            raise UsageError(f"{path} is not a file", "name the files in it, or use send= for a snapshot")
        key = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if not (digest := self._digests.get(key)):
            digest, copy = submitter.spool(os.path.abspath(path))
            self._store(digest, copy)
            if len(self._digests) >= _REMEMBERED:
                self._digests.clear()
            if status.st_size > 1 << 20:  # a small one can be rewritten within one tick of the clock
                self._digests[key] = digest
        return SentFile(name, digest, status.st_mode & 0o777)
