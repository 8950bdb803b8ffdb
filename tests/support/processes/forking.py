"""Starts of rota's own programs that skip the imports, which are nearly all that a start costs.

While `Popen` here stands in for that of `subprocess`, a `rota` command, a server, an agent or the parent of
its runners is forked from a fork server. It is a real process with the usual arguments, environment and
descriptors, which can be signalled and waited for, and which starts others in the same way. But its parent is
the fork server, and it does not show what it would have imported. A test of either is marked `cold_start`.

Any other program starts as usual. So does one that is given something that only a new Python would heed.
"""

import contextlib
import json
import os
import resource
import select
import socket
import subprocess
import sys
from pathlib import Path

from rota.host.launch import python_command

from support.processes.fork_server import MAX_REQUEST_BYTES

VARIABLE = "TEST_FORK_SERVERS"  # the directory of their sockets; a start without it is a usual one
# A runner has a fork server of its own, since its size counts towards its tasks' memory.
_RUNNER_PROGRAMS = ("rota.runner.fork_server", "rota.runner.node_request")
_OTHER_PROGRAMS = ("rota", "rota.server.main", "rota.agent.main", "rota.compat.shims.main")
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "TZ")
_FLAGS = ("-I", "-S", "-X", "utf8")
_PADDING_BYTES = 16 << 10
_RLIMITS = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})
_UsualPopen = subprocess.Popen
_PARAMETERS = _UsualPopen._execute_child.__code__.co_varnames[1:]


class Popen(_UsualPopen):
    startup_variables = None  # those that the fork servers had
    _connection = None

    def _execute_child(self, *arguments):
        given = dict(zip(_PARAMETERS, arguments, strict=False))
        request = _request(given)
        message = json.dumps(request).encode()
        if not request or len(message) > MAX_REQUEST_BYTES:
            return super()._execute_child(*arguments)
        standard = [given[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        descriptors = [number if each == -1 else each for number, each in enumerate(standard)]
        server = "runner" if request["module"] in _RUNNER_PROGRAMS else "rota"
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._connection.connect(f"{request['env'][VARIABLE]}/{server}")
        socket.send_fds(self._connection, [message], [*descriptors, *given["pass_fds"]])
        self.pid = int(self._connection.recv(32))
        self._child_created = True
        pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        return self._close_pipe_fds(*(given[name] for name in pipes))

    def _try_wait(self, wait_flags):
        if not self._connection:
            return super()._try_wait(wait_flags)
        poll = select.poll()
        poll.register(self._connection, select.POLLIN)
        if not poll.poll(0 if wait_flags & os.WNOHANG else None):
            return 0, 0
        with self._connection:
            return self.pid, int(self._connection.recv(32) or 0)

    def _internal_poll(self, *args, **kwargs):
        if not self._connection:
            return super()._internal_poll(*args, **kwargs)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._wait(timeout=0)
        return self.returncode

    def __del__(self):
        if self._connection:
            self._connection.close()
        else:
            super().__del__()


def _request(given):
    """What a fork server needs for this start, or None if it must be a usual one."""
    is_plain = not any(given[name] for name in ("shell", "executable", "preexec_fn"))
    keeps_identity = all(given[name] is None for name in ("uid", "gid", "gids"))
    if not is_plain or not keeps_identity or given["process_group"] != -1:
        return None
    if not isinstance(given["args"], list | tuple):
        return None
    command = [os.fsdecode(word) for word in given["args"]]
    module, argv = _program(command)
    if not module:
        return None
    env = os.environ if given["env"] is None else given["env"]
    env = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
    cwd = os.path.abspath(given["cwd"] or ".")
    if VARIABLE not in env or _startup_variables(env) != Popen.startup_variables or not os.path.isdir(cwd):
        return None
    return {
        "module": module,
        "command": command,
        "argv": argv,
        "env": env,
        "cwd": cwd,
        "umask": _own_umask() if given["umask"] == -1 else given["umask"],
        "rlimits": [(kind, resource.getrlimit(kind)) for kind in _RLIMITS],
        "new_session": given["start_new_session"],
        "descriptors": [0, 1, 2, *given["pass_fds"]],
    }


def _program(command):
    """The module that a command runs and its `sys.argv`, if it is one that the fork servers have."""
    if command[:3] == [sys.executable, "-m", "rota"]:
        return "rota", ["-m", *command[3:]]
    for module in (*_RUNNER_PROGRAMS, *_OTHER_PROGRAMS):
        # As `python_command` has it: the flags, the code, the path to import from, and the arguments.
        is_it = len(command) > 7 and command[6].endswith(f"from {module} import main; main()")
        if is_it and command[:6] == [sys.executable, *_FLAGS, "-c"]:
            return module, ["-c", *command[8:]]
    return None, None


def _startup_variables(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


def _own_umask():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("Umask:")[2].split()[0], 8)


@contextlib.contextmanager
def fork_servers(directory):
    """Start them, without waiting for their imports."""
    padding = " " * _PADDING_BYTES
    code = "import sys; sys.path += sys.argv.pop(1).split(':'); import support.processes.fork_server as s; s.main()"
    kinds = {
        "runner": (_FLAGS, "rota.runner.fork_server"),
        "rota": ((), "support.processes.preloaded"),
    }
    with contextlib.ExitStack() as stack:
        for name, (flags, imports) in kinds.items():
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(f"{directory}/{name}")
                listener.listen(128)
                process = _UsualPopen(
                    [sys.executable, *flags, "-c", code, _path(), str(listener.fileno()), imports, padding],
                    stdin=subprocess.PIPE,
                    cwd="/",
                    env=os.environ | {"PADDING": padding},
                    pass_fds=[listener.fileno()],
                )
            stack.enter_context(process)
            stack.callback(process.kill)  # a fork of this process may hold its standard input open
        yield


def _path():
    return f"{Path(__file__).parents[2]}:{python_command('rota')[-1]}"


def install():
    Popen.startup_variables = _startup_variables(os.environ)
    subprocess.Popen = Popen


def through_fork_server():
    """The start of a command line for a shell. What follows is forked, and hears no signal that this gets."""
    return [*python_command(__name__)[:-1], _path()]


def main():
    install()
    sys.exit(Popen(sys.argv[1:]).wait())
