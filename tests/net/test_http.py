"""Whose fault a failed request is: the network's, or this machine's."""

import enum
import errno
import hashlib
import io
import itertools
import os
import signal
import socket
import sys

import msgspec
import pytest

from rota.errors import UnreachableError
from rota.net import http


def failing(monkeypatch, method, number):
    """The next connection fails as the kernel would make it; later ones work."""
    connect = http.connect

    def fail(self, *args):
        raise OSError(number, os.strerror(number))

    def connect_once(address, timeout_s):
        monkeypatch.setattr(http, "connect", connect)
        connection, endpoint = connect(address, timeout_s)
        return type("Failing", (socket.socket,), {method: fail})(fileno=connection.detach()), endpoint

    monkeypatch.setattr(http, "connect", connect_once)


@pytest.mark.parametrize("method", ["send", "recv_into"])
@pytest.mark.parametrize("number", [errno.EHOSTUNREACH, errno.ENETDOWN, errno.ETIMEDOUT])
def test_a_fault_of_the_network_in_mid_request_is_retried(cluster, monkeypatch, method, number):
    connection, name = cluster.client._connection, cluster.client.whoami()
    failing(monkeypatch, method, number)
    with pytest.raises(UnreachableError, match=os.strerror(number)):
        connection.request_once("GET", "/caller", dict)
    failing(monkeypatch, method, number)
    assert connection.whoami() == name


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EPIPE, errno.ETIMEDOUT])
def test_what_fails_while_a_reply_is_saved_is_not_blamed_on_the_server(cluster, number):
    with (
        pytest.raises(OSError) as raised,
        http.exchange(cluster.client._connection.address, "GET", "/caller"),
    ):
        raise OSError(number, os.strerror(number))
    assert raised.value.errno == number


@pytest.mark.parametrize("number", [errno.EIO, errno.ETIMEDOUT, errno.ECONNABORTED])
def test_a_file_that_cannot_be_read_is_not_blamed_on_the_server(cluster, number):
    class Unreadable(io.BytesIO):
        def read(self, size=-1):
            if size:
                raise OSError(number, os.strerror(number))
            return b""

    data = os.urandom(100)
    with pytest.raises(OSError) as raised:
        cluster.client._connection.put_blob(hashlib.sha256(data).hexdigest(), Unreadable(data))
    assert raised.value.errno == number


def test_a_lack_of_descriptors_is_not_blamed_on_the_server(cluster):
    said = cluster.python("""
        import resource, rota
        client = rota.Client()
        client.ls()
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        try:
            client.ls()
        except OSError as error:
            print(error.strerror)
    """)
    assert said.stdout == "Too many open files\n"


def test_ctrl_c_at_any_call_of_a_request_comes_through(cluster):
    """A stream's finalizer drops whatever is raised in it, so it must have no Python code left to run."""
    address = cluster.client._connection.address

    def interrupt_at(wanted):
        calls = []

        def count(frame, event, _):
            if event == "call" and frame.f_code.co_name in ("close", "flush", "readinto", "readable"):
                calls.append(frame.f_code.co_qualname)
                if len(calls) == wanted:
                    raise KeyboardInterrupt

        sys.setprofile(count)
        try:
            http.request(address, "GET", "/caller", dict)
        except KeyboardInterrupt:
            return "raised"
        finally:
            sys.setprofile(None)
        return f"lost in {calls[-1]}" if len(calls) == wanted else None

    assert set(itertools.takewhile(bool, map(interrupt_at, itertools.count(1)))) == {"raised"}


def test_ctrl_c_while_the_type_of_a_reply_is_inspected_comes_through(cluster):
    presses = []

    class Interrupted(enum.EnumType):
        def __getattr__(cls, name):
            if presses:
                signal.raise_signal(presses.pop())
            raise AttributeError(name)

    class Colour(enum.Enum, metaclass=Interrupted):
        RED = "red"

    reply = msgspec.defstruct("Reply", [("colour", Colour, Colour.RED)])
    presses.append(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        http.request(cluster.client._connection.address, "GET", "/caller", reply)
