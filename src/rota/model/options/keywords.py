"""The options as keywords, for editors and type checkers. A test holds these to the table."""

from collections.abc import Iterable, Mapping
from typing import TypedDict

from rota.model.jobs.begin_times import Begin
from rota.model.options.grids import Grid
from rota.model.options.kinds import Choices, Codes, Duration, FilePath, JobRef, Names, On


class _Alterable(TypedDict, total=False):
    cpus: int
    mem: str | None
    time: Duration | None
    gpus: float | None
    gpu_mem: str | None
    disk: str | None
    exclusive: bool
    name: str | None
    queue: str | None
    begin: Begin | None
    priority: int
    urgent: bool
    preemptible: bool
    max_running: int | None
    per_host: int | None
    retries: int
    rerun: bool
    grace: Duration | None
    resume: int
    max_mem: str | None
    nice: int
    node: Names | None
    exclude: Names | None
    label: Names | Mapping[str, str] | None
    pool: str | None
    collect: Names | None
    image: Choices | None
    instance_type: Choices | None
    network: str | None
    cloud: Names | None
    max_price: float | str | None
    keep_alive: Duration | None


class AlterOptions(_Alterable, total=False):
    """What `Client.alter` takes."""

    warn: Duration | None
    requeue_exit: Codes | None
    requeue_exit_hold: Codes | None


class CredentialOptions(TypedDict, total=False):
    credential: FilePath | None
    renew: str | None
    credential_lifetime: Duration | None


class JobOptions(_Alterable, CredentialOptions, total=False):
    """What `Executor` takes."""

    after: JobRef | Iterable[JobRef]
    project: str | None
    hold: bool
    alone: bool
    notify: Names
    mail: Names
    notify_on: Names
    env: Mapping[str, str]
    packages: Names
    container: FilePath | None
    cwd: FilePath | None
    arch: str | None
    on: On | None
    cpus_on: Mapping[str, int]
    snapshot: bool | None  # None: where a node needs one
    send: FilePath | Iterable[FilePath]
    keep_files: bool
    hosts: Names
    max_hosts: int | None
    max_load: float | None
    min_free_mem: str | None


class CommandOptions(JobOptions, AlterOptions, total=False):
    """What `Client.submit` takes."""

    nodes: int | None
    ranks: int | None
    array: str | range | None
    grid: Grid | None
    each: FilePath | Iterable[object] | None
    params: FilePath | Iterable[Mapping[str, object]] | None
    stdout: FilePath | None
    stderr: FilePath | None
    stdin: FilePath | None
    script: FilePath | None
    dialect: str | None
