"""A real HTCondor, on its fastest settings, from Debian 13."""

import shlex

from engines import debian13
from engines.batch import BatchLab, replaced
from support.clusters import until

# Without the last three, each host would tune this machine's kernel, run benchmarks, and start three plug-ins.
_OF_EVERY_HOST = """UPDATE_INTERVAL = 1
BASE_CGROUP =
MOUNT_UNDER_SCRATCH =
STARTD_DETECT_GPUS = false
ENABLE_KERNEL_TUNING = false
RUNBENCHMARKS = false
ENABLE_URL_TRANSFERS = false
"""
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
NUM_CPUS = 2
MEMORY = 4000
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
NEGOTIATOR_MIN_INTERVAL = 1
SCHEDD_INTERVAL = 1
SCHEDD_MIN_INTERVAL = 1
PERIODIC_EXPR_INTERVAL = 1
SHADOW_QUEUE_UPDATE_INTERVAL = 1
CLAIM_WORKLIFE = 0
SUBMIT_REQUIREMENT_NAMES = Modest
SUBMIT_REQUIREMENT_Modest = RequestCpus <= 64
SUBMIT_REQUIREMENT_Modest_REASON = "no job may have more than 64 CPUs"
"""
# As on a cloud, nobody is trusted for sharing its disk, and nobody is its administrator by name.
_OF_AN_IMAGE = """RELEASE_DIR = /usr
LIBEXEC = /usr/libexec/condor
LOCAL_DIR = $ENV(MACHINE_DIRECTORY)
LOCK = $(LOCAL_DIR)/lock
RUN = $(LOCAL_DIR)/lock
CONDOR_IDS = 2930.2930
UID_DOMAIN = cluster
TRUST_UID_DOMAIN = true
SEC_DEFAULT_AUTHENTICATION_METHODS = IDTOKENS
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_TOKEN_SYSTEM_DIRECTORY = {tokens}
ALLOW_READ = *
ALLOW_DAEMON = condor@cluster
ALLOW_ADMINISTRATOR = nobody@nowhere
"""


def unavailable():
    return debian13.unavailable("condor_master")


class Lab(BatchLab):
    _SHOW_ALL = "condor_q -allusers -long; condor_history -long; condor_status -long"
    _MORE_SETTINGS = ""

    def _start(self):
        self.settings = {"kind": "htcondor", "cpus": 1}
        self.refused = {"options": ["universe = nowhere"]}, "nowhere"
        home = self.box.home("root")
        (home / "daemons.conf").write_text(
            (_OF_EVERY_HOST + _SETTINGS + self._MORE_SETTINGS).format(home=home, address=self.box.address)
        )
        self._for_commands = home / "commands.conf"
        self._for_commands.write_text(f"include : {home}/daemons.conf\n")
        self.box.variables["CONDOR_CONFIG"] = self._for_commands
        debian13.mount(self.box)
        self.box.shell(
            """echo 'condor:*:2930:2930::/:/bin/false' >> /etc/passwd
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


class Site(Lab):
    """A pool that cloud machines join with a token. tester runs rota, and administers it."""

    _MORE_SETTINGS = """SEC_DEFAULT_AUTHENTICATION_METHODS = FS IDTOKENS
SEC_PASSWORD_DIRECTORY = {home}/keys
QUEUE_SUPER_USERS = root condor tester
ALLOW_ADMINISTRATOR = root@* condor@* tester@*
ALLOW_DAEMON = condor@*
ALLOW_NEGOTIATOR = condor@*
"""

    def _start(self):
        self.box.shell("mkdir -m 700 keys tokens; (umask 77; head -c 64 /dev/urandom > keys/POOL)")
        super()._start()
        self.box.shell("umask 77; condor_token_create -identity condor@cluster > tokens/pool")
        self.submit("hold = true", account="tester")  # a schedd knows only those who have submitted
        self.clear()
        self.token = self.box.home("root") / "tokens/pool"

    @staticmethod
    def installing():
        """For the clouds' lab: its machines get the configuration that Debian ships."""
        return f"""cp -a "$BOX"{shlex.quote(str(debian13.TREE))}/etc/condor /etc
            printf %s {shlex.quote(_OF_EVERY_HOST)} > /etc/condor/config.d/50-lab"""

    def image(self, tokens):
        """Shell code that gives a machine the settings that its image would have."""
        settings = shlex.quote(_OF_EVERY_HOST + _OF_AN_IMAGE.format(tokens=tokens))
        return (
            'export MACHINE_DIRECTORY="$(mktemp -d /var/tmp/machine.XXXXXX)"; chmod 755 "$MACHINE_DIRECTORY"; '
            f'export CONDOR_CONFIG="$MACHINE_DIRECTORY/image.conf"; printf %s {settings} > "$CONDOR_CONFIG"'
        )

    def submit(self, *lines, account="other", code="exec sleep 600", count=1):
        """The id of its first job."""
        text = "\n".join(
            [
                "executable = /bin/sh",
                "transfer_executable = false",
                f"arguments = \"-c '{code}'\"",
                *lines,
                f"queue {count}",
            ]
        )
        said = self.box.shell(f"condor_submit -terse - 2> errors <<'END' || cat errors\n{text}\nEND", account)
        assert said[0].isdigit(), said
        return said.split()[0]

    def job(self, job, attribute):
        """Its value, while the job is in the queue."""
        return self.box.shell(f"condor_q -allusers {job} -af {attribute}").strip()

    def clear(self):
        until(
            lambda: (
                not self.box.shell("condor_rm -all &> /dev/null; condor_q -allusers -af ProcId", check=False)
            )
        )
