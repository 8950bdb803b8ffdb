"""Real clusters for tests, and ways to wait on them. `support/processes` says how they come cheaply."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import weakref
from pathlib import Path

import psutil

import rota
from rota.client.transport.connection import Connection
from rota.host import locks, time_scale
from rota.host.home import Home, host_name
from rota.wire.addresses import decode_token

from support.processes import cli_runner, daemons, forking
from support.processes.server_thread import ServerThread

ROTA = [sys.executable, "-m", "rota"]
PATIENCE_S = time_scale.deadline(60)  # for whatever a test waits for; only one that fails takes this long

open_clusters = weakref.WeakSet()
logs_of_closed_clusters = {}  # in the present test


def until(condition, timeout_s=PATIENCE_S):
    """The condition's first true value."""
    start = time.monotonic()
    while not (value := condition()):
        daemons.check()
        waited_s = time.monotonic() - start
        assert waited_s < timeout_s, "the condition never held"
        time.sleep(min(0.01 + waited_s / 20, 0.1))  # asking takes time from what is waited for
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def commands_below(pid, recursive=False):
    """Each child with its arguments. One that ends while they are read is left out."""
    found = {}
    for child in psutil.Process(pid).children(recursive):
        with contextlib.suppress(psutil.NoSuchProcess):
            found[child] = child.cmdline()
    return {child: argv for child, argv in found.items() if argv}


def lines(path):
    """The whole lines that a task has written to a file so far."""
    return path.read_text().split("\n")[:-1] if path.exists() else []


def pids(path, count=1):
    until(lambda: len(lines(path)) >= count)
    return list(map(int, lines(path)))


def gate(name="gate"):
    """Shell code that waits for a file. Each look starts a process, so it does not look often."""
    return f"while [ ! -e {name} ]; do sleep 0.05; done"


def is_runner(process):
    """A runner has the command line of its fork server, whose marker is all zeros."""
    is_alike = "from rota.runner.fork_server" in " ".join(process.cmdline())
    return is_alike and process.environ()["ROTA_SLOT"].strip("0") != ""


def parent_runner(pid):
    return next(process.pid for process in psutil.Process(pid).parents() if is_runner(process))


class Cluster:
    """A personal cluster, or with `serve` one whose daemons run in the foreground."""

    def __init__(self, home, cwd):
        self.home, self.cwd = Path(home), cwd
        self.client = rota.Client(self.home)
        self._processes = []
        self._daemons = {}  # each with where the present test's part of its log starts
        self._homes = [self.home]
        self._logs = None  # not in the test's directory, whose files may be sent or compared
        open_clusters.add(self)

    @property
    def env(self):
        return os.environ | {"ROTA_HOME": str(self.home)}

    def configure(self, **settings):
        self.home.mkdir(exist_ok=True)
        (self.home / "rota.toml").write_text(
            "".join(f'{key} = "{value}"\n' for key, value in settings.items())
        )

    def serve(self, *agent_options):
        self.start_server()
        self.start_agent(*agent_options)
        return self

    def start_server(self):
        with self._starting("the server", "server") as self.server:
            until(lambda: self.pid("server") == self.server.pid)
            self.client.ls()

    def listen(self, *options, at=None, prefix=()):
        """Start a server with a TLS port, and give the token that it prints."""
        self.endpoint = at or getattr(self, "endpoint", "127.0.0.1:0")
        options = ["--listen", self.endpoint, *options]
        with self._starting(
            "the server", "server", *options, program=[*prefix, *ROTA], stdout=subprocess.PIPE
        ) as self.server:
            command, _, token = self.server.stdout.readline().strip().rpartition(" ")
            assert command == "rota agent"
        if self.endpoint == "127.0.0.1:0":  # a restart must take the same port
            [self.endpoint] = decode_token("join", token).endpoints
        return token

    def join(self, name, *options, prefix=(), env=None, wait=True):
        """Start an agent that has a home of its own, as on another machine."""
        env = {"ROTA_HOME": str(self.home.with_name(f"home-of-{name}"))} | (env or {})
        program = [*prefix, *ROTA, "agent", "--name", name]
        self._homes.append(Path(env["ROTA_HOME"]))
        with self._starting(
            f"the agent {name}", *options, program=program, env=env, stderr=subprocess.PIPE
        ) as agent:
            if wait:
                until(lambda: self.node_state(name) == "up")
        return agent

    def join_simulated_nodes(self, *kinds):
        """Join simulated nodes, as `simulated_nodes.py` describes them, to a server that listens."""
        wanted = len(self.client.nodes()) + sum(int(kind.split(":")[1]) for kind in kinds)
        process = self.spawn(
            self.client.join_token(everyone=True),
            *kinds,
            program=[sys.executable, "-m", "support.simulated_nodes"],
            cwd=Path(__file__).parents[1],
            stdout=subprocess.PIPE,
        )
        assert process.stdout.readline() == "enrolled\n"
        until(lambda: self.client.overview().nodes.get("up") == wanted, 2 * PATIENCE_S)
        return process

    def as_user(self, name, **options):
        self.client.add_user(name, **options)
        return rota.Client._over(Connection(decode_token("login", self.client.login_token(user=name))))

    def node(self, name):
        return next((node for node in self.client.nodes() if node.name == name), None)

    def start_agent(self, *options, name=None):
        named = ["--name", name] if name else []
        with self._starting(
            f"the agent {name or host_name()}", "agent", "--cpus", "2", *named, *options
        ) as self.agent:
            until(lambda: self.pid("agent", name) == self.agent.pid and self.node_state(name) == "up")
        return self.agent

    @contextlib.contextmanager
    def _starting(self, name, *args, **options):
        """Start a daemon whose log is kept. It must not end before the block does."""
        if "stderr" in options:
            log = None
            process = self.spawn(*args, **options)
        else:
            self._logs = self._logs or tempfile.TemporaryDirectory(prefix="rota-test-logs-")
            log = Path(self._logs.name, str(len(self._daemons)))
            with log.open("ab") as file:
                process = self.spawn(*args, stderr=file, **options)
        daemon = daemons.Daemon(name, process, log)
        self._daemons[daemon] = 0
        daemons.watched.append(daemon)
        yield process
        daemon.is_starting = False

    def logs(self):
        """What its daemons and runners have said, by name."""
        found = {
            f"{daemon.name}, process {daemon.process.pid}": daemon.said(start)
            for daemon, start in self._daemons.items()
        }
        for home in self._homes:
            found |= daemons.logs_in(home)
        return {name: text for name, text in found.items() if text}

    def node_state(self, name=None):
        return next((node.state for node in self.client.nodes() if node.name == (name or host_name())), None)

    def lock(self, daemon, name=None):
        home = Home.locate(self.home)
        return home.server_lock if daemon == "server" else home.agent_lock(name or host_name())

    def pid(self, daemon, name=None):
        holder = locks.last_holder(lock := self.lock(daemon, name))
        return holder.pid if holder and locks.is_held(lock) else None

    def kill(self, daemon, name=None):
        os.kill(pid := self.pid(daemon, name), signal.SIGKILL)
        until(lambda: not alive(pid))

    def spawn(self, *args, program=ROTA, env=None, **options):
        options = {"cwd": self.cwd, "stdin": subprocess.DEVNULL, "text": True, **options}
        process = subprocess.Popen([*program, *map(str, args)], env=self.env | (env or {}), **options)
        self._processes.append(process)
        return process

    def rota(self, *args, status=0, input="", text=True, process=False, **options):
        """Run a command. It gets a process if it needs one, if `process` asks for it, or in a cold start."""
        words = [str(arg) for arg in args]
        is_plain = not process and options.keys() <= {"cwd"} and type(self).spawn is Cluster.spawn
        if is_plain and forking.VARIABLE in self.env and cli_runner.can_run(words, input):
            returncode, *output = cli_runner.run(words, cwd=options.get("cwd", self.cwd), env=self.env)
            stdout, stderr = (io.TextIOWrapper(io.BytesIO(each)).read() if text else each for each in output)
        else:
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            child = self.spawn(*args, text=text, **pipes, **options)
            stdout, stderr = child.communicate(input if text else input.encode(), timeout=5 * PATIENCE_S)
            returncode = child.returncode
        assert returncode == status, stderr
        assert status == 0 or "program" in options or "Traceback" not in str(stderr), stderr
        return subprocess.CompletedProcess(args, status, stdout, stderr)

    def json(self, command, *args, **options):
        return json.loads(self.rota(command, "--json", *args, **options).stdout)

    def script(self, code, name="program.py"):
        (self.cwd / name).write_text(textwrap.dedent(code))
        return name

    def python(self, code, executable=sys.executable, **options):
        return self.rota(self.script(code), program=[executable], **options)

    def shell(self, code, **options):
        return self.client.submit(["sh", "-c", code], cwd=self.cwd, **options).id

    def executor(self, **options):
        return rota.Executor(home=self.home, **{"cwd": self.cwd} | options)

    def until_started(self, job, count=1):
        """`tasks.running` also counts a task that is on its way, which a hold or a change would take back."""
        until(lambda: self.causes(job).count(None) == count)

    def causes(self, job):
        return [attempt.cause for attempt in self.client.attempts(job)]

    @contextlib.contextmanager
    def lent(self, cwd):
        """To one test of many, whose jobs end with it."""
        self.cwd = cwd
        self._daemons = {daemon: daemon.log.stat().st_size if daemon.log else 0 for daemon in self._daemons}
        yield
        for job in self.client.ls(unfinished=True):
            self.client.cancel(job)
            self.client.wait(job, timeout=PATIENCE_S)

    def close(self):
        daemons.watched[:] = [daemon for daemon in daemons.watched if daemon not in self._daemons]
        logs_of_closed_clusters.update(self.logs())
        try:
            for process in self._processes:
                if process.poll() is None:
                    process.send_signal(signal.SIGCONT)
            with contextlib.suppress(rota.RotaError):
                self.client.down(cancel=True)
        finally:
            for process in self._processes:
                with process:
                    process.terminate()  # an agent then takes its fork server with it
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(5)
                    process.kill()
            open_clusters.discard(self)
            if self._logs:
                self._logs.cleanup()
                self._logs = None


class InProcessCluster(Cluster):
    """Its server is a thread of the test's process, so it has no `server` to signal or look into."""

    _thread = None
    _log_start = 0

    def start_server(self):
        self._thread = ServerThread(self.home)
        self._thread.start()

    def kill(self, daemon, name=None):
        assert daemon != "server", "that would kill the test; use the fixture `fresh`"
        super().kill(daemon, name)

    def logs(self):
        said = self._thread.log.getvalue()[self._log_start :] if self._thread else ""
        return super().logs() | ({"the server": said} if said else {})

    def lent(self, cwd):
        assert self._thread.is_alive(), "an earlier test has stopped the shared server"
        self._log_start = self._thread.log.tell()
        return super().lent(cwd)

    def close(self):
        try:
            super().close()
        finally:
            if self._thread:
                self._thread.stop()
