"""Real clusters for tests, and ways to wait on them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

import rota
from rota.client.transport.connection import Connection
from rota.host import locks
from rota.host.home import Home, host_name
from rota.wire.addresses import decode_token

ROTA = [sys.executable, "-m", "rota"]


def until(condition, timeout_s=60):
    """The condition's first true value."""
    start = time.monotonic()
    while not (value := condition()):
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
    """Shell code that waits for a file."""
    return f"while [ ! -e {name} ]; do sleep 0.02; done"


def parent_runner(pid):
    return next(p.pid for p in psutil.Process(pid).parents() if "rota.runner.main" in " ".join(p.cmdline()))


class Cluster:
    """A personal cluster, or with `serve` one whose daemons run in the foreground."""

    def __init__(self, home, cwd):
        self.home, self.cwd = Path(home), cwd
        self.client = rota.Client(self.home)
        self._processes = []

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
        self.server = self.spawn("server", stderr=subprocess.DEVNULL)
        until(lambda: self.pid("server") == self.server.pid)
        self.client.ls()

    def listen(self, *options, at=None, prefix=()):
        """Start a server with a TLS port, and give the token that it prints."""
        self.endpoint = at or getattr(self, "endpoint", "127.0.0.1:0")
        options = ["--listen", self.endpoint, *options]
        self.server = self.spawn(
            "server", *options, program=[*prefix, *ROTA], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        command, _, token = self.server.stdout.readline().strip().rpartition(" ")
        assert command == "rota agent"
        if self.endpoint == "127.0.0.1:0":  # a restart must take the same port
            [self.endpoint] = decode_token("join", token).endpoints
        return token

    def join(self, name, *options, prefix=(), env=None, wait=True):
        """Start an agent that has a home of its own, as on another machine."""
        env = {"ROTA_HOME": str(self.home.with_name(f"home-of-{name}"))} | (env or {})
        program = [*prefix, *ROTA, "agent", "--name", name]
        agent = self.spawn(*options, program=program, env=env, stderr=subprocess.PIPE)
        if wait:
            until(lambda: self.node_state(name) == "up")
        return agent

    def crowd(self, *kinds):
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
        until(lambda: self.client.overview().nodes.get("up") == wanted, 120)
        return process

    def as_user(self, name, **options):
        self.client.add_user(name, **options)
        return rota.Client._over(Connection(decode_token("login", self.client.login_token(user=name))))

    def node(self, name):
        return next((node for node in self.client.nodes() if node.name == name), None)

    def start_agent(self, *options, name=None):
        named = ["--name", name] if name else []
        self.agent = self.spawn("agent", "--cpus", "2", *named, *options, stderr=subprocess.DEVNULL)
        until(lambda: self.pid("agent", name) == self.agent.pid and self.node_state(name) == "up")
        return self.agent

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

    def rota(self, *args, status=0, input="", text=True, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = self.spawn(*args, text=text, **pipes, **options)
        stdout, stderr = process.communicate(input if text else input.encode(), timeout=300)
        assert process.returncode == status, stderr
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

    def causes(self, job):
        return [attempt.cause for attempt in self.client.attempts(job)]

    @contextlib.contextmanager
    def lent(self, cwd):
        """To one test of many, whose jobs end with it."""
        self.cwd = cwd
        yield
        for job in self.client.ls(unfinished=True):
            self.client.cancel(job)
            self.client.wait(job, timeout=60)

    def close(self):
        try:
            for process in self._processes:
                if process.poll() is None:
                    process.send_signal(signal.SIGCONT)
            with contextlib.suppress(rota.RotaError):
                self.client.down(cancel=True)
        finally:
            for process in self._processes:
                with process:
                    process.terminate()  # an agent then takes its spare runner with it
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(5)
                    process.kill()
