"""Real OpenSSH servers on a private network, for tests and benchmarks.

Each host has its own network, UTS, mount and PID namespaces. The submitter's side is a network namespace
with a bridge and no route out. No namespace has a name, so labs cannot collide, and each is held open by
a process that reads a pipe from this one, so none outlives a killed test.
"""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

from support.clusters import until

# Prefixes such as `micromamba create -p DIR python=3.11` makes: one of this minor version, one before it.
STANDALONE_PYTHON = os.environ.get("STANDALONE_PYTHON")
OLDER_PYTHON = os.environ.get("OLDER_PYTHON")
# An OpenSSH that penalises failed logins, as Debian 12's does not yet. `.ci/install-openssh` puts it there.
NEW_OPENSSH = Path(os.environ.get("ENGINES", ".venv/engines"), "openssh").absolute()

_UID = 2917
_SWEEPER = re.compile(r"(?s)^/bin/sh -c .* rota-cache-sweeper |^sleep 900$")
_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
_BOOT = f"""
name=$1 checkout=$2
echo "$name" > /proc/sys/kernel/hostname
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mkdir /run/sshd /run/etc /run/etc.work
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc.work overlay /etc
mkdir /run/var /run/var.work
mount -t overlay -o lowerdir=/var,upperdir=/run/var,workdir=/run/var.work overlay /var
mkdir -p /var/empty  # which an sshd that is not Debian's needs
rm -f /etc/resolv.conf
cp hosts machine-id /etc/
cp host_key authorized_keys /run/
chmod 644 /run/authorized_keys /etc/hosts /etc/machine-id
sed -i '/^tester:/d' /etc/passwd /etc/group /etc/shadow
echo 'tester:*:{_UID}:{_UID}::/home/tester:/bin/bash' >> /etc/passwd
echo 'tester:x:{_UID}:' >> /etc/group
mkdir -p home/tester root tmp var/tmp
chown {_UID}:{_UID} home/tester
chmod 755 home
chmod 1777 tmp var/tmp
for private in home root var/tmp tmp; do mount --no-canonicalize --bind $private /$private; done
if [ -d "$checkout" ]; then mount -t tmpfs tmpfs "$checkout"; fi
cd /
echo ready
cat > /dev/null  # while it waits for this, the shell reaps the host's orphans
exit
"""


def unavailable():
    """Why no lab can run here, or None."""
    if os.geteuid() != 0:
        return "the SSH lab needs root"
    for program in ("sshd", "ssh", "ssh-keygen", "ip", "unshare", "nsenter", "setpriv"):
        if not shutil.which(program, path=_PATH):
            return f"the SSH lab needs {program}"
    if subprocess.run(["unshare", "-numpf", "--mount-proc", "true"], capture_output=True).returncode:
        return "the SSH lab needs the right to make namespaces"
    return None


def offline_folder(directory):
    """A value for ROTA_OFFLINE that holds STANDALONE_PYTHON."""
    Path(directory).mkdir(exist_ok=True)
    name = f"python-3.{sys.version_info.minor}-{os.uname().machine}"
    (Path(directory) / name).symlink_to(STANDALONE_PYTHON)
    return str(directory)


def _run(*argv, input=""):
    done = subprocess.run(argv, input=input, capture_output=True, text=True, env={"PATH": _PATH})
    assert done.returncode == 0, f"{shlex.join(map(str, argv))}: {done.stdout}{done.stderr}"
    return done.stdout


def _new_key(path):
    _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path)
    return Path(f"{path}.pub").read_text()


class Lab:
    address = "10.91.0.1"
    address6 = "fd91::1"

    def __init__(self, directory, hosts=3):
        self.directory = Path(directory).absolute()
        self.hosts = [f"h{number}" for number in range(1, hosts + 1)]
        self.addresses = {host: f"10.91.0.{10 + int(host[1:])}" for host in self.hosts}
        self.config = self.directory / "ssh_config"
        self.known_hosts = self.directory / "known_hosts"
        self._holders = []
        self._init = {}

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for pid in self._init.values():
            os.kill(pid, signal.SIGKILL)  # the kernel ends the rest of its PID namespace
        for holder in self._holders:
            holder.communicate()
        for host in self._init:
            shutil.rmtree(self.directory / host, ignore_errors=True)
        self._holders, self._init = [], {}

    @property
    def ssh(self):
        """The value for ROTA_SSH. It works both inside and outside `prefix`."""
        return shlex.join([*self.prefix, "ssh", "-F", str(self.config)])

    def enter(self, host):
        """The start of a command line that runs a program on the host, as tester, in tester's home."""
        user = ["setpriv", f"--reuid={_UID}", f"--regid={_UID}", "--clear-groups"]
        variables = [f"PATH={_PATH}", "HOME=/home/tester", "USER=tester", "LANG=C.UTF-8"]
        return [*self._enter_as_root(host), *user, "env", "-i", "-C", "/home/tester", *variables]

    def beside(self, host):
        """The start of a command line that has the host's network and name, but this process's files."""
        return [self.prefix[0], f"--target={self._init[host]}", "--net", "--uts"]

    def on(self, host, shell_code):
        return _run(*self.enter(host), "sh", "-c", shell_code)

    def as_root(self, host, shell_code):
        return _run(*self._enter_as_root(host), "sh", "-ec", shell_code)

    def home(self, host):
        """Where this process sees tester's home."""
        return self.directory / host / "home/tester"

    def processes(self, host):
        """The command lines of tester's live processes, with the sshd of each login, but not a cache's sweeper."""
        return [line for _, line in self._testers_processes(host) if line and not _SWEEPER.search(line)]

    def cache(self, host):
        """Where this process sees the blobs that agents have left for tester's next job."""
        return self.directory / host / f"var/tmp/rota-cache-{_UID}"

    def _testers_processes(self, host):
        for entry in Path(f"/proc/{self._init[host]}/root/proc").glob("[0-9]*"):
            try:
                if f"\nUid:\t{_UID}\t" in (entry / "status").read_text():
                    yield entry, (entry / "cmdline").read_text(errors="replace").replace("\0", " ").strip()
            except OSError:
                continue  # it has just ended

    def _end_leftovers(self, host):
        """Such as the sshd of a login that was cut off. The next test would take them for its own."""
        for entry, _ in self._testers_processes(host):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                process = os.open(entry, os.O_RDONLY)  # its pid means something only on that host
                try:
                    signal.pidfd_send_signal(process, signal.SIGKILL)
                finally:
                    os.close(process)

    def clean(self, *, keep_agent=True):
        """Empty tester's homes, once rota has left them. Copying the agent again would cost more than most tests."""
        for host in self.hosts:
            until(lambda host=host: not any(".cache/rota" in line for line in self.processes(host)))
            self._end_leftovers(host)
            shutil.rmtree(self.cache(host), ignore_errors=True)
            home = self.home(host)
            home.chmod(0o755)
            cache = home / ".cache/rota"
            kept = {cache.parent, cache, *cache.glob("library-*")} if keep_agent else set()
            for path in {*home.iterdir(), *home.glob(".cache/*"), *cache.glob("*")} - kept:
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)

    def cut(self, host):
        """Packets vanish both ways, and open connections are not told."""
        self._ip(f"link set to-{host} down")

    def heal(self, host):
        self._ip(f"link set to-{host} up", "neigh flush all")
        self.as_root(host, "ip neigh flush all")

    def hide_python(self, host):
        self.as_root(
            host,
            """for bin in /usr/bin /usr/local/bin; do
                layer=$(mktemp -d -p /run); mkdir -m 755 $layer/upper $layer/work
                mountpoint -q $bin ||
                    mount -t overlay -o lowerdir=$bin,upperdir=$layer/upper,workdir=$layer/work overlay $bin
                rm -f $bin/python*
            done""",
        )

    def only_python(self, host, prefix):
        """Leave the host with no Python but a copy of this one, such as OLDER_PYTHON."""
        self.hide_python(host)
        _run("cp", "-aT", Path(prefix).resolve(), self.directory / host / "var/tmp/python")
        self.as_root(host, "ln -s /var/tmp/python/bin/python3 /usr/bin/python3")

    def restore_python(self, host):
        self.as_root(host, "umount -l /usr/local/bin /usr/bin; rm -rf /var/tmp/python")

    def start_new_sshd(self, host, *settings):
        """Like `start_sshd`, with NEW_OPENSSH, of which the host needs a copy, since it cannot see the checkout."""
        copy = self.directory / host / "var/tmp/openssh"
        if not copy.exists():
            copy.mkdir()
            _run("cp", "-a", *(NEW_OPENSSH / part for part in ("bin", "lib", "libexec")), copy)
        helpers = (
            f"Sshd{part}Path=/var/tmp/openssh/libexec/sshd-{part.lower()}" for part in ("Session", "Auth")
        )
        self.start_sshd(host, *settings, *helpers, program="/var/tmp/openssh/bin/sshd")

    def start_sshd(self, host, *settings, program="$(command -v sshd)"):
        """Start the host's sshd, or start it again, with settings like "MaxStartups=10"."""
        settings += (
            "HostKey=/run/host_key",
            "AuthorizedKeysFile=/run/authorized_keys",
            "PidFile=/run/sshd.pid",
            "PasswordAuthentication=no",
            "KbdInteractiveAuthentication=no",
            "Subsystem=sftp internal-sftp",
        )
        options = shlex.join(f"-o{setting}" for setting in settings)
        self.as_root(
            host,
            f"""if [ -e /run/sshd.pid ]; then
                old=$(cat /run/sshd.pid); kill $old
                while [ -e /proc/$old ]; do sleep 0.01; done
            fi
            {program} -f /dev/null -E /run/sshd.log {options}
            timeout 30 sh -c 'until [ -s /run/sshd.pid ]; do sleep 0.01; done'""",
        )

    def _build(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        holder = self._hold("unshare", "--net", "sh", "-c", "echo ready; exec cat")
        self.prefix = [shutil.which("nsenter", path=_PATH), f"--net=/proc/{holder.pid}/ns/net"]
        self._ip(
            "link set lo up",
            "link add bridge0 address 02:00:00:00:91:01 type bridge mcast_snooping 0",
            f"address add {self.address}/24 dev bridge0",
            f"address add {self.address6}/64 dev bridge0 nodad",
            "link set bridge0 up",
        )
        user_key = _new_key(self.directory / "user_key")
        self.known_hosts.write_text(
            "".join(f"{self.addresses[host]} {self._boot(host, user_key)}" for host in self.hosts)
        )
        self.config.write_text(
            "".join(f"Host {host}\n  HostName {address}\n" for host, address in self.addresses.items())
            + f"""Host *
  User tester
  IdentityFile "{self.directory}/user_key"
  IdentitiesOnly yes
  IdentityAgent none
  UserKnownHostsFile "{self.known_hosts}"
  GlobalKnownHostsFile /dev/null
  StrictHostKeyChecking yes
  UpdateHostKeys no
  KexAlgorithms curve25519-sha256
"""
        )

    def _boot(self, host, user_key):
        """Returns the host's public key."""
        (disk := self.directory / host).mkdir()
        host_key = _new_key(disk / "host_key")
        (disk / "authorized_keys").write_text(user_key)
        (disk / "machine-id").write_text(uuid.uuid4().hex + "\n")
        names = {"localhost": "127.0.0.1"} | self.addresses
        (disk / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
        unshare = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        holder = self._hold(*unshare, "bash", "-ec", _BOOT, "init", host, Path(__file__).parents[2], cwd=disk)
        self._init[host] = pid = psutil.Process(holder.pid).children()[0].pid
        self._ip(
            f"link add to-{host} type veth peer name eth0 netns {pid}",
            f"link set to-{host} master bridge0 up",
        )
        self.as_root(
            host,
            f"""ip link set lo up
            ip address add {self.addresses[host]}/24 dev eth0
            ip address add fd91::{10 + int(host[1:])}/64 dev eth0 nodad
            ip link set eth0 up""",
        )
        self.start_sshd(host)
        return host_key

    def _hold(self, *argv, cwd=None):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        holder = subprocess.Popen(
            argv, **pipes, text=True, cwd=cwd, env={"PATH": _PATH}, start_new_session=True
        )
        self._holders.append(holder)
        said = holder.stdout.readline()
        assert said == "ready\n", said
        return holder

    def _enter_as_root(self, host):
        return [self.prefix[0], f"--target={self._init[host]}", "--net", "--uts", "--mount", "--pid"]

    def _ip(self, *commands):
        _run(*self.prefix, "ip", "-batch", "-", input="\n".join(commands) + "\n")
