"""Limits on what users send. docs/reference.md states them."""

from typing import Annotated

from msgspec import Meta

from rota.errors import UsageError

MAX_TASKS = 100_000_000
MAX_ARRAY_PARTS = 20_000
MAX_ROWS = 1_000_000
MAX_COLUMNS = 1_000
MAX_GRID_VALUES = 100_000  # that are listed for one name
MAX_RESULT_BYTES = 64 << 10
MAX_SWEEP_BYTES = 64 << 20
MAX_SCRIPT_BYTES = 64 << 20
MAX_ARGUMENT_BYTES = (128 << 10) - 1_024  # Linux's limit on one argument or variable, less room for a name
MAX_WORK_BYTES = 2 << 20  # Linux's usual limit on all of them together
MAX_BLOB_BYTES = 16 << 30
MAX_LINKED_BLOBS = 64  # in one request, which holds them all open
MAX_REQUEST_BYTES = 128 << 20
MAX_SMALL_REQUEST_BYTES = 4 << 20  # of all but a submission
MAX_CREDENTIAL_BYTES = 256 << 10
MAX_NAME_LENGTH = 200
MAX_REASON_LENGTH = 200  # of a drain or a maintenance window
MAX_DEPENDENCIES = 10_000
MAX_INPUTS = 1_000_000  # futures among the arguments of one call
MAX_VARIANTS = 200  # jobs in one request, which share a commit with everyone else's
MAX_JOBS_AHEAD = 2_000  # that `rota why` counts
MAX_STATUSES = 10_000
MAX_DIRECTIVES = 10_000
MAX_RECIPIENTS = 10
MAX_HOSTS = 10_000
MAX_SENT_FILES = 10_000
MAX_RETRIES = 1_000
MAX_CPUS = 1_000_000
MAX_POOLS = 1_000
MAX_MACHINES = 100_000
MAX_QUEUES = 1_000
MAX_WINDOWS = 100  # on one node
MAX_PERIODS = 10_000
MAX_GPUS = 1_024
MAX_NODES = 1_024  # of one task
MAX_RANKS = 1_024  # on one node
MAX_GRACE_S = 900  # for which a task may hold its place once it has been told to go
MAX_PRIORITY = 1_000_000
MAX_BATCH_TASKS = 4_096
MAX_ID = 2**53  # exact as a JSON number

# For what a peer sends. A number that cannot be stored would fail the commit that it shares with others.
Integer = Annotated[int, Meta(ge=-MAX_ID, le=MAX_ID)]
Real = Annotated[float, Meta(ge=-1e12, le=1e12)]


def check_count(what: str, count: int, most: int) -> None:
    if count > most:
        raise UsageError(f"too many {what}: {count:,}, and the limit is {most:,}")


def check_number(what: str, number: object, least: int, most: int) -> None:
    if not isinstance(number, int) or isinstance(number, bool) or not least <= number <= most:
        raise UsageError(f"{what} must be a whole number from {least:,} to {most:,}, not {number!r}")
