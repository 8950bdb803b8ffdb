"""A retry that reaches along a chain of jobs, and brings new code for them."""

from msgspec import Struct, field

from rota.model.files.snapshots import Snapshot
from rota.model.jobs.task_spec import Packages, Script
from rota.wire.alter import Alter
from rota.wire.api import Retry


class Step(Struct, frozen=True):
    job: int
    tasks: int  # how many run again
    script: Script | None = None  # the copy that the server has
    packages: Packages | None = None


class Plan(Struct, frozen=True):
    """What a retry would do."""

    steps: list[Step]  # oldest job first
    blocked: dict[int, int] = {}  # jobs that stay cancelled, each with the other job that it needs


class Code(Struct, frozen=True, rename={"policy": "terms"}):
    """What replaces a job's own. Whatever is left out stays."""

    script: Script | None = None
    snapshot: Snapshot | None = None
    packages: Packages | None = None
    policy: Alter | None = None
    variables: dict[str, str | None] = {}  # that its directives imply; None removes one
    unlimited: tuple[str, ...] | None = None  # as in `JobPolicy`; it counts only with `policy`
    modules: str | None = None  # the blob of the user's own modules, for a job of calls


class ChainRetry(Retry, frozen=True):
    # By job. Each of these gets new workers, which import its modules afresh.
    code: dict[int, Code] = field(default_factory=dict)
