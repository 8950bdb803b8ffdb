"""A job's container image, on the submitter's side: finding a SIF file, and getting it to nodes that lack it."""

import os
import shlex
from typing import TYPE_CHECKING

from msgspec.structs import replace

from rota.client.transport.connection import Connection
from rota.errors import RefusedError, TooLargeError, UsageError
from rota.model.cluster import containers
from rota.model.input_limits import MAX_BLOB_BYTES
from rota.model.jobs.task_spec import TaskSpec
from rota.model.units import format_size

if TYPE_CHECKING:
    from rota.client.background.job_hosts import JobHosts

_SIF_MAGIC = b"SIF_MAGIC"
_HEADER_BYTES = 64


def locate(image: str, cwd: str) -> str:
    """A name as it is, or the real path of a SIF file."""
    path = os.path.realpath(os.path.join(cwd, os.path.expanduser(image)))
    # A program or a directory may well have the name of an image, like `python`, but none has a suffix.
    if not containers.is_file(image) and not (os.path.splitext(image)[1] and os.path.isfile(path)):
        return image
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{image} is not a SIF file", "`apptainer build` makes one of a directory")
    try:
        with open(path, "rb") as file:
            header = file.read(_HEADER_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read the container image {image}: {error.strerror}") from None
    if _SIF_MAGIC not in header:
        raise UsageError(f"{image} is not a SIF file", "`apptainer build` makes one")
    return path


def with_sent_file(connection: Connection, spec: TaskSpec) -> TaskSpec:
    """For a job that has a snapshot. A node that lacks the directory will hardly have the SIF file."""
    path = spec.container
    if not path or not containers.is_file(path):
        return spec
    import hashlib

    try:
        file = open(path, "rb")  # noqa: SIM115 - only this error is about the file
    except OSError as error:
        raise UsageError(f"cannot read the container image {path}: {error.strerror}") from None
    with file:
        if os.fstat(file.fileno()).st_size > MAX_BLOB_BYTES:
            raise TooLargeError(
                f"{path} is larger than the {format_size(MAX_BLOB_BYTES)} that can be sent to nodes",
                "put the image in a registry, and give its name",
            )
        blob = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(0)
        connection.put_blob(blob, file)
    return replace(spec, container_blob=blob)


def check_hosts(hosts: "JobHosts", image: str) -> None:
    """The server knows a job's SSH hosts only once they have joined, which is too late to refuse it."""
    from rota.ssh import parallel

    variables = {choice.target: choice.variables for choice in hosts.choices}

    def why_lacking(target: str) -> str | None:
        script = hosts.installed[target].script("rota.host.container_runtimes")
        if path := variables[target].get("PATH"):  # where the agent will look
            script = f"export PATH={shlex.quote(path)}; {script}"
        said = hosts.logins.run(target, script).stdout.decode(errors="replace")
        present = tuple(said.rpartition("runtimes:")[2].split())
        return containers.why_lacking(containers.runtimes_for(image), present)

    targets = list(hosts.installed)
    reasons = list(parallel.each(why_lacking, targets))
    if all(isinstance(reason, str) for reason in reasons):
        raise RefusedError(f"no host can run the job: {targets[0]} {reasons[0]}")
