"""What a job runs. The server stores it and hands it to nodes; the core never sees it."""

import itertools
from collections.abc import Iterator

from msgspec import Struct

from rota.model.cluster.nodes import Tolerance
from rota.model.files.code_versions import CodeVersion
from rota.model.files.sites import Evidence
from rota.model.files.snapshots import Snapshot
from rota.model.input_limits import Integer
from rota.model.jobs.consoles import Console
from rota.model.jobs.dialects import BatchCompat, WarningSignal
from rota.model.jobs.node_setup import SentFile
from rota.model.jobs.task_credentials import TaskCredential
from rota.model.jobs.tasks import DependsOn, Value

INPUT_BYTES = 16  # about what it takes to name an input
ARRAY_AXIS = "array"  # what --array becomes beside --grid or --params
MOST_SHOWN_ARGUMENTS = 50

_Scalar = bool | int | float | str | None
Arguments = tuple[_Scalar, ...] | dict[str, _Scalar]  # of one call, in short: by position or by name


class Script(Struct, frozen=True):
    """A file that was copied at submit."""

    blob: str
    path: str | None  # where `retry --refresh` reads it again; None if it came on standard input
    interpreter: tuple[str, ...]  # empty for a compiled program

    @property
    def is_python(self) -> bool:
        return any("python" in word.rpartition("/")[2] for word in self.interpreter)


class Axis(Struct, frozen=True):
    """One name of a grid."""

    name: str
    values: tuple[str, ...] = ()
    numbers: str | None = None  # in place of the values, written as an array's


class Command(Struct, frozen=True, tag="command", rename={"batch_compat": "foreign"}):
    argv: tuple[str, ...]  # with a script, the arguments after it
    script: Script | None = None
    array: str | None = None
    columns: tuple[str, ...] = ()
    stdin_blob: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    verbatim: bool = False  # braces in its arguments are not replaced
    batch_compat: BatchCompat | None = None
    console: Console | None = None
    grid: tuple[Axis, ...] = ()
    ranks: int | None = None  # the copies of it that rota starts on each node

    @property
    def names(self) -> tuple[str, ...]:
        """Of its parameters."""
        return (*self.columns, *(axis.name for axis in self.grid))

    @property
    def has_array_axis(self) -> bool:
        return any(axis.name == ARRAY_AXIS for axis in self.grid)

    @property
    def blobs(self) -> list[str]:
        return [blob for blob in (self.script and self.script.blob, self.stdin_blob) if blob]


class Python(Struct, frozen=True, tag="python"):
    """The interpreter that a job's calls were pickled in, and so must run in."""

    executable: str
    version: str  # major.minor
    path: tuple[str, ...]
    main_file: str | None = None
    own_path: tuple[str, ...] = ()  # the part of the path that is neither Python's nor its packages'
    setup: str | None = None  # the blob of its setup and its cleanup, pickled together to share their globals
    setup_args: str | None = None
    cleans_up: bool = False
    files: tuple[SentFile, ...] = ()  # for every node
    flags: tuple[str, ...] = ()  # of the interpreter, like -O
    settings: bytes = b""  # the submitter's arguments, logging, warning filters and so on, pickled
    modules: str | None = None  # the blob of the user's own modules, for calls that name no other
    retried_modules: str | None = None  # the blob of them as they were at the last retry,
    retried_stop: Integer = 0  # for the calls before this position

    @property
    def blobs(self) -> list[str]:
        single = self.setup, self.setup_args, self.modules, self.retried_modules
        return [*filter(None, single), *(file.blob for file in self.files)]


class SshHosts(Struct, frozen=True):
    """The hosts that a job's client logs in to for it. Kept, so that a retry can log in again."""

    hosts: tuple[str, ...]
    max_hosts: int | None = None
    tolerance: Tolerance = Tolerance()
    environment: str = ""  # the directory of the submitter's Python environment that it brings to them


class Packages(Struct, frozen=True):
    """An environment that each node builds."""

    python: str  # major.minor, or a specifier like >=3.11
    requirements: tuple[str, ...]
    locked: tuple[SentFile, ...] = ()  # a pylock.toml, and the wheels that it names by a path
    sources: tuple[str, ...] = ()  # the files and projects that those were made from

    @property
    def blobs(self) -> list[str]:
        return [file.blob for file in self.locked]

    @property
    def texts(self) -> list[str]:
        """As the user gave them."""
        return [*self.sources, *self.requirements]


class TaskSpec(Struct, frozen=True, rename={"ssh_hosts": "farm", "credential": "proxy"}):
    program: Command | Python
    cwd: str
    env: dict[str, str] = {}  # the submitter's; the node's own variables win over these
    env_overrides: dict[str, str] = {}  # asked for by name; these win over the node's
    umask: int = 0o022
    nice: int = 0
    snapshot: Snapshot | None = None
    send: tuple[str, ...] = ()  # what a snapshot takes whatever the ignore rules say
    collect: tuple[str, ...] = ()  # which of the files made in a snapshot come back; empty means all
    packages: Packages | None = None
    ssh_hosts: SshHosts | None = None
    # The newest. On its way to a slot, it is the pool's if the job has none.
    credential: TaskCredential | None = None
    rlimits: dict[str, Integer | None] = {}  # the submitter's soft limits, like STACK; None is unlimited
    evidence: Evidence | None = None  # by which a node recognises the directory
    inherited: Snapshot | None = None  # the snapshot, under what the jobs that it runs after wrote
    snapshot_at: float = 0  # when the server got the snapshot
    fresh_after: int = 0  # its tasks start with the files that they wrote after this row
    warning: WarningSignal | None = None  # read it through `warning_signal`
    code: CodeVersion = CodeVersion()
    notify: tuple[str, ...] = ()  # URLs, which never leave the server
    mail: tuple[str, ...] = ()
    container: str | None = None  # an image's name, or the full path of a SIF file
    container_blob: str | None = None  # that file, which travels beside the snapshot
    grace_s: float | None = None  # if not the server's

    @property
    def array(self) -> str | None:
        return self.program.array if isinstance(self.program, Command) else None

    @property
    def warning_signal(self) -> WarningSignal | None:
        """The signal that its tasks get when the time limit is near."""
        batch_compat = self.program.batch_compat if isinstance(self.program, Command) else None
        return self.warning or (batch_compat.warning_signal if batch_compat else None)

    def blobs(self, *, in_place: bool = False) -> list[str]:
        own = self.program.blobs + self.packages.blobs if self.packages else self.program.blobs
        if in_place or not self.snapshot:
            return own
        return [*own, *self.snapshot.blobs, *filter(None, [self.container_blob])]


class CallTexts(Struct, frozen=True, array_like=True):
    """What people are shown of consecutive calls of one function."""

    function: str
    names: tuple[str, ...]  # of its positional parameters
    arguments: list[Arguments]


def positional_names(names: tuple[str, ...]) -> Iterator[str]:
    return itertools.chain(names, (f"arg{number}" for number in itertools.count(len(names) + 1)))


class Inputs(Struct, frozen=True, array_like=True):
    """The inputs of consecutive tasks: pickled arguments for calls. For commands they are consecutive rows, packed."""

    first: Integer
    items: list[bytes]
    function: Value = b""
    blobs: tuple[str, ...] = ()  # every blob that these tasks read
    node: str | None = None  # the only one that may run them
    # By slot, the number of its last FILES note that the client had acted on.
    landed: dict[Integer, Integer] = {}
    # These are only on their way to the server, which stores them apart.
    depends_on: DependsOn = {}
    texts: CallTexts | None = None
    cache_keys: list[bytes] = []  # one a call, if the job has a cache; empty for a call that must run

    @property
    def stop(self) -> int:
        return self.first + len(self.items)

    @property
    def size_bytes(self) -> int:
        """Without its blobs."""
        return sum(map(len, self.items)) + (len(self.function) if isinstance(self.function, bytes) else 0)

    @property
    def weight_bytes(self) -> int:
        """Roughly what sending these to a node costs."""
        input_bytes = INPUT_BYTES * sum(map(len, self.depends_on.values())) if self.depends_on else 0
        return self.size_bytes + input_bytes + (len(self.blobs) << 20)
