"""Hosts that differ only in their networks: a namespace each, on a bridge that leads nowhere else."""

import contextlib
import os
import subprocess

import psutil

from engines import box


def unavailable():
    return box.unavailable()


class Network:
    def __init__(self, *hosts):
        self.addresses = {host: f"10.93.0.{number}" for number, host in enumerate(hosts, 1)}
        self._holders = {}

    def __enter__(self):
        for name in ("hub", *self.addresses):
            self._holders[name] = holder = subprocess.Popen(
                ["unshare", "--net", "sh", "-c", "echo; exec cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            holder.stdout.readline()
        self._ip("hub", "link add bridge0 type bridge", "link set bridge0 up")
        for host, address in self.addresses.items():
            self._ip("hub", f"link add to-{host} type veth peer name eth0 netns {self._holders[host].pid}")
            self._ip("hub", f"link set to-{host} master bridge0 up")
            self._ip(host, "link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up")
        return self

    def __exit__(self, *_):
        for process in self.processes(*self.addresses):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for holder in self._holders.values():
            holder.communicate()

    def on(self, host):
        """The start of a command line. The program keeps its pid."""
        return ["nsenter", f"--target={self._holders[host].pid}", "--net"]

    def processes(self, *hosts):
        """All that live on these, however they were started."""
        holders, found = [self._holders[host].pid for host in hosts], []
        spaces = {os.readlink(f"/proc/{pid}/ns/net") for pid in holders}
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if process.pid not in holders and os.readlink(f"/proc/{process.pid}/ns/net") in spaces:
                    found.append(process)
        return found

    def cut(self, host):
        """Packets vanish both ways, and neither end is told."""
        self._ip("hub", f"link set to-{host} nomaster")

    def heal(self, host):
        self._ip("hub", f"link set to-{host} master bridge0")

    def _ip(self, host, *commands):
        env = os.environ | {"PATH": box.PATH}
        subprocess.run(
            [*self.on(host), "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True, env=env
        )
