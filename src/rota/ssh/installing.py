"""Putting the agent on a host that has only sh and tar.

Each artifact is unpacked beside its place in the host's cache and renamed into it, so a directory with a
artifact's name is always whole, however many hosts share the home and whenever a link is cut.
"""

import gzip
import re
import shlex
import threading
from typing import IO, cast

from msgspec import Struct

from rota.errors import RefusedError
from rota.model.jobs.environment import BROUGHT
from rota.ssh import dependencies
from rota.ssh.artifacts import LAST_MEMBER, Artifact
from rota.ssh.logins import Logins
from rota.ssh.probing import Facts

_COPY_TIMEOUT_S = 1_800
_CHECKED = '".checked-by-$(uname -n)"'
_gathering = threading.Lock()
_UNPACK = """
set -e
umask 077
mkdir -p "$cache"
cd "$cache"
find . -name 'partial.*' -prune -mtime +1 -exec rm -rf {} + 2> /dev/null || true
partial="partial.$(uname -n).$$"
trap 'rm -rf "$partial"' EXIT
trap 'exit 1' HUP PIPE TERM
rm -rf "$partial"
mkdir "$partial"
(cd "$partial" && tar "$flags" -)
[ -e "$partial/$name/$last" ] || { echo "the copy was cut short" >&2; exit 1; }
[ ! -d "$name" ] || [ -e "$name/$last" ] || mv "$name" "$partial/damaged"
mv "$partial/$name" . 2> /dev/null || [ -e "$name/$last" ]
"""


class Installed(Struct, frozen=True):
    """Absolute paths on the host."""

    python: str
    library: str
    uv: str | None
    environment: str | None = None  # the submitter's Python environment, or its copy

    def script(self, module: str, *arguments: str) -> str:
        """Shell code that becomes the module's `main`, whatever the host's environment holds."""
        brought = f"export {BROUGHT}={shlex.quote(self.environment)}; " if self.environment else ""
        return brought + _python(self, f"from {module} import main; main()", *arguments)


def install(logins: Logins, facts: Facts, *, with_uv: bool = False) -> Installed:
    if facts.system != "Linux" or not re.fullmatch(r"\w+", facts.architecture):
        raise RefusedError(
            f"the agent does not run on {facts.system} {facts.architecture}", "leave out hosts without Linux"
        )
    artifacts = []
    python = facts.python
    uv = None
    with _gathering:  # so that the first host's thread does the work, and the rest find it done
        if python is None:
            artifact, program = dependencies.interpreter(facts)
            artifacts.append(artifact)
            python = f"{facts.cache}/{artifact.name}/{program}"
        if with_uv:
            artifact = dependencies.uv(facts)
            artifacts.append(artifact)
            uv = f"{facts.cache}/{artifact.name}/uv"
        artifact = dependencies.library(facts)
        artifacts.append(artifact)
    installed = Installed(python, f"{facts.cache}/{artifact.name}", uv)
    missing, is_checked = _missing(logins, facts, artifacts)
    for artifact in missing:
        _send(logins, facts, artifact)
    if missing or not is_checked:
        _check(logins, facts, installed)
    return installed


def install_python(logins: Logins, facts: Facts, version: str) -> str:
    """For a host that lacks this version. Gives the path of its program there."""
    with _gathering:
        artifact, program = dependencies.interpreter(facts, version)
    if _missing(logins, facts, [artifact])[0]:
        _send(logins, facts, artifact)
    return f"{facts.cache}/{artifact.name}/{program}"


def _python(installed: Installed, code: str, *arguments: str) -> str:
    code = f"import sys; sys.path.append({installed.library!a}); {code}"
    return "exec " + shlex.join([installed.python, "-I", "-S", "-X", "utf8", "-c", code, *arguments])


def _missing(logins: Logins, facts: Facts, artifacts: list[Artifact]) -> tuple[list[Artifact], bool]:
    """Also whether this host has been seen to run the last of them. Another with the same home may have sent it."""
    cache = shlex.quote(facts.cache)
    script = "\n".join(f"[ -e {cache}/{each.name}/{LAST_MEMBER} ] && echo {each.name}" for each in artifacts)
    script += f"\n[ -e {cache}/{artifacts[-1].name}/{_CHECKED} ] && echo checked"
    present = logins.run(facts.target, script).stdout.split()
    return [
        artifact for artifact in artifacts if artifact.name.encode() not in present
    ], b"checked" in present


def _send(logins: Logins, facts: Facts, artifact: Artifact) -> None:
    flags = "-xzof" if facts.has_gzip else "-xof"
    settings = f"cache={shlex.quote(facts.cache)} name={artifact.name} last={LAST_MEMBER} flags={flags}"
    archive = artifact.archive()
    with archive.open("rb") if facts.has_gzip else cast(IO[bytes], gzip.open(archive)) as stream:
        done = logins.run(facts.target, settings + _UNPACK, stdin=stream, timeout_s=_COPY_TIMEOUT_S)
    if done.returncode:
        raise RefusedError(
            f"cannot copy the agent to {facts.cache}: {last_line(done.stderr)}",
            "make room there, or set XDG_CACHE_HOME on the host",
        )


def _check(logins: Logins, facts: Facts, installed: Installed) -> None:
    """A noexec home or an unsuitable build shows here, as a reason, and not later as a silent agent."""
    trial = _python(installed, "import ctypes, msgspec, psutil, uvloop, rota")
    mark = f"{shlex.quote(installed.library)}/{_CHECKED}"
    done = logins.run(facts.target, f"rm -f {mark}; ({trial}) || exit; touch {mark}; true")
    if done.returncode:
        raise RefusedError(
            f"the agent's Python does not run there: {last_line(done.stderr)}",
            f"programs in {facts.cache} must be allowed to run; if they are damaged, remove it",
        )


def last_line(stderr: bytes) -> str:
    return stderr.decode(errors="replace").strip().rpartition("\n")[2][:300] or "it gave no reason"
