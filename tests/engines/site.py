"""Bare machines on a network of their own, which share nothing but /home and the installed programs."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import rota

from engines import box
from support.clusters import until


def unavailable():
    return box.unavailable("useradd", "runuser")


_LONGEST_S = 900  # for a workflow of 200 jobs


class Machine(box.Box):
    """It has rota in /opt/rota, and no systemd."""

    def __init__(self, hostname, number, homes, more_programs):
        super().__init__(hostname)
        self.address = f"10.92.0.{number}"
        self._homes = homes
        self._programs = [Path(rota.__file__).parents[1], sys.prefix, sys.base_prefix, *more_programs]

    def run(self, user, code, *, status=0):
        """In a login of that account. Gives what it printed on either stream."""
        command = f"runuser -l {user} -s /bin/bash -c {shlex.quote(f'set -e; {code}')}"
        said, _, got = self.shell(f"{command}; echo -n :$?", check=False, timeout_s=_LONGEST_S).rpartition(
            ":"
        )
        assert int(got) == status, f"{code}\n{said}"
        return said

    def output(self, user, command):
        """Without stderr, where a job that is slow to start says why. That is shown if it fails."""
        return self.run(user, f'exec 3>&1; said=$({command} 2>&1 >&3) || {{ echo "$said"; exit 1; }}')

    def json(self, user, command, *, status=0):
        return json.loads(self.run(user, f"{command} --json 2>/dev/null", status=status))

    def set_up(self, command):
        """Run `rota setup`, and then what it says to run for want of systemd. Gives the token that it prints."""
        said = self.run("root", f"yes | {command}")
        for line in re.findall(r"^    ((?:setsid|kill) .*)", said, re.MULTILINE):
            self.run("root", line)
            if log := re.search(r">>(\S+/rota-server.log)", line):  # until it is up, commands are refused
                ask = (
                    f"grep -q rota-join- {log[1]} && /opt/rota/bin/rota nodes &>/dev/null && echo up || true"
                )
                until(lambda ask=ask: self.run("root", ask) == "up\n")
        return found[1] if (found := re.search(r"setup node (rota-join-\S+)", said)) else None

    def _boot(self):
        *lines, last = super()._boot().split("\n")
        lines += [
            "sed -i '/:[0-9]\\{4\\}:/d' /etc/passwd /etc/group",
            "rm -rf /etc/rota /etc/profile.d/* /etc/systemd/system/rota-*",
            "sed -i 's|^\\(root:[^:]*:0:0:[^:]*\\):[^:]*|\\1:/var/lib/root|' /etc/passwd",
            f"mount --bind {self._homes} /home",
            "mkdir tmp; mount --rbind /tmp tmp; mount -t tmpfs tmpfs /tmp",
        ]
        for path in dict.fromkeys(Path(each).resolve() for each in (self.directory, *self._programs)):
            if path.is_relative_to("/tmp"):
                source = shlex.quote(str(path.relative_to("/")))
                lines.append(f"mount --mkdir --rbind {source} /{source}")
        for place in ("/usr/local", "/opt", "/var/lib", "/var/log", "/var/mail"):
            name = place.replace("/", "_")
            layers = f"lowerdir={place},upperdir=$PWD/{name},workdir=$PWD/{name}.work"
            lines.append(f"mkdir -m 755 {name} {name}.work; mount -t overlay -o {layers} overlay {place}")
        lines += [
            "rm -rf /usr/local/bin/rota /var/lib/rota /opt/rota; mkdir -m 700 /var/lib/root",
            f"ln -s {shlex.quote(sys.prefix)} /opt/rota",
            "ip route add 10.92.0.0/24 dev eth0",
        ]
        return "\n".join([*lines, last])


@contextlib.contextmanager
def machines(*names, more_programs=()):
    """By name. The first has the switch."""
    with contextlib.ExitStack() as stack:
        homes = stack.enter_context(tempfile.TemporaryDirectory(prefix="homes-", dir="/tmp"))
        os.chmod(homes, 0o755)
        made = {
            name: stack.enter_context(Machine(name, number, homes, more_programs))
            for number, name in enumerate(names, 1)
        }
        first, *others = made.values()
        first.shell(
            "ip link add switch type bridge; ip link set switch up; ip link set nowhere master switch"
        )
        first.shell("echo 1 > /proc/sys/net/ipv4/conf/switch/arp_ignore")  # the address is eth0's
        for other in others:
            move = f"ip link set nowhere down; ip link set nowhere netns {first._init} name {other.hostname}"
            subprocess.run(
                ["nsenter", f"--target={other._init}", "--net", "sh", "-ec", move],
                check=True,
                env={"PATH": box.PATH},
            )
            first.shell(f"ip link set {other.hostname} master switch up")
        yield made
