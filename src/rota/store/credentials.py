"""Secrets that the server has issued. Only their hashes are kept."""

import hashlib
from collections.abc import Iterable
from typing import Literal, NamedTuple

import sqlalchemy as sa
from msgspec.structs import asdict
from sqlalchemy import bindparam

from rota.model.cluster.nodes import Grant
from rota.store.db.database import Database, Statement, insert
from rota.store.schema import credentials

# A site node has joined with the token that root's server prints. It is root's, and everyone's while its agent is root.
# An exposed node has run everyone's jobs under its agent's own account, so any user may have read its credential.
Kind = Literal["join", "node", "site_node", "exposed_node", "user", "link", "browser"]
NODE_KINDS: tuple[Kind, ...] = "node", "site_node", "exposed_node"
_COLUMNS = "kind", "owner", "job", "pool", "machine", "node", "expires_at", "issuer", "created_at", "parent"
_ADD = insert(credentials, "hash " + " ".join(_COLUMNS))
_FIND = Statement(sa.select(*credentials.c[_COLUMNS]).where(credentials.c.hash == bindparam("hash")))
_OF_NODE = credentials.c.node == bindparam("name")
_ENROLLED = Statement(sa.select(credentials.c.hash).where(_OF_NODE).limit(1))
_REVOKE_KIND = Statement(credentials.delete().where(_OF_NODE, credentials.c.kind == bindparam("of")))
_ISSUED = Statement(
    sa.select(*credentials.c["hash", "kind", "created_at", "expires_at"])
    .where(credentials.c.issuer == bindparam("user"))
    .order_by(credentials.c.created_at)
)
_REVOKE = Statement(credentials.delete().where(credentials.c.hash == bindparam("of")))
_CHILDREN = Statement(sa.select(credentials.c.hash).where(credentials.c.parent == bindparam("of")))
_OF_BROWSERS = (credentials.c.kind == "link") | (credentials.c.kind == "browser")
_DROP_EXPIRED = Statement(
    credentials.delete().where(_OF_BROWSERS, credentials.c.expires_at < bindparam("now"))
)
_ANY_BROWSER = Statement(
    sa.select(credentials.c.hash).where(_OF_BROWSERS, credentials.c.expires_at >= bindparam("now")).limit(1)
)
REVOKE_NODE = Statement(credentials.delete().where(_OF_NODE))
REVOKE_MACHINE = Statement(credentials.delete().where(credentials.c.machine == bindparam("of")))
REVOKE_JOB = Statement(credentials.delete().where(credentials.c.job == bindparam("of")))


class Credential(NamedTuple):
    kind: Kind
    grant: Grant  # of a user's, only the owner is set
    node: str | None = None  # a node's name; or the only name that a join token may take
    expires_at: float | None = None
    issuer: str | None = None
    created_at: float | None = None
    parent: str | None = None  # the hash of the login token that it was made with


class Issued(NamedTuple):
    hash: str
    kind: Kind
    created_at: float | None
    expires_at: float | None


def hashed(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


class Credentials:
    def __init__(self, database: Database) -> None:
        self._db = database

    def add(self, secret: str, credential: Credential) -> None:
        """It replaces one of the same kind for the same node."""
        self.put(hashed(secret), credential)

    def put(self, secret_hash: str, credential: Credential) -> None:
        if credential.node:
            for kind in NODE_KINDS if credential.kind in NODE_KINDS else [credential.kind]:
                self._db.run(_REVOKE_KIND, name=credential.node, of=kind)
        values = credential._asdict()
        values |= asdict(values.pop("grant"))
        self._db.run(_ADD, hash=secret_hash, **values)

    def find(self, secret: str) -> Credential | None:
        return self.with_hash(hashed(secret))

    def with_hash(self, secret_hash: str) -> Credential | None:
        row = self._db.first(_FIND, hash=secret_hash)
        if row is None:
            return None
        kind, owner, job, pool, machine, *rest = row
        return Credential(kind, Grant(owner, job, pool, machine), *rest)

    def has(self, secret_hash: str) -> bool:
        return self._db.first(_FIND, hash=secret_hash) is not None

    def issued_to(self, user: str) -> list[Issued]:
        return list(map(Issued._make, self._db.run(_ISSUED, user=user)))

    def revoke(self, secret_hash: str) -> None:
        self._db.run(_REVOKE, of=secret_hash)

    def revoke_with_descendants(self, secret_hashes: Iterable[str]) -> set[str]:
        """Also what was made with them, and with that in turn. Gives all of those."""
        revoked = set[str]()
        left = list(secret_hashes)
        while left:
            secret_hash = left.pop()
            revoked.add(secret_hash)
            self.revoke(secret_hash)
            left += (child for (child,) in self._db.run(_CHILDREN, of=secret_hash))
        return revoked

    def forget_browsers(self, now: float) -> None:
        """Those whose time is up."""
        self._db.run(_DROP_EXPIRED, now=now)

    def has_browsers(self, now: float) -> bool:
        return self._db.first(_ANY_BROWSER, now=now) is not None

    def is_enrolled(self, node: str) -> bool:
        return self._db.first(_ENROLLED, name=node) is not None
