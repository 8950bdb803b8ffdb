"""Two clouds with EC2's API, served by moto inside a box, whose instances really boot from their user data.

A fault holds from the call that makes it until its `with` block ends, or until `reset`. Each takes `cloud`,
`image`, `type` and an access `key` to narrow it, `times` to limit it and `after` to spare the first calls.
"""

import contextlib
import importlib.util
import itertools
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import rota

from engines import box as boxes
from engines.lab_python import LabPython
from engines.login_node import LoginCluster
from support import ssh_servers

CLOUDS = {
    "east": {"region": "us-east-1", "images": ("ami-0000ea51", "ami-0000ea52")},
    "west": {"region": "us-west-2", "images": ("ami-0000be51", "ami-0000be52")},
}
UNKNOWN_IMAGE = "ami-0000dead"
_VARIABLES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "*",
}
_numbers = itertools.count()


def unavailable():
    if missing := [name for name in ("boto3", "moto", "flask_cors") if not importlib.util.find_spec(name)]:
        return f"the clouds' lab needs {missing[0]}, from the extras ec2 and test-ec2"
    if not ssh_servers.STANDALONE_PYTHON:
        return "the clouds' lab needs STANDALONE_PYTHON to name a prefix"
    return boxes.unavailable("curl", "setsid")


def offer_python(box):
    """A value for ROTA_OFFLINE there, with the Python that a server sends to its machines."""
    offline = ssh_servers.offline_folder(box.directory / "offline")
    [link] = Path(offline).iterdir()
    # Its prefix may be below a directory that the box has covered, or that only root can enter.
    if box.shell(f"test -x {link}/bin/python3 || echo closed", "tester"):
        link.unlink()
        shutil.copytree(ssh_servers.STANDALONE_PYTHON, link, symlinks=True)
    return offline


class Lab:
    """`hook` is bash that each machine runs as root before its user data, with the box's files under $BOX.

    On a `box` of the caller's, take `prefix` from this lab, or call `box.enter` again: it has new variables.
    """

    def __init__(self, box=None, hook=""):
        self.box = box
        self._hook = hook
        self.images = {name: cloud["images"] for name, cloud in CLOUDS.items()}

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.box = self.box or stack.enter_context(boxes.Box("head"))
            self.directory, self._own = self.box.home(), self.box.directory / "clouds"
            self.shared = self.box.directory / "shared"  # the one directory that machines see too
            self._own.mkdir(mode=0o700)
            self.shared.mkdir()
            self.shared.chmod(0o1777)
            self.box.variables |= _VARIABLES | {"ROTA_OFFLINE": offer_python(self.box)}
            self.prefix = self.box.enter()
            self.python = stack.enter_context(LabPython.start(self.prefix))
            self._start(stack)
            self.settings = self.settings_of("east")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def settings_of(self, cloud):
        where = {"kind": "ec2", "endpoint_url": self.endpoint_url, "region": CLOUDS[cloud]["region"]}
        where["metadata_url"] = "http://127.0.0.1:1"  # so that no machine asks at the real address
        return where | {"image": self.images[cloud][0], "instance_types": {"m5.large": 0.1}}

    def instances(self, cloud=None, *, ended=False):
        """Each has id, cloud, name, image, type, spot, tags, user_data, state, reason and the raw request."""
        found = (SimpleNamespace(**each) for each in self._call("instances"))
        return [i for i in found if cloud in (None, i.cloud) and (ended or i.state != "terminated")]

    def queue(self):
        return [instance.name for instance in self.instances()]

    def requests(self, action):
        return [request for request in self._call("requests") if request["Action"] == action]

    def console(self, instance):
        return self._call("console", instance.id)

    def disk(self, instance):
        """Holds the /etc, /opt, /var and so on of a machine, while it runs."""
        return self._own / instance.id / "disk"

    def network(self, cloud="east", group="workers"):
        """The ids of a subnet in a new network, and of a security group with this name there."""
        return self._call("network", cloud, group)

    def machines_have(self, *, hook=None, python=False):
        """For those that boot from now on."""
        self._call("set", hook=self._hook if hook is None else hook, with_python="yes" * python)

    def put(self, instance, state, code="Server.InternalError", message="Internal error"):
        """Into any state. Unless that is pending or running, its machine dies."""
        self._call("end", instance.id, state, code, message)

    def reclaim(self, instance):
        self.put(instance, "terminated", "Server.SpotInstanceTermination", "Spot instance termination")

    def reset(self):
        self._call("remove_faults", None)
        self.machines_have()
        for instance in self.instances():
            self.put(instance, "terminated")

    def failing(self, code, message="The lab says no", status=400, **narrowed):
        """Launches are refused, or calls of another `action`; None is every call."""
        return self._fault("fail", {"code": code, "message": message, "status": status}, **narrowed)

    def without_capacity(self, **narrowed):
        return self.failing("InsufficientInstanceCapacity", "There is not enough capacity", 500, **narrowed)

    def unreachable(self, **narrowed):
        return self.failing("Unavailable", "The service is unavailable", 503, action=None, **narrowed)

    def hanging(self, **narrowed):
        """Launches are made, and not answered until this ends."""
        return self._fault("hang", **narrowed)

    def losing_replies(self, **narrowed):
        """Launches are made, and their connections cut. The SDK tries three times."""
        return self._fault("lose", **narrowed)

    def listing_late(self, **narrowed):
        """Instances that are made meanwhile are not listed until this ends."""
        return self._fault("late", **narrowed)

    def never_booting(self, **narrowed):
        """Instances that are made meanwhile say that they run, and do nothing."""
        return self._fault("dead", **narrowed)

    def ignoring_tokens(self, **narrowed):
        return self._fault("no_tokens", **narrowed)

    def ignoring_tags(self, **narrowed):
        return self._fault("no_tags", **narrowed)

    def _fault(self, kind, more=(), *, cloud=None, action="RunInstances", times=None, after=0, **of_launch):
        names = {"image": "ImageId", "type": "InstanceType", "key": "AccessKey"}
        where = {"Action": action} | {names[name]: value for name, value in of_launch.items()}
        fault = {"kind": kind, "cloud": cloud, "where": where, "times": times, "after": after} | dict(more)
        self._call("add_fault", key := next(_numbers), fault)
        (ending := contextlib.ExitStack()).callback(self._call, "remove_faults", [key])
        return ending

    def _start(self, stack):
        for name in ("cloud.py", "machine.py"):  # the box may not see this directory
            shutil.copy(Path(__file__).with_name(name), self._own)
        program = ["MOTO_EC2_LOAD_DEFAULT_AMIS=false", sys.executable, self._own / "cloud.py"]
        self._process = stack.enter_context(
            subprocess.Popen(
                [*self.box.enter("root"), *program],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={"PATH": boxes.PATH},
            )
        )
        hidden = {str(Path(rota.__file__).parents[1]), sys.prefix, sys.base_prefix} - {"/usr", "/usr/local"}
        settings = {"directory": self._own, "clouds": CLOUDS, "hidden": sorted(hidden), "hook": self._hook}
        port = self._exchange(settings | {"shared": self.shared, "address": self.box.address})
        self.endpoint_url = f"http://127.0.0.1:{port}"

    def _call(self, method, *arguments, **options):
        return self._exchange((method, arguments, options))

    def _exchange(self, message):
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


class Head(LoginCluster):
    def add_pool(self, cloud="east", **more):
        """It has the cloud's name."""
        self.put_pool(cloud, self.lab.settings_of(cloud) | more)

    def close(self):
        super().close()
        self.lab.reset()
