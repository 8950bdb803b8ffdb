"""What a job runs. The server stores it and hands it to nodes; the core never sees it."""

from msgspec import Struct

from rota.model.tasks import Value


class Script(Struct, frozen=True):
    """A file that was copied at submit."""

    blob: str
    path: str | None  # where `retry --refresh` reads it again; None if it came on standard input
    interpreter: tuple[str, ...]  # empty for a compiled program


class Command(Struct, frozen=True, tag="command"):
    argv: tuple[str, ...]  # with a script, the arguments after it
    script: Script | None = None
    array: str | None = None
    columns: tuple[str, ...] = ()
    stdin_blob: str | None = None
    stdout: str | None = None
    stderr: str | None = None

    @property
    def blobs(self) -> list[str]:
        return [blob for blob in (self.script and self.script.blob, self.stdin_blob) if blob]


class Python(Struct, frozen=True, tag="python"):
    """The interpreter that a job's calls were pickled in, and so must run in."""

    executable: str
    version: str  # major.minor
    path: tuple[str, ...]
    main_file: str | None = None


class Work(Struct, frozen=True):
    program: Command | Python
    cwd: str
    env: dict[str, str] = {}  # the submitter's; the node's own variables win over these
    env_overrides: dict[str, str] = {}  # asked for by name; these win over the node's
    umask: int = 0o022
    nice: int = 0

    @property
    def array(self) -> str | None:
        return self.program.array if isinstance(self.program, Command) else None

    @property
    def blobs(self) -> list[str]:
        return self.program.blobs if isinstance(self.program, Command) else []


class Inputs(Struct, frozen=True, array_like=True):
    """The inputs of consecutive tasks: pickled arguments for calls, packed rows for commands."""

    first: int
    items: list[bytes]
    function: Value = b""
    blobs: tuple[str, ...] = ()  # every blob that these tasks read

    @property
    def stop(self) -> int:
        return self.first + len(self.items)

    @property
    def weight_bytes(self) -> int:
        """Roughly what sending these to a node costs."""
        inline = len(self.function) if isinstance(self.function, bytes) else 0
        return sum(map(len, self.items)) + inline + (len(self.blobs) << 20)
