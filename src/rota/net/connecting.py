"""Opening a connection to the right server.

A server on the network is known by the SHA-256 of its certificate, its pin. That is checked before anything
is sent, and nothing else is: not a name, which changes behind NAT, nor a date, which a wrong clock spoils.
"""

import errno
import hashlib
import socket
from typing import TYPE_CHECKING

from rota.errors import UnreachableError, UsageError
from rota.net import silence
from rota.wire.addresses import Address, split_endpoint

if TYPE_CHECKING:
    import ssl

_CONNECT_S = 3
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_USER_TIMEOUT": 8_000}
_LOCAL_FAULTS = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOMEM})
_last_answered: dict[str | None, str] = {}  # by pin, so that a dead endpoint is not tried first every time


class WrongServerError(UnreachableError):
    """Something answered, but with another certificate."""


def pinning_context() -> "ssl.SSLContext":
    """Whoever uses this must call `check_pin` before sending."""
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context


def check_pin(certificate: bytes | None, pin: str, endpoint: str) -> None:
    if hashlib.sha256(certificate or b"").hexdigest() != pin:
        raise WrongServerError(
            f"the server at {endpoint} is not the one that the token names: its certificate differs",
            "if it has a new certificate, ask for a new token",
        )


def network_fault(address: Address, error: Exception) -> Exception:
    """What to raise for an error of a connection."""
    if _is_local(error):
        return error
    return UnreachableError(f"the server at {address} stopped answering: {_cause(error)}")


def _is_local(error: Exception) -> bool:
    return type(error) is OSError and error.errno in _LOCAL_FAULTS  # subclasses have numbers of their own


def _cause(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error)


def connect(address: Address, timeout_s: float) -> tuple[socket.socket, str]:
    """A connection to the right server, and the endpoint that it was found at. An OSError is this machine's."""
    last = (
        _last_answered.get(address.pin)
        if address.pin and len(address.endpoints) + address.announced > 1
        else None
    )
    errors: list[UnreachableError] = []

    def first_of(endpoints: list[str]) -> tuple[socket.socket, str] | None:
        for endpoint in dict.fromkeys(endpoints):
            try:
                connection = _connect(address, endpoint, timeout_s)
            except UnreachableError as error:
                errors.append(error)
            else:
                _last_answered[address.pin] = endpoint
                return connection, endpoint
        return None

    found = first_of([*filter(None, [last]), *address.endpoints])
    if not found and address.announced and address.pin:
        from rota.net import discovery

        found = first_of(discovery.find(address.pin))
    if found:
        return found
    wrong = [error for error in errors if isinstance(error, WrongServerError)]
    told = errors if address.pin else errors[:1]
    raise wrong[0] if wrong else UnreachableError("; ".join(error.message for error in told))


def _tune(connection: socket.socket) -> None:
    """A server that is cut off is noticed within seconds, where the system has these options."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _connect(address: Address, endpoint: str, timeout_s: float) -> socket.socket:
    connection, pin = None, address.pin
    try:
        if endpoint.startswith("/"):
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(timeout_s)
            connection.connect(endpoint)
        elif pin is None:
            raise UsageError(
                f"the token holds no certificate for {endpoint}, and rota sends nothing in clear text"
            )
        else:
            connection = socket.create_connection(split_endpoint(endpoint), min(timeout_s, _CONNECT_S))
            _tune(connection)
        if pin:
            connection = secured = pinning_context().wrap_socket(connection, do_handshake_on_connect=False)
            silence.patiently(address, secured, secured.do_handshake, min(timeout_s, 4 * _CONNECT_S))
            check_pin(secured.getpeercert(binary_form=True), pin, endpoint)
        connection.settimeout(timeout_s)
        return connection
    except (OSError, UnicodeError, WrongServerError) as error:
        if connection:
            connection.close()
        if isinstance(error, WrongServerError) or _is_local(error):
            raise
        if isinstance(error, TimeoutError):
            silence.report(address, f"{endpoint} does not answer")
        raise UnreachableError(f"no server answers at {endpoint}: {_cause(error)}") from None
