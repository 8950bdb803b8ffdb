"""What slots take from the node: directories, cgroups and cores, and how all of it is taken back."""

import contextlib
import logging
import os
import shutil
import signal
import socket
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import platformdirs
from msgspec.structs import replace

from rota.agent import hardware
from rota.agent.setups import Setup
from rota.model.environment import SLOT_MARKER
from rota.runner.cgroups import Cgroups
from rota.runner.directory import Directory, Place
from rota.wire.addresses import encode_token
from rota.wire.slots import Open

log = logging.getLogger(__name__)
_CACHE_S = 3_600


class Workspace:
    def __init__(self, setup: Setup) -> None:
        self.cgroup_parents = hardware.cgroup_parents() if setup.options.use_cgroups else []
        self._setup, self._root = setup, setup.root
        # A borrowed host's directory goes with the loan, and an environment is too dear to build each time.
        self.environments = (
            platformdirs.user_cache_path("rota") if setup.lease_s else setup.root
        ) / "environments"
        self._places: dict[int, Place] = {}
        (self._root / "runners").mkdir(mode=0o700, exist_ok=True)

    def scratch(self) -> str:
        chosen = self._setup.options.scratch or os.environ.get("TMPDIR", "")
        return os.path.abspath(chosen) if self._setup.options.scratch or os.path.isdir(chosen) else "/tmp"

    def incarnation(self) -> str:
        path = self._root / "runners" / "incarnation"  # beside what it vouches for
        if not path.exists():
            path.write_text(os.urandom(8).hex())
        return f"{path.read_text()}.{hardware.boot_id()}"

    def directories(self) -> list[Directory]:
        return [Directory(path) for path in (self._root / "runners").iterdir() if path.is_dir()]

    def new_directory(self) -> Directory:
        directory = Directory(self._root / "runners" / os.urandom(8).hex())
        directory.path.mkdir(mode=0o700)
        return directory

    def adopt(self, place: Place) -> None:
        self._places[place.slot] = place

    def prepare(self, opened: Open, directory: Directory) -> Place:
        setup, name = self._setup, f"rota-{directory.path.name}"
        scratch = os.path.join(self.scratch(), name)
        env = {
            **dict.fromkeys(("TMPDIR", "TMP", "TEMP"), f"{scratch}/tmp"),
            "HOME": os.path.expanduser("~"),
            "HOSTNAME": socket.gethostname(),
            "CUDA_VISIBLE_DEVICES": "",
            "ROTA_NODE": setup.name,
            SLOT_MARKER: directory.path.name,
        }
        if setup.home:
            env["ROTA_HOME"] = str(setup.home.path)
        else:
            env["ROTA_TOKEN"] = encode_token("login", replace(setup.address, secret=opened.secret))
        if not opened.shares_disk:
            env["PATH"] = os.environ.get("PATH", os.defpath)
        taken = Counter(core for place in self._places.values() for core in place.cores)
        cores = sorted(hardware.cores(), key=taken.__getitem__)[: opened.request.cpus]
        cgroups = [str(parent / name) for parent in self.cgroup_parents]
        blobs, most = str(self._root / "blobs" / opened.owner), setup.options.max_transfer_bytes
        place = Place(
            opened.slot, opened.job, opened.owner, setup.name, cores, cgroups, blobs, scratch, env, most
        )
        directory.write_place(place)  # first, so that a crash leaves nothing that is not named there
        self.adopt(place)
        os.mkdir(scratch, mode=0o700)
        try:
            Cgroups(cgroups).create(opened.request.cpus, opened.request.memory_bytes)
        except OSError as error:
            log.warning("slot %d is watched instead, as its cgroup cannot be set up: %s", opened.slot, error)
            Cgroups(cgroups).destroy()
            place = replace(place, cgroups=[])
            directory.write_place(place)
        return place

    def release(self, place: Place) -> None:
        self._places.pop(place.slot, None)

    def sweep_blobs(self, in_use: Collection[Path]) -> None:
        """Beside the server a blob costs nothing to get again. Elsewhere the next job may well want it."""
        for path in (self._root / "blobs").glob("*/*"):
            with contextlib.suppress(FileNotFoundError):
                linked = self._setup.home and not path.name.startswith("tmp")
                if path not in in_use and (linked or time.time() - path.stat().st_mtime > _CACHE_S):
                    path.unlink()


def clear(directory: Directory, place: Place | None, building: bool = False) -> None:
    """End every process that a runner left, and remove its cgroups and scratch directory."""
    if place:
        Cgroups(place.cgroups).destroy()
    if building or not directory.closed.exists():
        _kill_marked(directory.path.name)
    if place:
        remove_tree(Path(place.scratch))


def remove_tree(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if path.is_dir() and not path.is_symlink():  # a task left a directory that cannot be written to
        for parent, names, _ in os.walk(path):
            for name in names:
                if not os.path.islink(inner := os.path.join(parent, name)):
                    with contextlib.suppress(OSError):
                        os.chmod(inner, 0o700)
        shutil.rmtree(path, ignore_errors=True)


def _kill_marked(marker: str) -> None:
    import psutil

    while True:
        marked = [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(SLOT_MARKER) == marker
        ]
        if not marked:
            return
        for process in marked:
            with contextlib.suppress(psutil.Error):
                process.suspend()  # so that it forks no child that the listing misses
                for doomed in (*process.children(recursive=True), process):
                    with contextlib.suppress(psutil.Error):
                        doomed.send_signal(signal.SIGKILL)
        time.sleep(0.01)
