"""What slots take from the node: an account, directories, cgroups and cores."""

import contextlib
import logging
import os
import pwd
import socket
from collections import Counter
from pathlib import Path

import platformdirs
from msgspec.structs import replace

from rota.agent.cache import Cache
from rota.agent.hardware import detection
from rota.agent.hardware.gpus import NodeGpus
from rota.agent.hardware.scratch_disk import ScratchDisk
from rota.agent.options import AgentConfig
from rota.agent.slots import accounts, cgroup_delegation, user_directories
from rota.agent.threads import patiently
from rota.errors import RefusedError
from rota.host import container_runtimes
from rota.host.home import boot_id, write_secret
from rota.model.cluster import containers, pod_memory
from rota.model.cluster.nodes import SlotRole
from rota.model.jobs.environment import SLOT_MARKER, TEMPORARY
from rota.runner import faults
from rota.runner.limits.cgroups import Cgroups
from rota.runner.slot_directory import NAME_BYTES, Account, Directory, SlotConfig
from rota.wire.addresses import encode_token
from rota.wire.slots import Open

log = logging.getLogger(__name__)


class Workspace:
    def __init__(self, agent_config: AgentConfig, gpus: NodeGpus, cpus: int) -> None:
        use_cgroups = agent_config.options.use_cgroups
        self.cgroups = cgroup_delegation.obtain() if use_cgroups else cgroup_delegation.Delegation()
        self._most_processes = detection.most_processes(self.cgroups.parents)
        self._agent_config = agent_config
        self._gpus = gpus
        pod_limit_bytes = detection.pod_limit_bytes()
        self.pod_task_bytes = pod_limit_bytes and pod_memory.for_tasks(pod_limit_bytes, cpus)
        self._root = agent_config.root
        # A leased node's directory goes with the lease, and an environment is too dear to build each time.
        lasting = platformdirs.user_cache_path("rota") if agent_config.lease_s else agent_config.root
        self.environments = lasting / "environments"
        self._configs: dict[int, SlotConfig] = {}
        self.runners = self._root / "runners"
        self.runners.mkdir(mode=0o700, exist_ok=True)
        self.user_directories = user_directories.UserDirectories(self._root / "commons")
        self.cache = Cache(self._root, self.user_directories, is_beside_server=bool(agent_config.home))
        self.disk = ScratchDisk(
            self._users_scratch if agent_config.isolates else self.scratch,
            agent_config.options.disk_bytes,
            self.runners / "disk",
            has_tasks=bool(self.directories()),
        )

    def scratch(self) -> str:
        chosen = self._agent_config.options.scratch or os.environ.get("TMPDIR", "")
        if self._agent_config.options.scratch or os.path.isdir(chosen):
            return os.path.abspath(chosen)
        if (
            self._agent_config.personal and not os.stat("/tmp").st_nlink
        ):  # a login's private one, gone with it
            own = self._root / "scratch"
            own.mkdir(mode=0o700, exist_ok=True)
            return str(own)
        return "/tmp"

    def incarnation(self) -> str:
        path = self.runners / "incarnation"  # beside what it vouches for
        if not path.exists():
            write_secret(path, os.urandom(8).hex().encode())
        return f"{path.read_text()}.{boot_id()}"

    def directories(self) -> list[Directory]:
        return [Directory(path) for path in self.runners.iterdir() if path.is_dir()]

    def new_directory(self) -> Directory:
        directory = Directory(self.runners / os.urandom(NAME_BYTES).hex())
        directory.path.mkdir(mode=0o700)
        return directory

    def adopt(self, config: SlotConfig) -> None:
        self._configs[config.slot] = config

    def with_setup(self, opened: Open) -> Open:
        setup = self._agent_config.setup
        return replace(opened, spec=setup.applied(opened.spec)) if setup else opened

    def user_for(self, opened: Open) -> pwd.struct_passwd | None:
        """The account to switch to, if any. Raises if this node does not run the owner's jobs."""
        user = accounts.choose(opened, self._agent_config.options) if self._agent_config.isolates else None
        flaw = user and user_directories.flaw(self._users_scratch())
        if flaw:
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
    ) -> SlotConfig:
        agent_config = self._agent_config
        name = f"rota-{directory.path.name}"
        parent = self._users_scratch() if user else self.scratch()
        scratch = os.path.join(parent, name)
        cgroups = [str(each / name) for each in self.cgroups.parents]
        taken = Counter(core for config in self._configs.values() for core in config.cores)
        least_taken = sorted(detection.cores(), key=taken.__getitem__)
        config = SlotConfig(
            opened.slot,
            opened.job,
            opened.owner,
            agent_config.name,
            cores=least_taken[: opened.request.cpus],
            cgroups=cgroups,
            blobs=str(self._root / "blobs" / opened.owner),
            scratch=scratch,
            spool=str(directory.path),
            env=self._variables(opened, scratch) | {SLOT_MARKER: directory.path.name},
            max_transfer_bytes=agent_config.options.max_transfer_bytes,
            gpus=opened.gpus,
            pod_task_bytes=self.pod_task_bytes,
            may_blame_node=may_be_blamed,
            setup_scratch=self._setup_scratch(opened),
            disk_bytes=0 if opened.role is SlotRole.SETUP else opened.request.disk_bytes or 0,
        )
        if user:
            config = self._for_user(config, user, parent)
        if opened.spec.container:
            config = _for_container(config, opened.spec.container, parent)
        directory.write_config(config)  # first, so that a crash leaves nothing that is not named there
        self.adopt(config)
        if config.account:
            user_directories.make_for(config.account, Path(scratch))
            user_directories.make_for(config.account, Path(config.spool))
        else:
            os.mkdir(scratch, mode=0o700)
        if not _create_cgroups(opened, Cgroups(cgroups), self._most_processes):
            config = replace(config, cgroups=[])
            directory.write_config(config)
        return config

    def config_of(self, slot: int) -> SlotConfig | None:
        return self._configs.get(slot)

    def fault(self) -> str | None:
        return faults.find(self._root / "runners", self.scratch())

    async def bookable_disk_bytes(self) -> int:
        booked = {config.scratch: config.disk_bytes for config in self._configs.values() if config.disk_bytes}
        return await patiently(self.disk.measure, booked)

    def release(self, config: SlotConfig) -> None:
        self._configs.pop(config.slot, None)

    def _setup_scratch(self, opened: Open) -> str | None:
        """Where a forked worker finds the slot in the setup role. This is all that the agent knows of roles."""
        if opened.is_forked and opened.setup_slot in self._configs:
            return self._configs[opened.setup_slot].scratch
        return None

    def _users_scratch(self) -> str:
        """Root's TMPDIR may well be for root alone."""
        scratch = os.path.realpath(self.scratch())
        if self._agent_config.options.scratch or not user_directories.flaw(scratch):
            return scratch
        return os.path.realpath("/tmp")

    def _variables(self, opened: Open, scratch: str) -> dict[str, str]:
        agent_config = self._agent_config
        of_engine = agent_config.setup.scratch_names if agent_config.setup else ()
        env = {
            **dict.fromkeys((*TEMPORARY, *of_engine), f"{scratch}/tmp"),
            "HOME": os.path.expanduser("~"),
            "HOSTNAME": socket.gethostname(),
            **self._gpus.variables(opened.gpus),
            "ROTA_NODE": agent_config.name,
        }
        if opened.gpus:
            env["ROTA_GPUS"] = f"{opened.request.gpus or len(opened.gpus):g}"
        if agent_config.home:
            env["ROTA_HOME"] = str(agent_config.home.path)
        else:
            env["ROTA_TOKEN"] = encode_token("login", replace(agent_config.address, secret=opened.secret))
        if not opened.shares_disk:
            env["PATH"] = os.environ.get("PATH", os.defpath)
        return env

    def _for_user(self, config: SlotConfig, user: pwd.struct_passwd, scratch: str) -> SlotConfig:
        environments = self.user_directories.directory(scratch, "environments") / str(user.pw_uid)
        groups = accounts.groups_of(user)
        account = Account(user.pw_uid, user.pw_gid, groups, accounts.login_path(), str(environments))
        with contextlib.suppress(FileExistsError):
            user_directories.make_for(account, environments)
        env = config.env | {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
        if "PATH" in env:
            setup = self._agent_config.setup
            env["PATH"] = setup.path_from(account.path) if setup else account.path
        return replace(
            config,
            account=account,
            env=env,
            blobs=str(self.user_directories.directory(scratch, "blobs", str(user.pw_uid))),
            spool=str(self.user_directories.directory(scratch, "desks") / env[SLOT_MARKER]),
        )


def _for_container(config: SlotConfig, image: str, scratch: str) -> SlotConfig:
    """Images lie in the scratch directory, since runtimes cannot unpack them on a network disk."""
    programs = container_runtimes.find()
    program = next((programs[name] for name in containers.runtimes_for(image) if name in programs), "")
    account = config.account
    images = f"{account.environments}/images" if account else f"{scratch}/rota-images-{os.geteuid()}"
    return replace(config, container_program=program, images=images)


def _create_cgroups(opened: Open, cgroups: Cgroups, most_processes: int) -> bool:
    request = opened.request
    try:
        processes = detection.share_of_processes(most_processes, request.cpus)
        cgroups.create(request.cpus, request.memory_bytes, processes)
    except OSError as error:
        log.warning(
            "job=%d slot=%d is watched, as its cgroup cannot be set up: %s", opened.job, opened.slot, error
        )
        cgroups.destroy()
        return False
    return True
