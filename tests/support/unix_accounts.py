"""Real Unix accounts for tests, in a mount namespace whose /etc is an overlay.

Everything else is this machine's own, /tmp and the network included. pytest's `tmp_path` is closed to the
accounts, so tests keep their files under `Accounts.directory`.
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import rota

UIDS = {"ada": 2921, "bob": 2922, "printer": 921}  # the last is a system account
GROUP, GROUP_ID = "project", 2920  # a supplementary group of ada and bob

_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
_SOURCE = Path(rota.__file__).resolve().parents[1]


def unavailable():
    """Why there can be no accounts here, or None."""
    if os.geteuid() != 0:
        return "Unix accounts need root"
    for program in ("unshare", "nsenter", "setpriv"):
        if not shutil.which(program, path=_PATH):
            return f"Unix accounts need {program}"
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True, env={"PATH": _PATH}).returncode:
        return "Unix accounts need the right to make namespaces"
    return None


class Accounts:
    """In it every account can run `sys.executable -m rota`, unless `closed` hides that from all but root."""

    def __init__(self, *, closed=False):
        self._closed = closed

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="accounts-", dir="/tmp"))
        self.directory.chmod(0o755)
        for name, uid in ({"root": 0} | UIDS).items():
            self.home(name).mkdir(mode=0o700)
            os.chown(self.home(name), uid, uid)
        (private := self.directory / ".mounts").mkdir(mode=0o700)
        script = "\n".join([f"mount -t tmpfs -o mode=700 tmpfs {private}; cd {private}", *self._steps()])
        self._holder = subprocess.Popen(
            ["unshare", "--mount", "sh", "-ec", f"{script}\ncd /; echo ready; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={"PATH": _PATH},
            start_new_session=True,
        )
        if (said := self._holder.stdout.readline()) != "ready\n":
            shutil.rmtree(self.directory)
            raise AssertionError(said + self._holder.communicate()[0])
        return self

    def __exit__(self, *_):
        while left := self.processes():
            for pid in left:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self._holder.communicate()
        shutil.rmtree(self.directory, ignore_errors=True)

    def home(self, name):
        return self.directory / name

    def enter(self, name="root", cwd=None):
        """The start of a command line that runs a program as this account, in `cwd` or else its home.

        The program keeps the pid and the environment, apart from the variables that name the account.
        """
        nsenter, setpriv = (shutil.which(program, path=_PATH) for program in ("nsenter", "setpriv"))
        uid, home = UIDS[name] if name != "root" else 0, self.home(name)
        return [
            *(nsenter, f"--target={self._holder.pid}", "--mount"),
            *(setpriv, f"--reuid={uid}", f"--regid={uid}", "--init-groups"),
            *("env", "-C", str(cwd or home), f"HOME={home}", f"USER={name}", f"LOGNAME={name}"),
        ]

    def rota(self, name="root", cwd=None):
        """The command `rota` as this account: a value for the `program` of `Cluster.rota` and `spawn`."""
        return [*self.enter(name, cwd), sys.executable, "-m", "rota"]

    def shell(self, name, code):
        done = subprocess.run([*self.enter(name), "sh", "-ec", code], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def processes(self, name=None):
        """The pids of what is alive in the namespace, or of that which one account runs."""
        own, found = os.readlink(f"/proc/{self._holder.pid}/ns/mnt"), []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # it has just ended
                inside = os.readlink(entry / "ns/mnt") == own and int(entry.name) != self._holder.pid
                if inside and (
                    not name or f"\nUid:\t{UIDS.get(name, 0)}\t" in (entry / "status").read_text()
                ):
                    found.append(int(entry.name))
        return found

    def _steps(self):
        yield "mkdir -m 755 etc etc.work"
        yield "mount -t overlay -o lowerdir=/etc,upperdir=$PWD/etc,workdir=$PWD/etc.work overlay /etc"
        yield f"sed -i -E '/^({'|'.join([*UIDS, GROUP])}):/d' /etc/passwd /etc/group"
        for name, uid in UIDS.items():
            yield f"echo '{name}:*:{uid}:{uid}::{self.home(name)}:/bin/sh' >> /etc/passwd"
            yield f"echo '{name}:x:{uid}:' >> /etc/group"
        yield f"echo '{GROUP}:x:{GROUP_ID}:ada,bob' >> /etc/group"
        if self._closed:
            hidden = [
                _SOURCE,
                *(Path(p).resolve() for p in {sys.prefix, sys.base_prefix} - {"/usr", "/usr/local"}),
            ]
            for number, path in enumerate(map(shlex.quote, map(str, hidden))):
                yield f"mkdir -m 700 {number} {number}.work"
                layers = f"lowerdir={path},upperdir=$PWD/{number},workdir=$PWD/{number}.work"
                yield f"mount -t overlay -o {layers} overlay {path}"
        else:
            yield from opening()


def opening():
    """Shell lines that cover each closed directory above rota and its Python with an open one that holds only them."""
    covered = {}
    for path in sorted({_SOURCE, Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()}):
        closed = next(
            (parent for parent in reversed(path.parents) if not parent.stat().st_mode & 0o001), None
        )
        if closed is None:
            continue
        if closed not in covered:
            covered[closed] = kept = f"kept{len(covered)}"
            top = shlex.quote(str(closed))
            yield f"mkdir {kept}; mount --rbind {top} {kept}; mount -t tmpfs -o mode=755 tmpfs {top}"
        source, target = shlex.quote(f"{covered[closed]}/{path.relative_to(closed)}"), shlex.quote(str(path))
        yield f"(umask 022; mkdir -p {target}); mount --rbind {source} {target}"
