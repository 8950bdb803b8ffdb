"""Short-lived credentials that tasks use, such as X.509 proxies and bearer tokens."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from rota.errors import UsageError
from rota.model.input_limits import MAX_CREDENTIAL_BYTES
from rota.model.units import format_size

Kind = Literal["x509", "jwt", "other"]
OWN_VARIABLE = "ROTA_CREDENTIAL"
VARIABLES: Mapping[Kind, tuple[str, ...]] = {
    "x509": (OWN_VARIABLE, "X509_USER_PROXY"),
    "jwt": (OWN_VARIABLE, "BEARER_TOKEN_FILE"),
    "other": (OWN_VARIABLE,),
}
_JWT = re.compile(rb"eyJ[\w-]*\.([\w-]+)\.[\w-]*")
_LATEST = 253_402_300_799  # the end of the year 9999, as in X.509


class TaskCredential(Struct, frozen=True):
    data: bytes
    kind: Kind
    written_at: float  # when its file was
    expires_at: float

    def __repr__(self) -> str:
        return f"TaskCredential({self.kind}, expires_at={self.expires_at})"


class Source(Struct, frozen=True):
    """Where fresh ones come from. A job's stays on its submitter's machine, and the server has only a key."""

    path: str
    renew: str | None = None  # for sh
    lifetime_s: float | None = None  # from when the file was written
    cwd: str = "/"


class CredentialState(Struct, frozen=True):
    """All that a job's record holds of its credential."""

    source: str  # the key
    written_at: float
    expires_at: float
    trouble: str | None = None  # why it is not being renewed


def parse(data: bytes, written_at: float, source: Source) -> TaskCredential:
    ends = [written_at + source.lifetime_s] if source.lifetime_s else []
    kind: Kind = "other"
    try:
        if b"-----BEGIN CERTIFICATE-----" in data:
            kind, ends = "x509", ends + _certificates_ends(data)
        elif token := _JWT.fullmatch(data.strip()):
            kind, ends = "jwt", ends + _tokens_end(token[1])
    except (ValueError, RecursionError):  # its words could quote the secret
        raise UsageError(f"{source.path} holds a damaged certificate or token") from None
    if not ends:
        raise UsageError(
            f"{source.path} does not say when it expires, as an X.509 PEM file or a JWT with exp would",
            "give --credential-lifetime, or for a pool credential_lifetime",
        )
    return TaskCredential(data, kind, written_at, float(max(min(*ends, _LATEST), 0)))


def check(credential: TaskCredential) -> None:
    if len(credential.data) > MAX_CREDENTIAL_BYTES:
        raise UsageError(f"the credential is larger than the limit of {format_size(MAX_CREDENTIAL_BYTES)}")
    if not 0 <= credential.expires_at <= _LATEST:
        raise UsageError(f"{credential.expires_at} is no time for a credential to expire")


def check_key(key: str) -> None:
    if not re.fullmatch(r"[0-9a-f]{32}", key):
        raise UsageError(f"{key[:40]!r} is not the key of a credential's source")


def _certificates_ends(data: bytes) -> list[float]:
    from cryptography import x509

    try:
        return [each.not_valid_after_utc.timestamp() for each in x509.load_pem_x509_certificates(data)]
    except x509.InvalidVersion as error:
        raise ValueError from error


def _tokens_end(payload: bytes) -> list[float]:
    """The signature is for whoever accepts the token to check."""
    claims = json.loads(base64.urlsafe_b64decode(payload + b"=="), parse_constant=str)
    end = claims.get("exp") if isinstance(claims, dict) else None
    return [end] if isinstance(end, int | float) else []
