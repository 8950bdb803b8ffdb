"""Machines on an OpenStack cloud, which calls them servers, and their instance types flavours.

Nova has no client token and allows equal names. So a launch first looks for its name, and servers that share one
all the same are one machine. A server that has powered off or failed stays, with its quota, until it is deleted.
Nova makes its port and its volumes and deletes them with it, so a server is all that there is to find again.
"""

import base64
import contextlib
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec import field

from rota.errors import RefusedError, RotaError
from rota.model.cluster.clouds import USUAL_ARCH, Blame, InstanceType, Shape
from rota.model.cluster.pools import Phase, Sighting
from rota.pools.cloud import booting, calls, launching
from rota.pools.cloud.launching import Text
from rota.pools.contract import LaunchRefusedError, Order, Place, PoolFullError
from rota.pools.openstack import disks
from rota.pools.openstack.api import AnsweredError, Api, Json

_Sightings = list[Sighting]  # within `Kind`, `list` is a method
_DELETED_LATELY = timedelta(minutes=15)
_CONSOLE_LINES = 100
_GONE = ("DELETED", "SOFT_DELETED")
# In any other state, such as one of a migration, the server runs on or will again.
_ENDED = (*_GONE, "ERROR", "SHUTOFF", "PAUSED", "SUSPENDED", "SHELVED", "SHELVED_OFFLOADED", "RESCUE")
_OF_A_QUOTA = re.compile(r"quota|maximum number of|LimitExceeded", re.IGNORECASE)
_OF_A_SETTING = re.compile(r"key_name|keypair|availability zone|security.group|volume type", re.IGNORECASE)
_NOT_A_GPU = re.compile(r"nvme|ssd|fpga|qat|mlx|infiniband|(\b|_)(ib|nic|net)(\b|_|\d)", re.IGNORECASE)


class Options(launching.Options, frozen=True):
    cloud: Text | None = None  # in clouds.yaml
    clouds_file: Text | None = None
    auth: dict[str, str] = field(default_factory=dict)  # in place of both, as that file has it for a password
    network: Text | None = None  # a name or an id
    volume_type: Text | None = None
    config_drive: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_tags(most=125, key_length=255, value_length=255)  # Nova's usual quota is 128
        if self.auth and (self.cloud or self.clouds_file):
            raise ValueError("give either `auth`, or `cloud` and `clouds_file`")
        if self.auth and not self.auth.get("auth_url", "").startswith(("https://", "http://")):
            raise ValueError("`auth` needs an `auth_url` that starts with https:// or http://")
        if self.clouds_file and not self.clouds_file.startswith(("/", "~")):
            raise ValueError("`clouds_file` needs a full path")


class Kind:
    def __init__(self, place: Place, options: Options) -> None:
        assert place.spec.cloud
        self._place, self._options, self._cloud = place, options, place.spec.cloud
        self._api = Api(options.cloud, options.clouds_file, options.auth, options.region, options.ca_bundle)
        self._home = place.directory / "project"  # where its machines are, while it has any
        self._last_words: dict[str, str] = {}  # by name. A console goes with its server

    def launch(self, order: Order) -> None:
        assert order.boot
        with launching.blaming_the_pool():
            project = self._project()
            if self._servers(tag=order.name, pattern=f"^{order.name}$"):
                return
            request = self._request(order, order.boot.shape)
            self._home.write_text(project)
            try:
                self._api.call(lambda cloud: cloud.compute.create_server(**request))
            except AnsweredError as error:
                raise self._refusal(error, order.boot.shape) from None

    def list(self) -> list[Sighting]:
        project = self._project()
        seen = self._servers(tag=launching.pool_label(self._place), pattern=f"^{self._place.prefix}")
        self._delete_dead_twins(seen)
        if all(each.gone for each in seen):
            self._home.unlink(missing_ok=True)
        elif not self._home.exists():
            self._home.write_text(project)
        names = {each.name for each in seen}
        self._last_words = {name: said for name, said in self._last_words.items() if name in names}
        return calls.machines(seen)

    def terminate(self, machine: Sighting) -> None:
        calls.for_each_instance(machine, lambda key: self._delete(machine.name, key))

    def last_words(self, name: str) -> str:
        return self._last_words.pop(name, "")

    def describe(self, names: tuple[str, ...]) -> tuple[InstanceType, ...]:
        return tuple(map(_instance_type, names, self._flavors(names)))

    def _project(self) -> str:
        """New credentials may be of another project, in whose listing the machines would seem to have gone."""
        project = str(self._api.call(lambda cloud: cloud.session.get_project_id()))
        if self._home.exists() and (home := self._home.read_text()) not in ("", project):
            raise RefusedError(
                f"its machines are in the project {home}, but its credentials are now for {project}",
                f"put the old ones back, or delete those servers yourself and then {self._home}",
            )
        return project

    def _servers(self, *, tag: str, pattern: str) -> _Sightings:
        """A live one is known by its tag, since it may be renamed. A deleted one has only its name."""
        since = (datetime.now(UTC) - _DELETED_LATELY).isoformat(timespec="seconds")
        live = map(self._with_fault, self._api.servers({"tags": tag}))
        changed = self._api.servers({"name": pattern, "changes-since": since})
        deleted = [server for server in changed if server["status"] in _GONE]
        latest = {server["id"]: _sighting(server) for server in (*live, *deleted)}
        return [each for each in latest.values() if re.match(pattern, each.name)]

    def _with_fault(self, server: Json) -> Json:
        """A listing leaves out that of some, such as those for which there was no host."""
        if server["status"] == "ERROR" and "fault" not in server:
            return self._server(server["id"]) or server
        return server

    def _delete_dead_twins(self, seen: _Sightings) -> None:
        """A token works once, so a second server powers off. It would hold its quota until the first ends."""
        running = {each.name for each in seen if each.phase is Phase.RUNNING}
        for each in seen:
            if each.name in running and each.phase is Phase.ENDED and not each.gone:
                with contextlib.suppress(RotaError):  # the next listing tries again
                    self._delete(each.name, each.id)

    def _server(self, key: str) -> Json | None:
        try:
            return dict(self._api.read(f"/servers/{key}")["server"])
        except AnsweredError as error:
            if error.status != 404:
                raise
        return None

    def _delete(self, name: str, key: str) -> None:
        if not (server := self._server(key)):
            return
        # Cinder cannot delete a volume that it is still filling, and Nova would not try again.
        if server.get("OS-EXT-STS:task_state") == "block_device_mapping" and not server["image"]:
            raise RefusedError("the cloud is still making its volume")
        if volume := disks.abandoned_volume(server):
            try:
                self._api.call(lambda cloud: cloud.block_storage.delete_volume(volume))
            except AnsweredError as error:
                raise RefusedError(f"its volume {volume} must go first: {error}") from None
        with contextlib.suppress(RotaError):
            said = self._api.call(lambda cloud: cloud.compute.get_server_console_output(key, _CONSOLE_LINES))
            self._last_words[name] = booting.last_words(said.get("output") or "")
        self._api.call(lambda cloud: cloud.compute.delete_server(key))

    def _request(self, order: Order, shape: Shape) -> Json:
        options = self._options
        user_data = launching.user_data(self._place, order, options)
        [flavor] = self._flavors((shape.type.name,))
        request = {
            "name": order.name,
            "tags": [launching.pool_label(self._place), order.name],
            "metadata": launching.tags(self._place, order, options),
            "flavor_id": flavor.id,
            "user_data": base64.b64encode(user_data.encode()).decode(),
            "networks": self._networks(shape),
            "security_groups": [{"name": group} for group in options.security_groups],
            "key_name": options.key_name,
            "availability_zone": options.zone,
            "has_config_drive": options.config_drive,
            **disks.boot_disks(self._image(shape), flavor, shape.disk_bytes, options.volume_type),
        }
        return {key: value for key, value in request.items() if value}

    def _flavors(self, names: tuple[str, ...]) -> Sequence[Any]:
        listed = self._api.call(lambda cloud: [*cloud.compute.flavors()])
        known = {each.id: each for each in listed} | {each.name: each for each in listed}
        if unknown := [name for name in names if name not in known]:
            others = ", ".join(each.name for each in listed[:30])
            raise LaunchRefusedError(f"the cloud has no flavour {unknown[0]}, only {others}", Blame.SHAPE)
        return [known[name] for name in names]

    def _image(self, shape: Shape) -> Any:
        try:
            image = self._api.call(lambda cloud: cloud.image.find_image(shape.image))
        except AnsweredError as error:
            raise LaunchRefusedError(error.message, Blame.IMAGE) from None
        if not image:
            raise LaunchRefusedError(f"the cloud has no image {shape.image}", Blame.IMAGE)
        unready = None if image.status == "active" else image.status
        launching.check_image(shape, unready=unready, system=image.os_type)
        return image

    def _networks(self, shape: Shape) -> Any:
        wanted = launching.network_of(shape, self._cloud, self._options.network)
        if not wanted:
            return "auto"
        try:
            network = self._api.call(lambda cloud: cloud.network.find_network(wanted, ignore_missing=False))
        except AnsweredError as error:
            raise LaunchRefusedError(error.message, Blame.SHAPE if shape.network else Blame.POOL) from None
        return [{"uuid": network.id}]

    def _refusal(self, error: AnsweredError, shape: Shape) -> RefusedError:
        """Nova has no codes for these. The pool is blamed only for what no job's options can have caused."""
        said = error.message
        if error.status in (403, 413) and _OF_A_QUOTA.search(said):
            if launching.is_modest(shape, self._cloud) and shape.disk_bytes <= self._cloud.disk_bytes:
                return PoolFullError(said)
            return LaunchRefusedError(said, Blame.SHAPE)
        if "Multiple possible networks" in said:
            said += " Set the pool's network."
        if _OF_A_SETTING.search(said) or ("network" in said.lower() and shape.network is None):
            return LaunchRefusedError(said, Blame.POOL)
        return LaunchRefusedError(said, Blame.SHAPE)


def _sighting(server: Json) -> Sighting:
    key, status = server["id"], server["status"]
    name = server["metadata"].get(launching.MACHINE_TAG, server["name"])
    if status in _ENDED:
        said = calls.one_line(server.get("fault", {}).get("message")) or f"it is {status.lower()}"
        return Sighting(name, key, Phase.ENDED, said, gone=status in _GONE)
    return Sighting(name, key, Phase.QUEUED if status == "BUILD" else Phase.RUNNING)


def _instance_type(name: str, flavor: Any) -> InstanceType:
    specs = flavor.extra_specs or {}
    gpus = sum(int(specs.get(f"resources:{kind}", 0)) for kind in ("VGPU", "PGPU"))
    for alias, count in re.findall(r"([^:,]+):\s*(\d+)", specs.get("pci_passthrough:alias", "")):
        if not _NOT_A_GPU.search(alias):  # each site names its devices as it likes
            gpus += int(count)
    is_arm = specs.get("trait:HW_ARCH_AARCH64") == "required"
    arch = "aarch64" if is_arm else USUAL_ARCH
    return InstanceType(name, cpus=flavor.vcpus, memory_bytes=flavor.ram << 20, gpus=gpus, arch=arch)
