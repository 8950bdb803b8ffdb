"""Debian's OpenStack, started from the chroot that `.ci/install-openstack` makes. This runs in the box, as root."""

import json
import subprocess
from pathlib import Path

import openstack
import requests

from engines.openstack import inventory
from support.clusters import until

_ROOT = Path("/run/openstack/root")
_PATIENCE_S = 400
_ENDPOINTS = {
    "compute": f"{inventory.NOVA_PORT}/v2.1",
    "image": "9292",
    "network": "9696",
    "placement": "8778",
    "volumev3": "8776/v3/%(project_id)s",
}


class Site:
    def __init__(self, tree):
        self._start(tree)
        self._admin = _connect("admin", "admin", "admin")
        self._own = _connect("admin", "admin", inventory.PROJECTS[0])
        self._stock()

    def servers(self):
        found = self._admin.compute.get("/servers/detail?all_tenants=1", microversion="2.67").json()[
            "servers"
        ]
        return [each | {"user_data": each["OS-EXT-SRV-ATTR:user_data"]} for each in reversed(found)]

    def leftovers(self):
        ports = [port.id for port in self._admin.network.ports()]
        volumes = [volume.size for volume in self._own.block_storage.volumes() if volume.name != "kept"]
        return {"ports": len(ports), "volumes": volumes}

    def stop(self, key):
        self._admin.compute.post(f"/servers/{key}/action", json={"os-stop": None})

    def delete(self, key):
        self._admin.compute.delete_server(key)

    def rename(self, key, name):
        self._admin.compute.update_server(key, name=name)

    def set_quota(self, cores):
        self._admin.compute.put(
            f"/os-quota-sets/{self._own.current_project_id}", json={"quota_set": {"cores": cores}}
        )

    def set_password(self, password):
        """Which also revokes the user's tokens."""
        self._admin.identity.update_user(self._user, password=password)
        until(lambda: _logs_in(password))  # those of this very second count as revoked

    def slow_volumes(self, slow):
        mark = _ROOT / "tmp/slow-volumes"
        mark.touch() if slow else mark.unlink(missing_ok=True)

    def _start(self, tree):
        """On an overlay, so that each run begins with the same databases."""
        code = f"""mkdir -p {_ROOT}; cd {_ROOT.parent}; mkdir upper work
            mount -t overlay -o lowerdir={tree},upperdir=upper,workdir=work overlay root
            mount -t proc proc root/proc; mount --rbind /dev root/dev; cp /etc/hosts root/etc
            chroot root /root/services.sh start"""
        subprocess.run(["bash", "-ec", code], check=True)
        _await_port(5000)
        identity = _connect("admin", "admin", "admin").identity
        for kind, rest in _ENDPOINTS.items():
            service = identity.create_service(name=kind, type=kind)
            url = f"http://127.0.0.1:{rest}"
            identity.create_endpoint(service_id=service.id, interface="public", region_id="lab", url=url)
        self._user = identity.create_user(name="tester", password=inventory.PASSWORD, domain_id="default")
        admin = identity.find_user("admin")
        for name in inventory.PROJECTS:
            project = identity.create_project(name=name, domain_id="default")
            identity.assign_project_role_to_user(project, self._user, identity.find_role("member"))
            identity.assign_project_role_to_user(project, admin, identity.find_role("admin"))
        for rest in _ENDPOINTS.values():
            _await_port(rest.partition("/")[0])
        subprocess.run(["chroot", _ROOT, "/root/services.sh", "start_computing"], check=True)

    def _stock(self):
        cloud = self._own
        for name, flavor in inventory.FLAVORS.items():
            made = cloud.compute.create_flavor(name=name, **{k: flavor[k] for k in ("vcpus", "ram", "disk")})
            cloud.compute.create_flavor_extra_specs(made, flavor["extra_specs"])
        for number, name in enumerate(inventory.NETWORKS):
            network = cloud.network.create_network(name=name, provider_network_type="local")
            cloud.network.create_subnet(network_id=network.id, ip_version=4, cidr=f"10.9.{number}.0/24")
        storage = cloud.block_storage
        until(lambda: [*storage.backend_pools()], _PATIENCE_S)
        volume = storage.wait_for_status(storage.create_volume(name="kept", size=5), interval=1)
        storage.set_volume_bootable_status(volume, True)
        snapshot = storage.wait_for_status(storage.create_snapshot(volume_id=volume.id), interval=1)
        for name in inventory.IMAGES:
            image = {"name": name, "disk_format": "raw", "container_format": "bare"}
            if name == "snapshot":
                mapping = json.dumps(inventory.snapshot_mapping(snapshot.id))
                image |= {"block_device_mapping": mapping, "bdm_v2": "True", "root_device_name": "/dev/vda"}
            key = cloud.image.post("/images", json=image | {"min_disk": inventory.IMAGE_GIB}).json()["id"]
            if name != "empty":
                headers = {"Content-Type": "application/octet-stream"}
                cloud.image.put(f"/images/{key}/file", data=b"\0" * 512, headers=headers, raise_exc=True)
        until(lambda: [*cloud.compute.hypervisors()], _PATIENCE_S)


def _connect(user, password, project):
    auth = {"auth_url": inventory.AUTH_URL, "username": user, "password": password, "project_name": project}
    auth |= {"user_domain_id": "default", "project_domain_id": "default"}
    return openstack.connect(auth=auth, load_yaml_config=False, load_envvars=False)


def _logs_in(password):
    token = _connect("tester", password, inventory.PROJECTS[0]).auth_token
    return requests.get(f"{inventory.AUTH_URL}/auth/projects", headers={"X-Auth-Token": token}).ok


def _await_port(port):
    def answers():
        try:
            return requests.get(f"http://127.0.0.1:{port}").status_code < 500
        except requests.ConnectionError:
            return False

    until(answers, _PATIENCE_S)
