"""A Python process inside a lab that runs functions for a test.

A new Python for each question would spend far longer on its imports than on the answer, and tests ask
over and over while they wait. Where a test needs a process of its own, this one forks.
"""

import importlib
import os
import subprocess
import sys
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path

TESTS = Path(__file__).parents[1]
TESTS_IN_A_BOX = "/run/tests"  # since a box may hide the checkout
_MAIN = f"import sys; sys.path += {[str(TESTS), TESTS_IN_A_BOX]}; import engines.lab_python as it; it.main()"


class LabPython:
    def __init__(self, connection, process=None):
        self._connection = connection
        self._process = process

    @classmethod
    def start(cls, prefix, env=None):
        """`prefix` is the start of a command line that enters the lab."""
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen([*prefix, sys.executable, "-c", _MAIN], stdin=theirs, env=env)
        return cls(ours, process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._connection.close()
        if self._process:
            try:
                self._process.wait(10)
            except subprocess.TimeoutExpired:  # in a call that a failed test has left
                self._process.kill()
                self._process.wait()

    def call(self, function, *arguments):
        """What the function returns or raises there. EOFError means that the process has ended."""
        self._connection.send((function, arguments))
        result, error = self._connection.recv()
        if error:
            raise error
        return result

    def fork(self, *modules):
        """A copy of the process, which first imports these so that no later copy has to."""
        ours, theirs = Pipe()
        with theirs:
            self._connection.send((_fork, modules))
            send_handle(self._connection, theirs.fileno(), None)
        return LabPython(ours)


def main():
    connection = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        if function is _fork:
            connection = _fork(connection, arguments)
            continue
        try:
            reply = function(*arguments), None
        except Exception as error:
            traceback.print_exc()  # which pytest shows if the test fails
            reply = None, error
        connection.send(reply)


def _fork(connection, modules):
    """Gives each of the two processes its connection."""
    for module in modules:
        importlib.import_module(module)
    new = Connection(recv_handle(connection))
    if child := os.fork():
        new.close()
        os.waitpid(child, 0)
        return connection
    if os.fork():  # so that the first process need not reap the copy
        os._exit(0)
    connection.close()
    return new
