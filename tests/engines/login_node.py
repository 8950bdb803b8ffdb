"""A personal cluster on a lab's login node, as its user would have it.

The test's own process is outside the lab, so `client` does not reach this cluster. Commands do. They and the
daemons that they start are forked from fork servers in the lab.
"""

import contextlib
import functools
import itertools
import os
import subprocess
import tempfile

import rota

from support.clusters import PATIENCE_S, ROTA, Cluster
from support.processes import forking

_numbers = itertools.count()


class LoginCluster(Cluster):
    def __init__(self, lab):
        work = lab.directory / f"work-{next(_numbers)}"
        subprocess.run([*lab.prefix, "mkdir", work, f"{work}.home"], check=True)
        super().__init__(f"{work}.home", work)
        self.lab = lab
        self._prefix = [*lab.prefix, "env", "-C", str(work), "-u", "XDG_CACHE_HOME"]

    def spawn(self, *args, program=ROTA, **options):
        return super().spawn(*args, program=[*self._prefix, *program], **options)

    def rota(self, *args, status=0, **options):
        if options:
            return super().rota(*args, status=status, **options)
        done = self._there(_run, [*ROTA, *map(str, args)])
        assert done.returncode == status, done.stderr
        assert status == 0 or "Traceback" not in done.stderr, done.stderr
        return done

    def put_pool(self, name, settings):
        self._there(_add_pool, name, {"idle_timeout": "2s", "max_machines": 2} | settings)

    def submit(self, code, *options):
        return self.rota("submit", *options, "--", "sh", "-c", code).stdout.strip()

    def close(self):
        self.rota("down", "--cancel")

    def _there(self, function, *arguments):
        return self.lab.python.call(_logged_in, self.home, self.cwd, function, arguments)


# The rest runs in the lab.


def _logged_in(home, cwd, function, arguments):
    _start_fork_servers(cwd.parent)
    os.environ["ROTA_HOME"] = str(home)
    os.chdir(cwd)
    return function(*arguments)


@functools.cache
def _start_fork_servers(parent):
    """They end with this process, and the cache keeps them until then."""
    os.environ.pop("XDG_CACHE_HOME", None)
    os.environ[forking.VARIABLE] = directory = tempfile.mkdtemp(dir=parent)
    forking.install()
    stack = contextlib.ExitStack()
    stack.enter_context(forking.fork_servers(directory))
    return stack


def _run(command):
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=5 * PATIENCE_S
    )


def _add_pool(name, settings):
    rota.Client().add_pool(name, **settings)
