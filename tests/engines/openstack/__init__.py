"""An OpenStack cloud inside a box, whose servers really boot from their user data.

It is Debian's own if OPENSTACK names the chroot that `.ci/install-openstack` made, and else a stand-in.
"""

import contextlib
import functools
import importlib.util
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import rota

from engines import box as boxes
from engines import ec2
from engines.lab_python import LabPython
from engines.openstack import hypervisor, inventory
from support import ssh_servers
from support.clusters import until

TREE = os.environ.get("OPENSTACK")


def unavailable():
    if not importlib.util.find_spec("openstack"):
        return "this lab needs the extra openstack"
    if not ssh_servers.STANDALONE_PYTHON:
        return "this lab needs STANDALONE_PYTHON to name a prefix"
    return boxes.unavailable("curl", "setsid")


class Lab:
    """`site` has the methods of `Site`, which are what the cloud's admin can see and do."""

    refused = {"key_name": "absent"}, "Invalid key_name"

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.box = stack.enter_context(boxes.Box("head"))
            self.directory = self.box.home()
            self.box.variables |= {"ROTA_OFFLINE": ec2.offer_python(self.box), "no_proxy": "*"}
            self.prefix = self.box.enter()
            self.python = stack.enter_context(LabPython.start(self.prefix))
            self._admin = stack.enter_context(LabPython.start(self.box.enter("root"), {"PATH": boxes.PATH}))
            self.site = _Remote(self._admin)
            (own := self.box.directory / "machines").mkdir(mode=0o700)
            site = ("real", [TREE]) if TREE else ("stand_in", [])
            self._admin.call(hypervisor.start, *site, own, self._of_machines())
            self.log_in()
            self.settings = {
                "kind": "openstack",
                "image": "debian",
                "instance_types": "small",
                "network": "campus",
            }
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        with self._stack:
            self.await_nothing_left()

    def log_in(self, password=inventory.PASSWORD, project=inventory.PROJECTS[0]):
        """Writes the tester's clouds.yaml."""
        auth = {"auth_url": inventory.AUTH_URL, "username": "tester", "password": password}
        auth |= {"project_name": project, "user_domain_id": "default", "project_domain_id": "default"}
        text = json.dumps({"clouds": {"lab": {"auth": auth, "region_name": "lab"}}})
        self.box.shell(
            f"umask 077; mkdir -p .config/openstack; echo '{text}' > .config/openstack/clouds.yaml", "tester"
        )
        return auth

    def instances(self, **_):
        """The oldest first, as Nova describes them."""
        return [SimpleNamespace(**each) for each in self.site.servers()]

    def queue(self):
        return [server.name for server in self.instances()]

    def kill(self, name):
        """As when a machine powers itself off."""
        self.site.stop(*(server.id for server in self.instances() if server.name == name))

    def seen_by_others(self):
        return self.box.seen_by_others()

    def unreachable(self):
        return self.box.blocking(inventory.NOVA_PORT)

    def boot(self, boots):
        self._admin.call(hypervisor.boot, boots)

    def await_nothing_left(self):
        until(lambda: not self.queue() and self.site.leftovers() == {"ports": 0, "volumes": []}, 100)

    def _of_machines(self):
        """They see the tester's home and this Python, as if their image had it."""
        mounts = {Path(rota.__file__).parents[1], Path(sys.prefix), Path(sys.base_prefix)} - {Path("/usr")}
        hook = "\n".join(f"mount --mkdir --bind $BOX{path} {path}" for path in sorted(mounts))
        return {"shared": self.directory, "address": self.box.address, "hook": hook, "with_python": "yes"}


class _Remote:
    def __init__(self, process):
        self._process = process

    def __getattr__(self, method):
        return functools.partial(self._process.call, hypervisor.call, method)
