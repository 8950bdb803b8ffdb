"""The host's side of bringing a submitter's environment along. The client runs each step over SSH.

- `look` says whether the host has the environment itself, and which Python a copy could use.
- `find` gives a copy that an earlier job has left.
- `begin` makes a directory, links in the files that earlier copies have too, and asks for the rest.
- `finish` unpacks those, and puts the copy's path in place of the original's.
"""

import contextlib
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import msgspec
from msgspec import Struct

from rota.host.environments import relocation, store
from rota.host.files import evidence
from rota.model.files.sites import Evidence

_MOST_EARLIER_COPIES = 8
_RECORD = ".rota-copy"
SITES = "lib/rota-sites"  # holds the directories of packages that the original finds outside itself
_ASK_BUILD = "import ctypes, ssl, sys; print(sys.implementation.cache_tag + sys.abiflags, sys.executable)"


class Original(Struct, frozen=True):
    prefix: str
    version: str  # major.minor
    build: str  # like cpython-311; compiled packages need the same
    evidence: Evidence | None


class Seen(Struct, frozen=True):
    is_here: bool  # the original itself, and its Python runs
    python: str | None
    store_id: str  # the same for hosts that share their environments


class Copy(Struct, frozen=True):
    name: str
    original: Original
    python: str | None  # None if the copy has its own, as conda's do
    sites: tuple[str, ...]  # the directories of packages in it, in the order of sys.path
    digests: dict[str, str]  # of its files, by path


class Begun(Struct, frozen=True):
    path: str
    missing: list[int]  # positions among the digests


def look(root: Path, original: Original) -> Seen:
    is_shared = original.evidence and evidence.reach(original.prefix, original.evidence)
    is_here = bool(is_shared and _suitable(f"{original.prefix}/bin/python", original))
    candidates = (sys.executable, f"python{original.version}", "python3")
    python = next(filter(None, (_suitable(candidate, original) for candidate in candidates)), None)
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (root / "id").symlink_to(os.urandom(8).hex())  # a link is made whole or not at all, on NFS too
    return Seen(is_here, python, os.readlink(root / "id"))


def begin(root: Path, copy: Copy) -> Begun:
    store.sweep(root, store.UNUSED_S)  # an agent for short jobs may never get to it
    earlier = _earlier_files(root)
    path = store.new(root, copy.name)
    (path / _RECORD).write_bytes(msgspec.json.encode(copy))
    for directory in {os.path.dirname(name) for name in copy.digests}:
        (path / directory).mkdir(parents=True, exist_ok=True)
    missing = [
        position
        for position, (name, digest) in enumerate(copy.digests.items())
        if (name, digest) not in earlier or not _link(f"{earlier[name, digest]}/{name}", f"{path}/{name}")
    ]
    return Begun(str(path), missing)


def finish(path: Path) -> None:
    """The files come on standard input."""
    with store.finishing(path):
        copy = _read_record(path)
        with tarfile.open(fileobj=sys.stdin.buffer, mode="r|gz") as tar:
            tar.extraction_filter = lambda member, _: member
            for member in tar:
                tar.extract(member, path)
                # A virtual environment names itself only in its programs.
                may_name_it = member.isfile() and (not copy.python or member.name.startswith("bin/"))
                if may_name_it and relocation.relocate(path / member.name, copy.original.prefix, str(path)):
                    copy.digests[member.name] = ""  # so that no later copy links it in
        if not all(os.path.lexists(f"{path}/{name}") for name in copy.digests):
            raise OSError("the copy was cut short")
        (path / _RECORD).write_bytes(msgspec.json.encode(copy))
        if copy.python:
            _make_virtual(path, copy.python, copy.original.version)
        _add_sites(path, copy)
        done = subprocess.run([path / "bin/python", "-I", "-c", ""], capture_output=True, text=True)
        if done.returncode:
            raise OSError(f"its Python does not run there: {' '.join(done.stderr.split())[-300:]}")


def _suitable(python: str, original: Original) -> str | None:
    """Its real path, if it can run the original's packages."""
    with contextlib.suppress(OSError):
        command = [python, "-I", "-S", "-c", _ASK_BUILD]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        build, _, executable = done.stdout.strip().partition(" ")
        if build == original.build:
            return os.path.realpath(executable)
    return None


def _earlier_files(root: Path) -> dict[tuple[str, str], Path]:
    """The copy that has each, by name and digest."""
    found: dict[tuple[str, str], Path] = {}
    for path in store.finished(root)[:_MOST_EARLIER_COPIES]:
        with contextlib.suppress(OSError, msgspec.DecodeError):  # it was built here
            found |= dict.fromkeys(_read_record(path).digests.items(), path)
    return found


def _read_record(path: Path) -> Copy:
    return msgspec.json.decode((path / _RECORD).read_bytes(), type=Copy)


def _link(source: str, target: str) -> bool:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        return False
    return True


def _make_virtual(path: Path, python: str, version: str) -> None:
    """As PEP 405 has it."""
    settings = f"home = {os.path.dirname(python)}\ninclude-system-site-packages = false\n"
    (path / "pyvenv.cfg").write_text(settings)
    (path / "bin").mkdir(exist_ok=True)
    for name in ("python", "python3", f"python{version}"):
        (path / "bin" / name).symlink_to(python)
    (path / "lib64").symlink_to("lib")


def _add_sites(path: Path, copy: Copy) -> None:
    [own] = (site for site in copy.sites if not site.startswith(SITES))
    before = [str(path / site) for site in copy.sites[: copy.sites.index(own)]]
    others = [str(path / site) for site in copy.sites if site != own]
    if others:
        steps = [
            'at = [p.endswith("site-packages") for p in sys.path].index(True)',
            f"sys.path[at:at] = {before!a}",
        ]
        steps += (f"site.addsitedir({site!a})" for site in others)
        (path / own).mkdir(parents=True, exist_ok=True)
        (path / own / "zz-rota-sites.pth").write_text(f"import site, sys; {'; '.join(steps)}\n")


def main() -> None:
    step, place = sys.argv[1], Path(sys.argv[2])
    answer: object = None
    try:
        if step == "look":
            answer = look(place, msgspec.json.decode(sys.stdin.buffer.read(), type=Original))
        elif step == "find":
            found = store.find(place, msgspec.json.decode(sys.stdin.buffer.read(), type=str))
            answer = found and str(found)
        elif step == "begin":
            answer = begin(place, msgspec.json.decode(sys.stdin.buffer.read(), type=Copy))
        else:
            finish(place)
    except (OSError, tarfile.TarError) as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(msgspec.json.encode(answer))
