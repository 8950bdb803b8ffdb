"""How a job of calls uses each node, and what its workers tell the client besides results."""

from enum import StrEnum
from pathlib import PurePosixPath

from msgspec import Struct

from rota.errors import UsageError
from rota.model.input_limits import MAX_CPUS, MAX_SENT_FILES, Integer, check_count, check_number
from rota.model.jobs.tasks import Value

ALL_CPUS = MAX_CPUS


class SentFile(Struct, frozen=True, array_like=True):
    name: str  # relative, with forward slashes
    blob: str
    mode: Integer = 0o644
    version: Integer = 0  # of the use that brought it, so that sending it again restores it


class NodeUse(Struct, frozen=True):
    node: str
    cpus: int | None = None  # None leaves it to the job's patterns; a negative number leaves that many free
    args: str | None = None  # the blob of its setup's arguments, if not the job's
    files: tuple[SentFile, ...] = ()
    paused: bool = False  # it gets no calls, but stays set up
    version: int = 0  # grows with each change
    round: int = 0  # grows when it is to be set up afresh

    @property
    def blobs(self) -> list[str]:
        return [*filter(None, [self.args]), *(file.blob for file in self.files)]


class NoteKind(StrEnum):
    PROVISIONAL = "provisional"
    FILE = "file"
    FILES = "files"  # a worker has sent files from its copy; the text is its slot, and the number counts these notes
    WARNING = "warning"
    READY = "node_ready"
    SETUP_FAILED = "setup_failed"
    CLEANUP_FAILED = "cleanup_failed"


class Note(Struct, frozen=True, omit_defaults=True):
    kind: NoteKind
    task: Integer | None = None
    value: Value | None = None
    text: str = ""  # a failure, a file's name, or a warning's fields, a line each
    number: Integer = 0  # a file's mode, or the version of the use that is ready
    node: str = ""


def check_file_name(name: str) -> None:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.name or "\0" in name or len(name) > 4_000:
        raise UsageError(f"{name[:100]!r} cannot name a file that is sent", "give a relative path without ..")


def check_files(files: tuple[SentFile, ...]) -> None:
    check_count("files for a node", len(files), MAX_SENT_FILES)
    for file in files:
        check_file_name(file.name)
        check_number("a file's mode", file.mode, 0, 0o777)
