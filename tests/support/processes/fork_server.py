"""A process that has done a program's imports, and forks a copy of itself for each start of that program.

A request is one connection. It brings what `exec` would have been given, with the descriptors attached. The
answers are the copy's pid and, once it has ended, its wait status. The copy takes on the request's
descriptors, directory, limits, arguments and environment, also as /proc shows them, and runs the program.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import json
import os
import resource
import runpy
import select
import signal
import socket
import sys

MAX_REQUEST_BYTES = 64 << 10
_ARG_START = 48  # in /proc/PID/stat, which goes on with arg_end, env_start and env_end


def main():
    listener = socket.socket(fileno=int(sys.argv[1]))
    ending = []
    atexit.register(_skip_tidying_up, ending)  # before the imports register theirs, so that it runs last
    importlib.import_module(sys.argv[2])
    gc.freeze()  # a collection in a copy would write to every page that they share
    request, descriptors = _serve(listener)
    _take_descriptors(dict(zip(request["descriptors"], descriptors, strict=True)))
    _take_settings(request)
    _show_in_proc(request["command"], request["env"])
    sys.orig_argv = request["command"]
    sys.argv = request["argv"]
    try:
        _run(request["module"])
    except SystemExit as error:
        ending.append(error.code or 0)
        raise
    ending.append(0)


def _run(module):
    if module == "rota":
        sys.path[0] = os.getcwd()
        runpy.run_module("rota", run_name="__main__", alter_sys=True)
    else:
        importlib.import_module(module).main()


def _skip_tidying_up(ending):
    """Taking all those modules apart costs more than most commands do. An unusual ending goes the usual way."""
    with contextlib.suppress(OSError, ValueError):
        if ending and isinstance(ending[0], int):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(ending[0])


def _serve(listener):
    """Returns only in a copy. The fork server itself ends with its standard input."""
    waiting = {}  # by the copy's pid, the connection that asked for it
    # A handler alone would not run for a signal that comes just before `select`.
    wakeup, wakeup_writer = socket.socketpair()
    wakeup_writer.setblocking(False)
    signal.set_wakeup_fd(wakeup_writer.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # after Ctrl-C, pytest still has clusters to close
    while sys.stdin not in (ready := select.select([listener, wakeup, sys.stdin], [], [])[0]):
        if wakeup in ready:
            wakeup.recv(4096)
            _report_endings(waiting)
            continue
        connection, _ = listener.accept()
        request, descriptors, _, _ = socket.recv_fds(connection, MAX_REQUEST_BYTES, 16)
        if not request:  # its sender was killed
            connection.close()
            continue
        pid = os.fork()
        if pid == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            for inherited in (listener, wakeup, wakeup_writer, *waiting.values()):
                inherited.close()
            request = json.loads(request)
            _take_place(request)
            with connection:
                _answer(connection, os.getpid())
            return request, descriptors
        waiting[pid] = connection
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _report_endings(waiting):
    while waiting:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if not pid:
            return
        with waiting.pop(pid) as connection:
            _answer(connection, status)


def _answer(connection, number):
    with contextlib.suppress(ConnectionError):  # the copy has outlived whoever asked for it
        connection.send(b"%d" % number)


def _take_place(request):
    """What the asker may rely on, or change, as soon as it knows the pid."""
    if request["new_session"]:
        os.setsid()
    for kind, limits in request["rlimits"]:
        resource.setrlimit(kind, limits)


def _take_descriptors(received):
    """`received` maps each number that the program expects to the descriptor that is to have it."""
    spare = max(*received, *received.values()) + 1
    for index, descriptor in enumerate(received.values()):
        os.dup2(descriptor, spare + index)
        os.close(descriptor)
    for index, number in enumerate(received):
        os.dup2(spare + index, number)
        os.close(spare + index)


def _take_settings(request):
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    os.environ.clear()
    os.environ.update(request["env"])


def _show_in_proc(command, env):
    """The fork server was started with enough padding in both places."""
    with open("/proc/self/stat") as file:
        fields = file.read().rpartition(")")[2].split()
    arg_start, arg_end, env_start, env_end = map(int, fields[_ARG_START - 3 :][:4])
    _overwrite(arg_start, arg_end, command)
    variables = [os.fsencode(f"{name}={value}") for name, value in env.items()]
    _overwrite(env_start, env_end, variables)
    # As after `exec`, libc has each variable in that very place.
    libc = ctypes.CDLL(None)
    for variable in variables:
        if env_start + len(variable) < env_end:
            libc.putenv(ctypes.c_void_p(env_start))
        env_start += len(variable) + 1


def _overwrite(start, end, words):
    size = end - start
    data = b"\0".join(map(os.fsencode, words))[: size - 1]
    ctypes.memmove(start, data.ljust(size, b"\0"), size)
