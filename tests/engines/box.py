"""A host of its own for one engine's daemons: private network, host name, mounts and processes.

It shares /tmp and the installed programs with this machine. No namespace has a name, so boxes cannot
collide, and its first process reads a pipe from this one, so nothing in it outlives a killed test.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from engines.lab_python import TESTS, TESTS_IN_A_BOX
from support import unix_accounts

UIDS = {"root": 0, "tester": 2931, "other": 2932}
PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"

_NAMESPACES = ("--net", "--uts", "--ipc", "--mount", "--pid")


def need(engine):
    """Skip the test if this module's engine cannot run here, or fail it where all must."""
    if reason := engine.unavailable():
        (pytest.fail if os.environ.get("REQUIRE_ENGINES") else pytest.skip)(reason)


def unavailable(*programs):
    """Why there can be no box with these programs here, or None."""
    if os.geteuid() != 0:
        return "an engine's lab needs root"
    for program in ("ip", "unshare", "nsenter", "setpriv", *programs):
        if not shutil.which(program, path=PATH):
            return f"this engine's lab needs {program}"
    trial = ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "true"]
    if subprocess.run(trial, capture_output=True, env={"PATH": PATH}).returncode:
        return "an engine's lab needs the right to make namespaces"
    return None


class Box:
    """Every account in it can run `sys.executable -m rota`. Files under `directory` go when it ends."""

    address = "10.92.0.1"  # what its host name resolves to. It leads nowhere

    def __init__(self, hostname):
        self.hostname = hostname
        self.variables = {}  # for everything that enters it

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="box-", dir="/tmp"))
        self.directory.chmod(0o755)
        for account, uid in UIDS.items():
            self.home(account).mkdir()
            self.home(account).chmod(0o755)  # as on many clusters, so that a secret needs a guard of its own
            os.chown(self.home(account), uid, uid)
        self._holder = subprocess.Popen(
            ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "--kill-child", "bash", "-ec", self._boot()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={"PATH": PATH},
            start_new_session=True,
        )
        if (said := self._holder.stdout.readline()) != "ready\n":
            shutil.rmtree(self.directory)
            raise AssertionError(said + self._holder.communicate()[0])
        self._init = psutil.Process(self._holder.pid).children()[0].pid
        return self

    def __exit__(self, *_):
        # When its first process ends the kernel kills the rest, then waits for whoever must reap them.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._holder.communicate(timeout=10)
        shutil.rmtree(self.directory, ignore_errors=True)

    def home(self, account="tester"):
        return self.directory / account

    def enter(self, account="tester"):
        """The start of a command line that runs a program as this account, in its home.

        The program keeps the caller's environment. It is the only child of the process that the caller
        starts, passes its status on to that, and gets SIGKILL if that dies.
        """
        nsenter, setpriv = (shutil.which(program, path=PATH) for program in ("nsenter", "setpriv"))
        uid, home = UIDS[account], self.home(account)
        variables = {"HOME": home, "USER": account, "LOGNAME": account} | self.variables
        return [
            *(nsenter, f"--target={self._init}", *_NAMESPACES),
            *(setpriv, f"--reuid={uid}", f"--regid={uid}", "--init-groups", "--pdeathsig=KILL"),
            *("env", "-C", str(home), "-u", "XDG_RUNTIME_DIR", "-u", "TMPDIR"),
            *(f"{name}={value}" for name, value in variables.items()),
        ]

    def shell(self, code, account="root", *, check=True, timeout_s=300):
        """What the code printed on either stream. It gets none of this process's environment."""
        with tempfile.TemporaryFile("w+", errors="replace") as output:  # a daemon would hold a pipe open
            try:
                status = subprocess.call(
                    [*self.enter(account), "bash", "-ec" if check else "-c", code],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env={"PATH": PATH, "LANG": "C.UTF-8"},
                    timeout=timeout_s,  # pytest's own does not reach a thread
                )
            except subprocess.TimeoutExpired:
                status = None
            output.seek(0)
            said = output.read()
        assert status is not None, f"not done after {timeout_s} s: {code}\n{said}"
        assert status == 0 or not check, f"{code}\n{said}"
        return said

    @contextlib.contextmanager
    def blocking(self, port):
        """Meanwhile tester's connections to this port fail at once."""
        rule = f"uidrange {UIDS['tester']}-{UIDS['tester']} ipproto tcp dport {port} prohibit"
        # The rule for this host's own addresses comes first unless it is moved.
        self.shell(f"ip rule add pref 2 lookup local; ip rule del pref 0; ip rule add pref 1 {rule}")
        try:
            yield
        finally:
            self.shell("ip rule add pref 0 lookup local; ip rule del pref 1; ip rule del pref 2")

    def seen_by_others(self, *directories):
        """What `other` can read of the process list, of this box's files and of these."""
        places = shlex.join(map(str, (self.directory, *directories)))
        return self.shell(
            f"""cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ
            find {places} -print -type f -readable -exec cat {{}} +""",
            "other",
            check=False,
        )

    def _boot(self):
        lines = [
            f"echo {self.hostname} > /proc/sys/kernel/hostname",
            "ip link set lo up",
            "ip link add eth0 type veth peer name nowhere",
            f"ip address add {self.address}/32 dev eth0",
            "ip link set eth0 up; ip link set nowhere up",
            "mount -t tmpfs tmpfs /dev/shm; mount -t tmpfs tmpfs /var/tmp",
            "mount -t tmpfs -o mode=755 tmpfs /run",
            f"mount --mkdir --bind {shlex.quote(str(TESTS))} {TESTS_IN_A_BOX}",
            "mkdir -m 1777 /run/lock; mkdir -m 700 /run/mounts; cd /run/mounts; mkdir -m 755 etc etc.work",
            "mount -t overlay -o lowerdir=/etc,upperdir=$PWD/etc,workdir=$PWD/etc.work overlay /etc",
            "rm -f /etc/resolv.conf /etc/hosts",
            rf"printf '127.0.0.1 localhost\n{self.address} {self.hostname}\n' > /etc/hosts",
            "chmod 644 /etc/hosts",
        ]
        for account in ("tester", "other"):
            uid = UIDS[account]
            lines += [
                f"sed -i '/^{account}:/d' /etc/passwd /etc/group /etc/shadow",
                f"echo '{account}:*:{uid}:{uid}::{self.home(account)}:/bin/bash' >> /etc/passwd",
                f"echo '{account}:x:{uid}:' >> /etc/group",
            ]
        # While it waits for cat, the shell reaps the box's orphans.
        return "\n".join([*lines, *unix_accounts.opening(), "cd /; echo ready; cat > /dev/null; exit"])
