"""Trading a join token for a credential of this node's own, and finding that again at the next start."""

import logging
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rota.errors import DeniedError, RotaError, UnreachableError, UsageError
from rota.host.home import Home, unusable, write_secret
from rota.net import http, silence
from rota.net.connecting import WrongServerError
from rota.wire.addresses import Address
from rota.wire.api import Enrol, Named
from rota.wire.joining import Enrolled

log = logging.getLogger(__name__)
_FILE = "enrolment.json"


class Enrolment(msgspec.Struct, frozen=True):
    address: Address  # with the node's secret
    name: str | None = None  # None until the server has answered
    owner: str | None = None  # as in `Enrolled`
    shared_by_root: bool = False

    @property
    def only_for(self) -> str | None:
        """The one user whose jobs the node runs, under this account's agent."""
        return None if self.shared_by_root and os.geteuid() == 0 else self.owner

    @property
    def whose(self) -> str:
        return f"only {self.only_for}'s" if self.only_for else "everyone's"


def directory(home: Home, name: str, join_address: Address | None) -> Path | None:
    """Where an enrolled agent keeps its files. Without a token, that of the one earlier enrolment."""
    if join_address:
        return home.path / "joined" / f"{name}.{(join_address.pin or '')[:12]}"
    found = list(finished(home, name)) or _begun(home, name)
    if len(found) > 1:
        raise UsageError(f"{name} has joined several clusters", "give the token of the one to run for")
    return found[0] if found else None


def finished(home: Home, name: str) -> dict[Path, Enrolment]:
    """By directory. A token that was refused, or whose server never answered, leaves one that is only begun."""
    return {root: known for root in _begun(home, name) if (known := _read(root)) and known.name}


def _begun(home: Home, name: str) -> list[Path]:
    return [path.parent for path in home.path.glob(f"joined/{name}.{'?' * 12}/{_FILE}")]


def enrol(
    root: Path,
    name: str,
    join_address: Address | None,
    patience_s: float = float("inf"),
    abandoned: Callable[[], bool] = lambda: False,
) -> Enrolment:
    """`join_address` is what the join token holds. Waits for the server.

    A node that has joined before keeps its name, and the token says whose jobs it runs from now on. If the token has
    expired, it stays as it was.
    """
    known = _read(root)
    if not join_address:
        if not known or not known.name:
            raise UsageError("this node has not finished joining", "run `rota agent TOKEN` again")
        return known
    secret = known.address.secret if known and known.address.secret else secrets.token_urlsafe(32)
    address = replace(join_address, secret=secret)
    enrolment = replace(known, address=address) if known else Enrolment(address)
    if not enrolment.name:  # one that has joined keeps its address until the new one has answered
        _write(root, enrolment)  # first, in case the reply is lost
    started = time.monotonic()
    logged = False
    while True:
        try:
            enrolment = _ask(enrolment, name, join_address)
        except UnreachableError as error:
            waited_s = time.monotonic() - started
            is_wrong_for_good = isinstance(error, WrongServerError) and not join_address.announced
            if waited_s > patience_s or abandoned() or is_wrong_for_good:
                raise
            if not logged:
                log.warning("waiting for the server: %s", error)
            logged = True
            time.sleep(min(0.1 + waited_s / 10, 5))
        else:
            _write(root, enrolment)
            return enrolment


@silence.reported_to(log.warning)
def _ask(enrolment: Enrolment, name: str, join_address: Address) -> Enrolment:
    try:
        asked = Enrol(name, enrolment.address.secret or "")
        enrolled = http.request(join_address, "POST", "/enrol", Enrolled, body=asked)
    except UnreachableError:
        raise
    except RotaError as refusal:
        try:
            named = http.request(enrolment.address, "GET", "/caller", Named)
        except DeniedError:
            raise refusal from None
        log.warning("%s stays as it joined before, since the token was refused: %s", named.name, refusal)
        return replace(enrolment, name=named.name)
    return Enrolment(enrolment.address, enrolled.name, enrolled.owner, enrolled.shared_by_root)


def _write(root: Path, enrolment: Enrolment) -> None:
    if enrolment != _read(root):  # or an agent could not restart on a full disk
        try:
            write_secret(root / _FILE, msgspec.json.encode(enrolment))
        except OSError as error:
            raise unusable(f"cannot keep this node's credential in {root}", error) from None


def _read(root: Path) -> Enrolment | None:
    try:
        return msgspec.json.decode((root / _FILE).read_bytes(), type=Enrolment)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
