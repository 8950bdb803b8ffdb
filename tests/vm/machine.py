"""The machine of `disk.py`, booted by emulation in a box, so that it has no route out.

What it writes lasts until it is switched off.
"""

import compileall
import contextlib
import json
import shlex
import subprocess
import tarfile
from pathlib import Path

from vm.disk import SITE_PACKAGES

import rota

from engines.box import Box
from support.clusters import until

PATIENCE_S = 900  # emulation is some twenty times slower, and far more on a busy machine
_PORT = 2222
_KERNEL_OPTIONS = (
    "root=/dev/vda rw console=ttyS0 quiet mitigations=off apparmor=0 cryptomgr.notests "
    "systemd.getty_auto=no systemd.default_timeout_start_sec=900"
)


def gated(name):
    """Shell code that notes each of its starts in NAME.started, and then waits for NAME.gate."""
    return f"echo $$ >> {name}.started; until ls | grep -qx {name}.gate; do sleep 1; done"


def hog(megabytes, then="pass"):
    return shlex.join(["python3", "-c", f"import time; hoard = b'x' * ({megabytes} << 20); {then}"])


@contextlib.contextmanager
def booted(directory):
    with Box("emulator") as box:
        console = box.directory / "console"
        emulator = [
            *(
                "qemu-system-x86_64",
                "-accel",
                "tcg,tb-size=256",
                "-cpu",
                "Nehalem",
                "-smp",
                "2",
                "-m",
                "1536",
            ),
            *("-nodefaults", "-display", "none", "-daemonize", "-serial", f"file:{console}"),
            *("-kernel", f"{directory}/kernel", "-initrd", f"{directory}/initrd"),
            *("-append", _KERNEL_OPTIONS, "-device", "virtio-rng-pci"),
            *("-drive", f"file={directory}/disk,format=raw,if=virtio,snapshot=on"),
            *("-nic", f"user,model=virtio-net-pci,restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:{_PORT}-:22"),
        ]
        box.shell(f"TMPDIR={box.directory} {shlex.join(emulator)}")
        ssh = [
            *(*box.enter("root"), "ssh", "-F", "none", "-p", str(_PORT), "-i", f"{directory}/key"),
            *("-o", f"UserKnownHostsFile={directory}/known_hosts", "-o", "BatchMode=yes"),
            *("-o", "ConnectTimeout=60"),
        ]
        machine = Machine(ssh)
        try:
            until(lambda: machine.run("root", "true", status=None).returncode == 0, PATIENCE_S)
        except AssertionError:
            raise AssertionError(f"the machine did not boot:\n{console.read_text()}") from None
        machine.root("systemctl is-system-running --wait; mountpoint /nfs")
        machine.install_rota()
        yield machine


class Machine:
    def __init__(self, ssh):
        self.ssh = ssh

    def run(self, account, code, *, status=0):
        """Log in, run shell code, and log out."""
        done = subprocess.run(
            self._login(account, code),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert status in (None, done.returncode), f"{code}\n{done.stdout}\n{done.stderr}"
        return done

    def root(self, code):
        return self.run("root", code).stdout.strip()

    def json(self, account, command):
        return json.loads(self.run(account, f"{command} --json").stdout)

    def wait_for(self, condition):
        """Until this shell code succeeds for root, whose logins keep nobody else's processes alive."""
        waiting = f"until {condition}; do sleep 1; done"
        self.root(f"timeout {PATIENCE_S // 3} bash -c {shlex.quote(waiting)}")

    def install_rota(self):
        source = Path(rota.__file__).parent
        compileall.compile_dir(source, quiet=1)  # of use there if this is the same Python
        unpack = f"cd {SITE_PACKAGES}; rm -rf rota; tar -x --no-same-owner; chmod -R a+rX rota"
        login = self._login("root", f"{unpack}; python3 -m compileall -q rota")
        with (
            subprocess.Popen(login, stdin=subprocess.PIPE) as unpacking,
            tarfile.open(fileobj=unpacking.stdin, mode="w|", format=tarfile.GNU_FORMAT) as archive,
        ):
            archive.add(source, "rota")
        assert unpacking.returncode == 0

    def _login(self, account, code):
        return [*self.ssh, f"{account}@127.0.0.1", f"exec bash -ec {shlex.quote(code)}"]
