"""Debian's PostgreSQL, on a Unix socket and, in a namespace, on its network."""

import glob
import importlib.util
import os
import shutil
import signal
import subprocess
import tempfile
from itertools import count
from pathlib import Path

from support.clusters import until

_PROGRAMS = max(glob.glob("/usr/lib/postgresql/*/bin"), default=None)


def unavailable():
    if not _PROGRAMS:
        return "needs Debian's postgresql"
    return None if importlib.util.find_spec("psycopg") else "needs the extra postgresql"


class Lab:
    def __init__(self, prefix=(), address=""):
        own = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"] * (os.getuid() == 0)
        self._prefix, self._address, self._numbers = [*prefix, *own], address, count()

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="postgres-", dir="/tmp"))
        if os.getuid() == 0:
            shutil.chown(self.directory, "postgres")
        assert (
            self._run(
                "initdb", "--no-sync", "--auth=trust", "--username=rota", "--encoding=UTF8", "data"
            ).wait()
            == 0
        )
        with (self.directory / "data/pg_hba.conf").open("a") as rules:
            rules.write("host all all 10.0.0.0/8 trust\n")
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.directory)

    def start(self):
        self._server = self._run("postgres", "-D", "data", "-k", self.directory, "-h", self._address)
        until(lambda: self._run("pg_isready", "-h", self.directory).wait() == 0)

    def crash(self):
        self._server.send_signal(signal.SIGQUIT)
        self._server.wait()

    def new_database(self):
        """Gives its URL."""
        name = f"rota{next(self._numbers)}"
        assert self._run("createdb", "-h", self.directory, "-U", "rota", name).wait() == 0
        return f"postgresql://rota:hunter2@{self._address}/{name}" + f"?host={self.directory}" * (
            not self._address
        )

    def _run(self, program, *arguments):
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        return subprocess.Popen(
            [*self._prefix, f"{_PROGRAMS}/{program}", *arguments], cwd=self.directory, **quiet
        )
