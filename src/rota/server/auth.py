"""Who is calling, and the one check that every route passes. A route is for users unless it says otherwise."""

import hashlib
import hmac
import os
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rota.errors import DeniedError, NotFoundError, RefusedError
from rota.model.nodes import Grant, check_node_name
from rota.server.writer import Writer
from rota.store.credentials import Credential
from rota.wire.home import write_secret

# A task is its owner for as long as its slot lasts. The local caller is the server's own account.
Role = Literal["local", "user", "task", "join", "node"]
USERS: frozenset[Role] = frozenset({"local", "user", "task"})
PEOPLE: frozenset[Role] = frozenset({"local", "user"})


@dataclass(frozen=True)
class Caller:
    role: Role
    grant: Grant = Grant()
    node: str | None = None

    @property
    def user(self) -> str:
        assert self.grant.owner, "only routes for users ask for the user"
        return self.grant.owner


class Auth:
    def __init__(self, writer: Writer, account: str, key_file: Path) -> None:
        self._writer, self._account, self._key_file = writer, account, key_file
        self._key: bytes | None = None

    def check(self, *, local: bool, authorization: str, allowed: frozenset[Role]) -> Caller:
        """`local` means the socket that only the server's own account can open."""
        caller = Caller("local", Grant(self._account)) if local else self._identify(authorization)
        if caller.role not in allowed:
            raise DeniedError(f"a {caller.role} credential does not allow this")
        return caller

    def issue(self, credential: Credential) -> str:
        """Call this within a commit."""
        secret = secrets.token_urlsafe(24)
        self._writer.store.credentials.add(secret, credential)
        return secret

    def enrol(self, caller: Caller, wanted: str, secret: str) -> str:
        """Give a node its name. The agent makes the secret, so that a lost reply enrols it only once."""
        credentials = self._writer.store.credentials
        if known := credentials.find(secret):
            if known.kind == "node" and known.node:
                return known.node
            raise RefusedError("a node needs a secret of its own")
        check_node_name(wanted)
        if len(secret) < 32:
            raise RefusedError("a node's secret must have at least 32 characters")
        name, number = caller.node or wanted, 1
        while not caller.node and self._is_taken(name, caller.grant):
            name = f"{wanted[:90]}-{(number := number + 1)}"
        credentials.add(secret, Credential("node", caller.grant, name))
        return name

    def task_secret(self, slot: int) -> str:
        if self._key is None:
            if not self._key_file.exists():
                write_secret(self._key_file, os.urandom(32))
            self._key = self._key_file.read_bytes()
        return f"slot.{slot}.{hmac.new(self._key, b'%d' % slot, hashlib.sha256).hexdigest()}"

    def blob_owner(self, caller: Caller, job: int | None, reading: str | None = None) -> str:
        """Whose blobs the caller means. A node has those of the jobs that it runs, and reads only theirs."""
        if caller.role != "node":
            return caller.user
        node = self._writer.cluster.nodes.get(caller.node or "")
        live = (
            next((slot.job for slot in node.slots.values() if slot.record.job == job), None) if node else None
        )
        if not live or (reading and not self._writer.store.payloads.uses_blob(live.record.id, reading)):
            raise NotFoundError("that file belongs to no job on this node")
        return live.record.owner

    def _is_taken(self, name: str, grant: Grant) -> bool:
        node = self._writer.cluster.nodes.get(name)
        if node and grant.job and node.record.grant == grant and not node.connected:
            return False  # a job's host, back after its lease ran out
        return node is not None or self._writer.store.credentials.is_enrolled(name)

    def _identify(self, authorization: str) -> Caller:
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer" or not secret:
            raise DeniedError("this needs a token", "`rota login TOKEN` keeps one")
        if secret.startswith("slot."):
            key = secret.split(".")[1]
            slot = (
                self._writer.cluster.slots.get(int(key))
                if key.isascii() and key.isdigit() and len(key) < 18
                else None
            )
            if slot and hmac.compare_digest(secret.encode(), self.task_secret(slot.record.id).encode()):
                return Caller("task", Grant(slot.job.record.owner))
        elif credential := self._writer.store.credentials.find(secret):
            if credential.expires_at is not None and credential.expires_at < time.time():
                maker = "nodes token" if credential.kind == "join" else "login --new-token"
                raise DeniedError("the token has expired", f"`rota {maker}` makes a new one")
            return Caller(credential.kind, credential.grant, credential.node)
        raise DeniedError("the server does not know this credential: it was revoked, or has ended")
