"""What runs on a node: setup, each job, and cleanup. It imports only the standard library.

The node's `__main__` is the one namespace of everything that the program sent, so a name that setup declares
global is there in each job forked from it. Arguments and results are plain pickles, which name their
classes: an instance of the client's `__main__.C` becomes one of the node's, and the other way round.
"""

import contextlib
import io
import os
import pickle
import signal
import sys
import time
import traceback
from importlib import import_module
from typing import Any, NamedTuple

import rota
from rota.compat.dispy import namespace
from rota.compat.dispy.namespace import STAND_IN_PATH, Definition, names


class Hook(NamedTuple):
    name: str
    bound: bytes  # the arguments and keywords of a partial


class Computation(NamedTuple):
    name: str  # of the function, or of the program's file
    is_program: bool
    definitions: list[Definition]
    setup: Hook | None
    cleanup: Hook | None


class Outcome(NamedTuple):
    result: bytes | None
    stdout: str | bytes | None
    stderr: str | bytes | None
    exception: str | None
    start_time: float
    end_time: float
    ip_addr: str


_computation: Computation
_ip_addr: str


def set_up(computation: Computation, ip_addr: str, setup_args: bytes) -> None:
    global _computation, _ip_addr
    _computation = computation
    _ip_addr = ip_addr
    namespace.open_with(
        dispy_node_name=os.environ["ROTA_NODE"],
        dispy_node_ip_addr=ip_addr,
        dispy_job_path=os.fspath(rota.files()),
        dispy_provisional_result=_report,
        dispy_send_file=_send_file,
    )
    if computation.is_program:
        os.chmod(computation.name, 0o700)
        import_module("subprocess")  # here, so that no job pays for it
    for definition in computation.definitions:
        namespace.define(definition)
    if computation.setup and (status := _call(computation.setup, setup_args)) not in (0, 1, 2):
        raise RuntimeError(f"{computation.setup.name} returned {status!r}, and only 0, 1 and 2 mean success")


def clean_up(ip_addr: str, setup_args: bytes) -> None:
    if _computation.cleanup:
        _call(_computation.cleanup, setup_args)


def run(arguments: bytes) -> bytes:
    """One job. It takes and gives bytes, which travel fastest, and which rota itself never loads."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    printed: tuple[bytes, bytes] | None = None
    result = None
    exception = None
    start_time = time.time()
    try:
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            stream = io.BytesIO(arguments)
            for definition in pickle.load(stream):  # first, since the arguments may need these classes
                namespace.define(definition)
            args, kwargs = pickle.load(stream)
            if _computation.is_program:
                value, printed, interrupted = _run_program(args)
                if interrupted:
                    raise KeyboardInterrupt
            else:
                value = names[_computation.name](*args, **kwargs)
            result = pickle.dumps(value, 5)
    except BaseException as error:
        own_frame = error.__traceback__
        exception = "".join(traceback.format_exception(type(error), error, own_frame and own_frame.tb_next))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a cancel that comes now must not lose the outcome
    output = printed or (_text(stdout), _text(stderr))
    return pickle.dumps((result, *output, exception, start_time, time.time(), _ip_addr), 5)


def _call(hook: Hook, setup_args: bytes) -> Any:
    args, kwargs = pickle.loads(hook.bound)
    return names[hook.name](*args, *pickle.loads(setup_args), **kwargs)


def _text(stream: io.StringIO) -> str:
    return "" if stream.closed else stream.getvalue()


def _run_program(args: tuple[str, ...]) -> tuple[int, tuple[bytes, bytes], bool]:
    """Its exit code, what it printed, and whether it was cancelled."""
    import subprocess

    directory = names["dispy_job_path"]
    path = os.path.join(directory, _computation.name)
    runner = {".py": [sys.executable], ".java": ["java"]}.get(os.path.splitext(path)[1], [])
    env = os.environ | {
        name: names[name] for name in ("dispy_node_name", "dispy_node_ip_addr", "dispy_job_path")
    }
    env["PATH"] = os.pathsep.join([directory, env.get("PATH", os.defpath)])
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [STAND_IN_PATH, env.get("PYTHONPATH")]))
    pipe = subprocess.PIPE
    process = subprocess.Popen([*runner, path, *args], env=env, stdout=pipe, stderr=pipe, process_group=0)
    interrupted = False

    def pass_on(number: int, frame: object) -> None:
        nonlocal interrupted
        interrupted = True
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)

    signal.signal(signal.SIGINT, pass_on)
    printed = process.communicate()
    return process.returncode, printed, interrupted


def _report(result: Any, relay: bool = False, timeout: float = 10) -> int:
    try:
        rota.report(pickle.dumps(result, 5))
    except Exception as error:
        names["dispynode_logger"].warning("a provisional result was not sent: %s", error)
        return -1
    return 0


def _send_file(path: str, relay: bool = False, timeout: float = 10) -> int:
    try:
        rota.send_file(path)
    except (OSError, rota.RotaError) as error:
        names["dispynode_logger"].warning("%s was not sent: %s", path, error)
        return -1
    return 0
