"""A real HTCondor, on its fastest settings, from the Debian 13 tree that .ci/install-batch-engines makes.

Inside a chroot this machine's Python would be missing. So the box lays that tree's /usr under its own, and
that tree's libraries, which are newer and serve older programs too, over its own.
"""

import os
import shlex
from pathlib import Path

from engines import box
from engines.batch import BatchLab, replaced
from harness import until

_TREE = Path(os.environ.get("ENGINES", ""), "htcondor").absolute()
_SETTINGS = """RELEASE_DIR = /usr
LIBEXEC = /usr/libexec/condor
LOCAL_DIR = {home}
LOCK = {home}/lock
RUN = {home}/lock
CONDOR_IDS = 2930.2930
CONDOR_HOST = {address}
NETWORK_INTERFACE = {address}
SCHEDD_NAME = main@cluster
UID_DOMAIN = cluster
TRUST_UID_DOMAIN = true
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
SEC_DEFAULT_AUTHENTICATION = REQUIRED
ALLOW_READ = *
ALLOW_WRITE = *
ALLOW_DAEMON = *
ALLOW_NEGOTIATOR = *
ALLOW_ADMINISTRATOR = *
BASE_CGROUP =
MOUNT_UNDER_SCRATCH =
NUM_CPUS = 2
MEMORY = 4000
RUNBENCHMARKS = false
STARTD_DETECT_GPUS = false
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
NEGOTIATOR_MIN_INTERVAL = 1
SCHEDD_INTERVAL = 1
SCHEDD_MIN_INTERVAL = 1
UPDATE_INTERVAL = 1
PERIODIC_EXPR_INTERVAL = 1
SHADOW_QUEUE_UPDATE_INTERVAL = 1
CLAIM_WORKLIFE = 0
SUBMIT_REQUIREMENT_NAMES = Modest
SUBMIT_REQUIREMENT_Modest = RequestCpus <= 64
SUBMIT_REQUIREMENT_Modest_REASON = "no job may have more than 64 CPUs"
"""


def unavailable():
    if not (_TREE / "usr/sbin/condor_master").exists():
        return "this engine's lab needs ENGINES to name the directory that .ci/install-batch-engines filled"
    return box.unavailable()


class Lab(BatchLab):
    _SHOW_ALL = "condor_q -allusers -long; condor_history -long; condor_status -long"

    def _start(self):
        self.settings = {"kind": "htcondor", "cpus": 1}
        self.refused = {"options": ["universe = nowhere"]}, "nowhere"
        home = self.box.home("root")
        (home / "daemons.conf").write_text(_SETTINGS.format(home=home, address=self.box.address))
        self._for_commands = home / "commands.conf"
        self._for_commands.write_text(f"include : {home}/daemons.conf\n")
        self.box.variables["CONDOR_CONFIG"] = self._for_commands
        self.box.shell(
            f"""cd /run/mounts; mkdir own newer; mount --bind /usr own; mount --bind {shlex.quote(str(_TREE))}/usr newer
            libraries=lib/$(uname -m)-linux-gnu
            mount -t overlay -o lowerdir=own:newer overlay /usr
            mount -t overlay -o lowerdir=newer/$libraries:own/$libraries overlay /usr/$libraries
            echo 'condor:*:2930:2930::/:/bin/false' >> /etc/passwd
            cd; chmod 644 *.conf; install -d -o 2930 -g 2930 log spool execute lock
            CONDOR_CONFIG=$HOME/daemons.conf condor_master"""
        )
        ready = "condor_status -af Name | grep -q slot && condor_q > /dev/null && echo ready"
        until(lambda: self.box.shell(ready, check=False) == "ready\n")

    def queue(self):
        return self.box.shell("condor_q -allusers -af JobBatchName").split()

    def kill(self, name):
        self.box.shell(f"""condor_rm -constraint 'JobBatchName == "{name}"'""", check=False)

    def unreachable(self):
        """Commands look for a schedd that does not exist."""
        return replaced(self._for_commands, self._for_commands.read_text() + "SCHEDD_HOST = gone@cluster\n")
