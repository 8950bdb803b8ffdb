"""Taking a snapshot of the submit directory.

Everything is listed before anything is read, so that a directory that is too large is refused quickly.
What is left out is listed as such, so that a node which has the directory can link it in.
"""

import contextlib
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from rota.client.files import editable_installs
from rota.client.files.listing import Listing, reason
from rota.host.files.archives import (
    Packer,
    encode_manifest,
)
from rota.model import os_errors
from rota.model.files.snapshots import Snapshot
from rota.model.jobs.task_spec import SshHosts


@dataclass(frozen=True)
class Taken:
    snapshot: Snapshot
    blobs: dict[str, Path]  # a temporary file, or for a large file the original
    notes: list[str]
    _temporary: tempfile.TemporaryDirectory[str]

    def close(self) -> None:
        self._temporary.cleanup()


@dataclass(frozen=True)
class Contents:
    """What goes into a snapshot, besides what the ignore rules let through."""

    send: Sequence[str] = ()
    module_path: Sequence[str] = ()
    editable: Mapping[str, str] = field(default_factory=dict)  # packages, by file name
    resumed: Sequence[str] = ()  # what tasks have written and may go on from, if it is still there
    secrets: Sequence[str] = ()  # real paths, beyond those that look like one
    leaves_data: bool = False  # if it is too large, the largest files are left out
    leaves_previews: bool = False  # the job runs after others, and gets their final files
    brought: str = ""  # the Python environment that goes to the job's hosts by itself


def contents_for(
    directory: str,
    send: Sequence[str],
    module_path: Sequence[str],
    program: str | None,
    *,
    secrets: Sequence[str] = (),
    frozen: bool,
    hosts: SshHosts | None = None,
) -> Contents:
    brought = hosts.environment if hosts else ""
    program = f"{brought}/bin/python" if brought else program
    packages = editable_installs.packages(directory, program, outside_too=frozen or bool(brought))
    return Contents(
        send, module_path, packages, secrets=list(map(os.path.realpath, secrets)), brought=brought
    )


def take(directory: str, contents: Contents = Contents()) -> Taken:
    taken_at = time.time()
    listing = Listing(directory, contents.secrets)
    for path in contents.send:
        listing.add_sent(path)
    for path in contents.resumed:
        listing.add_resumed(path)
    if contents.brought:
        for path in editable_installs.built_files(contents.editable, directory):
            listing.add_resumed(path)
    listing.add_directory()
    if contents.brought:
        listing.omitted.hush_environment(
            os.path.relpath(os.path.realpath(contents.brought), os.path.realpath(directory))
        )
    python_path = listing.add_modules(contents.module_path) if contents.module_path else ()
    editable_path = listing.add_packages(contents.editable)
    is_partial = contents.leaves_data and listing.leave_largest()
    listing.budget.check()
    try:
        snapshot = Snapshot("", (), 0, python_path, editable_path, is_partial, taken_at)
        return _pack(listing, snapshot, directory if contents.leaves_previews else None)
    except OSError as error:
        raise os_errors.of_staging(error, f"cannot take a snapshot of {directory}") from None


def _pack(listing: Listing, snapshot: Snapshot, with_previews: str | None) -> Taken:
    temporary = tempfile.TemporaryDirectory(prefix="rota-snapshot-")
    ledgers = contextlib.ExitStack()
    try:
        if with_previews:
            from rota.client.files import previews

            previews.leave_out(listing, with_previews, temporary.name, ledgers)
        packer = Packer(Path(temporary.name))
        for path, (entry, source) in sorted(listing.found.items()):
            try:
                packer.add(entry, source)
            except (FileNotFoundError, PermissionError) as error:
                if error.filename != source:
                    raise
                del listing.found[path]
                listing.leave_out(path, reason(error))
        entries = [*packer.finish(), *listing.left_out()]
        manifest = packer.store(encode_manifest(entries))
        size_bytes = sum(entry.size_bytes for entry in entries)
        snapshot = replace(
            snapshot, manifest=manifest, blobs=tuple(sorted(packer.blobs)), size_bytes=size_bytes
        )
        return Taken(snapshot, packer.blobs, listing.omitted.notes(), temporary)
    except BaseException:
        temporary.cleanup()
        raise
    finally:
        ledgers.close()
