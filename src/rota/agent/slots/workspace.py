"""What slots take from the node: an account, directories, cgroups and cores."""

import contextlib
import logging
import os
import pwd
import shutil
import socket
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import platformdirs
from msgspec.structs import replace

from rota.agent.hardware import detection
from rota.agent.options import Setup
from rota.agent.slots import accounts, cgroup_delegation, user_directories
from rota.errors import RefusedError
from rota.host.home import write_secret
from rota.model.jobs.environment import SLOT_MARKER
from rota.runner import faults
from rota.runner.directory import Account, Directory, Place
from rota.runner.limits.cgroups import Cgroups
from rota.wire.addresses import encode_token
from rota.wire.slots import Open

log = logging.getLogger(__name__)
_CACHE_S, _AMPLE_BYTES = 3_600, 20 << 30


class Workspace:
    def __init__(self, setup: Setup) -> None:
        self.cgroups = (
            cgroup_delegation.obtain() if setup.options.use_cgroups else cgroup_delegation.Delegation()
        )
        self._most_processes = detection.most_processes(self.cgroups.parents)
        self._setup, self._root = setup, setup.root
        # A borrowed host's directory goes with the loan, and an environment is too dear to build each time.
        self.environments = (
            platformdirs.user_cache_path("rota") if setup.lease_s else setup.root
        ) / "environments"
        self._places: dict[int, Place] = {}
        self.runners = self._root / "runners"
        self.runners.mkdir(mode=0o700, exist_ok=True)
        self.user_directories = user_directories.UserDirectories(self._root / "commons")

    def scratch(self) -> str:
        chosen = self._setup.options.scratch or os.environ.get("TMPDIR", "")
        if self._setup.options.scratch or os.path.isdir(chosen):
            return os.path.abspath(chosen)
        if self._setup.personal and not os.stat("/tmp").st_nlink:  # a login's private one, gone with it
            (own := self._root / "scratch").mkdir(mode=0o700, exist_ok=True)
            return str(own)
        return "/tmp"

    def incarnation(self) -> str:
        path = self.runners / "incarnation"  # beside what it vouches for
        if not path.exists():
            write_secret(path, os.urandom(8).hex().encode())
        return f"{path.read_text()}.{detection.boot_id()}"

    def directories(self) -> list[Directory]:
        return [Directory(path) for path in self.runners.iterdir() if path.is_dir()]

    def new_directory(self) -> Directory:
        directory = Directory(self.runners / os.urandom(8).hex())
        directory.path.mkdir(mode=0o700)
        return directory

    def adopt(self, place: Place) -> None:
        self._places[place.slot] = place

    def user_for(self, opened: Open) -> pwd.struct_passwd | None:
        """The account to switch to, if any. Raises if this node does not run the owner's jobs."""
        user = accounts.choose(opened, self._setup.options.allowed_accounts) if self._setup.isolates else None
        if user and (flaw := user_directories.flaw(self._users_scratch())):
            raise RefusedError(
                f"has no scratch directory for users, as {flaw}; start its agent with a --scratch like /tmp"
            )
        return user

    def prepare(
        self,
        opened: Open,
        directory: Directory,
        user: pwd.struct_passwd | None,
        *,
        may_be_blamed: bool = True,
    ) -> Place:
        setup, name = self._setup, f"rota-{directory.path.name}"
        parent = self._users_scratch() if user else self.scratch()
        scratch, cgroups = os.path.join(parent, name), [str(each / name) for each in self.cgroups.parents]
        taken = Counter(core for place in self._places.values() for core in place.cores)
        place = Place(
            opened.slot,
            opened.job,
            opened.owner,
            setup.name,
            cores=sorted(detection.cores(), key=taken.__getitem__)[: opened.request.cpus],
            cgroups=cgroups,
            blobs=str(self._root / "blobs" / opened.owner),
            scratch=scratch,
            desk=str(directory.path),
            env=self._variables(opened, scratch) | {SLOT_MARKER: directory.path.name},
            max_transfer_bytes=setup.options.max_transfer_bytes,
            gpus=opened.gpus,
            may_blame_node=may_be_blamed,
            setup_slot=self._places[opened.setup_slot].scratch if opened.setup_slot in self._places else None,
        )
        if user:
            place = self._for_user(place, user, parent)
        directory.write_place(place)  # first, so that a crash leaves nothing that is not named there
        self.adopt(place)
        if place.account:
            user_directories.make_for(place.account, Path(scratch))
            user_directories.make_for(place.account, Path(place.desk))
        else:
            os.mkdir(scratch, mode=0o700)
        try:
            processes = detection.share_of_processes(self._most_processes, opened.request.cpus)
            Cgroups(cgroups).create(opened.request.cpus, opened.request.memory_bytes, processes)
        except OSError as error:
            log.warning(
                "job=%d slot=%d is watched, as its cgroup cannot be set up: %s",
                opened.job,
                opened.slot,
                error,
            )
            Cgroups(cgroups).destroy()
            place = replace(place, cgroups=[])
            directory.write_place(place)
        return place

    def place_of(self, slot: int) -> Place | None:
        return self._places.get(slot)

    def fault(self) -> str | None:
        return faults.find(self._root / "runners", self.scratch())

    def is_short_of_room(self) -> bool:
        """Then the cache keeps nothing that is not in use."""
        with contextlib.suppress(OSError):
            disks = [
                shutil.disk_usage(cache) for cache in filter(None, (self._root, self.user_directories.path))
            ]
            return any(disk.free < min(disk.total // 2, _AMPLE_BYTES) for disk in disks)
        return False

    def release(self, place: Place) -> None:
        self._places.pop(place.slot, None)

    def sweep_blobs(self, in_use: Collection[Path], *, keep_unused: bool) -> None:
        """Beside the server a blob costs nothing to get again. Elsewhere the next job may well want it."""
        caches = {self._root: bool(self._setup.home)} | (
            {self.user_directories.path: False} if self.user_directories.path else {}
        )
        is_short = not keep_unused or self.is_short_of_room()
        for cache, linked in caches.items():
            for path in cache.glob("blobs/*/*"):
                with contextlib.suppress(FileNotFoundError):
                    cheap = (linked or is_short) and not path.name.startswith("tmp")
                    if path not in in_use and (cheap or abs(time.time() - path.lstat().st_mtime) > _CACHE_S):
                        path.unlink()

    def _users_scratch(self) -> str:
        """Root's TMPDIR may well be for root alone."""
        scratch = os.path.realpath(self.scratch())
        return (
            scratch
            if self._setup.options.scratch or not user_directories.flaw(scratch)
            else os.path.realpath("/tmp")
        )

    def _variables(self, opened: Open, scratch: str) -> dict[str, str]:
        setup = self._setup
        env = {
            **dict.fromkeys(("TMPDIR", "TMP", "TEMP"), f"{scratch}/tmp"),
            "HOME": os.path.expanduser("~"),
            "HOSTNAME": socket.gethostname(),
            "CUDA_VISIBLE_DEVICES": ",".join(opened.gpus),
            "ROTA_NODE": setup.name,
        }
        if opened.gpus:
            env["ROTA_GPUS"] = f"{opened.request.gpus or len(opened.gpus):g}"
        if setup.home:
            env["ROTA_HOME"] = str(setup.home.path)
        else:
            env["ROTA_TOKEN"] = encode_token("login", replace(setup.address, secret=opened.secret))
        if not opened.shares_disk:
            env["PATH"] = os.environ.get("PATH", os.defpath)
        return env

    def _for_user(self, place: Place, user: pwd.struct_passwd, scratch: str) -> Place:
        environments = self.user_directories.directory(scratch, "environments") / str(user.pw_uid)
        groups = accounts.groups_of(user)
        account = Account(user.pw_uid, user.pw_gid, groups, accounts.login_path(), str(environments))
        with contextlib.suppress(FileExistsError):
            user_directories.make_for(account, environments)
        env = place.env | {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
        return replace(
            place,
            account=account,
            env=env | {"PATH": account.path} if "PATH" in env else env,
            blobs=str(self.user_directories.directory(scratch, "blobs", str(user.pw_uid))),
            desk=str(self.user_directories.directory(scratch, "desks") / env[SLOT_MARKER]),
        )
