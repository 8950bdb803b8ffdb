"""Which code a job was submitted with."""

from msgspec import Struct

from rota.model.input_limits import Integer

MAX_CODE_FILES = 200
MAX_CODE_FILE_BYTES = 4 << 20


class CodeFile(Struct, frozen=True, array_like=True):
    """A program or module that a command reads only when a task starts."""

    path: str  # relative to the submit directory
    size_bytes: Integer
    changed_ns: int  # with the size, it shows that the file need not be read again
    digest: str


class CodeVersion(Struct, frozen=True):
    commit: str | None = None  # of the submit directory's git repository
    is_dirty: bool = False
    files: tuple[CodeFile, ...] = ()
