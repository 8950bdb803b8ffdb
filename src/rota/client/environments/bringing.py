"""Bringing a Python environment to a job's SSH hosts. `host/environments/copies.py` is their side of it."""

import contextlib
import gzip
import os
import tarfile
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec.structs import replace

from rota.client.environments.contents import Environment, File
from rota.client.notices import tell
from rota.errors import RefusedError, RotaError
from rota.host.environments import copies, store
from rota.model.units import format_size
from rota.ssh import installing, parallel
from rota.ssh.installing import Installed
from rota.ssh.logins import Logins
from rota.ssh.probing import Choice, Facts

_STEP_S = 600


def bring(
    logins: Logins, prefix: str, choices: list[Choice], installed: dict[str, Installed]
) -> tuple[list[Choice], dict[str, Installed]]:
    """The same, with the environment on each host that is used. One that cannot get it is passed over."""
    by_target = {choice.target: choice for choice in choices}
    ready = {}
    with tempfile.TemporaryDirectory(prefix="rota-environment-") as archives:
        sender = _Sender(logins, Environment(prefix), Path(archives))

        def send(target: str) -> str:
            facts = by_target[target].facts
            assert facts
            return sender.send(facts, installed[target])

        results = parallel.each(send, list(installed))
    for target, result in zip(installed, results, strict=True):
        if not isinstance(result, RotaError):
            ready[target] = replace(installed[target], environment=result)
        elif installed[target].uv:  # so the job names its packages
            tell(f"{target} installs the packages by itself, since it cannot get a copy:", result.message)
            ready[target] = installed[target]
        else:
            why = f"it cannot get the environment {prefix}: {result}"
            by_target[target] = replace(by_target[target], used=False, why=why)
            logins.close(target)
    return list(by_target.values()), ready


class _Sender:
    def __init__(self, logins: Logins, environment: Environment, archives: Path) -> None:
        self._logins = logins
        self._environment = environment
        self._archives = archives
        self._preparing = threading.Lock()  # so that the first host's thread does the work for all
        self._stores: dict[str, threading.Lock] = {}  # so that hosts which share a home get one copy

    def send(self, facts: Facts, installed: Installed) -> str:
        """Where the environment is on that host."""
        environment = self._environment
        original = environment.original
        root = f"{facts.cache}/environments"

        def step(name: str, place: str, given: bytes | IO[bytes], answer: Any) -> Any:
            script = installed.script(copies.__name__, name, place)
            done = self._logins.run(
                facts.target, script, stdin=given, timeout_s=None if name == "finish" else _STEP_S
            )
            if done.returncode:
                raise RefusedError(installing.last_line(done.stderr))
            return msgspec.json.decode(done.stdout, type=answer)

        seen = step("look", root, msgspec.json.encode(original), copies.Seen)
        if seen.is_here and environment.runs_on(facts):
            return original.prefix
        with self._preparing, _reading():
            files = environment.files_for(facts)
        python = None if environment.is_conda else seen.python or self._send_python(facts)
        name = store.name_for(original.prefix, python, environment.sites, files)
        with self._stores.setdefault(seen.store_id, threading.Lock()):
            if found := step("find", root, msgspec.json.encode(name), str | None):
                return str(found)
            with self._preparing, _reading():
                digests = {place: environment.digest(file) for place, file in files.items()}
            copy = copies.Copy(name, original, python, tuple(environment.sites), digests)
            begun: copies.Begun = step("begin", root, msgspec.json.encode(copy), copies.Begun)
            listed = list(files.items())
            with self._preparing:
                archive = self._pack(dict(listed[position] for position in begun.missing))
            with archive.open("rb") as stream:
                step("finish", begun.path, stream, None)
        return begun.path

    def _send_python(self, facts: Facts) -> str:
        original = self._environment.original
        if original.build != f"cpython-{original.version.replace('.', '')}":
            raise RefusedError(f"it has no Python of the kind {original.build}", "install one there")
        return installing.install_python(self._logins, facts, original.version)

    def _pack(self, files: dict[str, File]) -> Path:
        path = self._archives / store.name_for(files)
        if path.exists():
            return path
        size = format_size(sum(file.size_bytes for file in files.values()))
        tell(
            f"copying {size} of the Python environment {self._environment.original.prefix}, which hosts keep"
        )
        try:
            with (
                gzip.open(path, "wb", compresslevel=1) as stream,
                tarfile.open(fileobj=stream, mode="w", format=tarfile.GNU_FORMAT) as tar,
            ):
                for name, file in files.items():
                    parallel.pause(0)
                    _add(tar, name, file)
        except OSError as error:
            path.unlink(missing_ok=True)
            raise RefusedError(
                f"cannot pack it in {self._archives.parent}: {error}", "TMPDIR chooses another place"
            ) from None
        return path


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RefusedError(f"cannot read {error.filename}: {error.strerror}") from None


def _add(tar: tarfile.TarFile, name: str, file: File) -> None:
    member = tarfile.TarInfo(name)
    if file.link:
        member.type = tarfile.SYMTYPE
        member.linkname = file.link
        tar.addfile(member)
        return
    with open(file.source, "rb") as content:
        status = os.fstat(content.fileno())
        member.size = status.st_size
        member.mode = status.st_mode & 0o755 | 0o600
        member.mtime = int(status.st_mtime)
        tar.addfile(member, content)
