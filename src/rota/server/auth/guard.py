"""Who is calling, and the one check that every route passes.

A route names who may use it, and one that names nobody is for admins. A route about a job is for that job's
owner and for admins, unless it says that it is open to every user. A browser may read, and use the routes that say so.
"""

import asyncio
import hashlib
import hmac
import math
import os
import pwd
import secrets
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from rota.core.state.live import LiveJob
from rota.errors import DeniedError, NotFoundError, RefusedError, UnreachableError
from rota.host.home import write_secret
from rota.model.cluster.nodes import Grant, check_node_name
from rota.model.cluster.pools import Machine
from rota.model.cluster.users import check_user_name
from rota.server.auth import node_logins
from rota.server.queries import job_queries
from rota.server.writer import Writer
from rota.store.credentials import NODE_KINDS, Credential, hashed
from rota.wire.addresses import decode_token
from rota.wire.joining import LOGIN_S, Enrolled

# The local caller is the server's own account. A task is its owner, but never an admin, while its slot lasts.
# Whoever is logged in through a node has a task's role.
Role = Literal["local", "admin", "user", "task", "join", "node"]
ADMINS: frozenset[Role] = frozenset({"local", "admin"})
PEOPLE: frozenset[Role] = ADMINS | {"user"}
USERS: frozenset[Role] = PEOPLE | {"task"}
SITE_TOKEN = "site."  # starts the secret of the join token that root's server prints
_NOT_THROUGH_A_NODE = "do this on the server's machine, or after `rota login TOKEN`"


@dataclass(frozen=True)
class Caller:
    role: Role
    grant: Grant = Grant()
    node: str | None = None
    token: str | None = None  # the hash of the secret that it showed
    browser: bool = False
    expires_at: float | None = None  # of that secret
    shared_by_root: bool = False  # a site node, or the token that makes one
    through: str | None = None  # the node that speaks for this user
    only_looks_because: str | None = None

    @property
    def user(self) -> str:
        assert self.grant.owner, "only routes for users ask for the user"
        return self.grant.owner

    @property
    def is_admin(self) -> bool:
        return self.role in ADMINS

    def acts_for(self, user: str | None) -> bool:
        return self.is_admin or (self.role in USERS and self.user == user)

    def need_admin(self, what: str) -> None:
        if not self.is_admin:
            hint = _NOT_THROUGH_A_NODE if self.through else "`rota users` shows who is one"
            raise DeniedError(f"only an admin may {what}", hint)

    def check_may_change(self) -> None:
        if self.only_looks_because:
            raise DeniedError(self.only_looks_because, _NOT_THROUGH_A_NODE)


def account_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # as in a container that runs under any id
        return f"uid-{uid}"


def has_account(name: str) -> bool:
    try:
        return bool(pwd.getpwnam(name))
    except (KeyError, ValueError):
        return False


class Auth:
    def __init__(self, writer: Writer, account: str, key_file: Path) -> None:
        self.account = account
        self._writer = writer
        self._key_file = key_file
        self.connections: dict[asyncio.Task[object], Caller] = {}  # cancelling one's task closes it
        self.node_request_owners: dict[str, str] = {}  # by the hash of each open node request's secret
        self._key: bytes | None = None

    def check(
        self, *, uid: int | None, authorization: str, cookie: str | None, allowed: frozenset[Role]
    ) -> Caller:
        """`uid` is what the kernel says of a caller on a socket that goes by accounts."""
        if uid == os.getuid():
            caller = Caller("local", Grant(self.account))
        elif uid is not None:
            caller = self._person(account_name(uid))
        elif cookie and not authorization:
            caller = self._signed_in(cookie)
        else:
            caller = self._identify(authorization)
        if caller.role == "user" and "admin" in allowed and "user" not in allowed:
            caller.need_admin("do this")
        if caller.role not in allowed and caller.through:
            raise DeniedError(
                f"a login through the node {caller.through} does not allow this", _NOT_THROUGH_A_NODE
            )
        if caller.role not in allowed:
            article = "an" if caller.role == "admin" else "a"
            raise DeniedError(f"{article} {caller.role} credential does not allow this")
        return caller

    def check_owner(self, caller: Caller, job: int) -> str:
        """Gives the owner."""
        owner = job_queries.find(self._writer, job).owner
        if not caller.acts_for(owner):
            raise DeniedError(
                f"job {job} belongs to {owner}", "only its owner and admins may read or change it"
            )
        return owner

    def is_admin(self, name: str) -> bool:
        user = self._writer.cluster.users.get(name)
        return name in (self.account, "root") or bool(user and user.record.admin)

    def hold(self, task: asyncio.Task[object], caller: Caller) -> None:
        """The task serves a connection, which ends with the caller's credential."""
        self.connections[task] = caller
        if caller.expires_at is not None:
            timer = asyncio.get_running_loop().call_later(caller.expires_at - time.time(), task.cancel)
            task.add_done_callback(lambda _: timer.cancel())

    def within_parent(self, credential: Credential) -> Credential:
        """A token cannot make its holder's access last longer than itself. Call this within a commit."""
        if credential.parent is None:
            return credential
        if not (parent := self._writer.store.credentials.with_hash(credential.parent)):
            raise DeniedError("the token has been revoked")  # while this waited
        if parent.expires_at is None or parent.issuer != credential.issuer:
            return credential
        return credential._replace(expires_at=min(parent.expires_at, credential.expires_at or math.inf))

    def disconnect(self, tokens: set[str], former_admin: str | None = None) -> None:
        """Close what was opened with these tokens, or with powers that a user no longer has."""
        for task, caller in self.connections.items():
            demoted = caller.role == "admin" and caller.user == former_admin
            if (caller.token in tokens or demoted) and task is not asyncio.current_task():
                task.cancel()

    def disconnect_logins(self, node: str) -> None:
        for task, caller in self.connections.items():
            if caller.through == node:
                task.cancel()

    def issue(self, credential: Credential, prefix: str = "") -> str:
        """Call this within a commit."""
        secret = prefix + secrets.token_urlsafe(24)
        self._writer.store.credentials.add(secret, credential)
        return secret

    def enrol(self, caller: Caller, wanted: str, secret: str) -> Enrolled:
        """Give a node its name. The agent makes the secret, so that a lost reply enrols it only once.

        A node that joins again keeps its name, and runs the jobs that its new token allows.
        """
        credentials = self._writer.store.credentials
        known = credentials.find(secret)
        if known and not (known.kind in NODE_KINDS and known.node):
            raise RefusedError("a node needs a secret of its own")
        if known and (known.grant.is_temporary or caller.grant.is_temporary):
            return Enrolled(known.node or "", known.grant.owner)
        check_node_name(wanted)
        if len(secret) < 32:
            raise RefusedError("a node's secret must have at least 32 characters")
        name = (known and known.node) or caller.node or self._free_name(wanted, caller.grant)
        if not caller.token or not credentials.has(caller.token):  # used or revoked while this waited
            raise DeniedError("the token is no longer good")
        if caller.grant.machine:
            credentials.revoke(caller.token)
        credential = Credential("site_node" if caller.shared_by_root else "node", caller.grant, name)
        if known and known.kind == "exposed_node":
            credential = credential._replace(kind=known.kind)
        credentials.add(secret, credential)
        return Enrolled(name, caller.grant.owner, credential.kind == "site_node")

    def mark_exposed(self, node: Caller) -> None:
        """Call this within a commit."""
        credentials = self._writer.store.credentials
        known = credentials.with_hash(node.token or "")
        if node.token and known and known.kind == "node":
            credentials.put(node.token, known._replace(kind="exposed_node"))

    def vouch(self, node: Caller, user: str) -> str:
        """The secret of a login through this node."""
        check_user_name(user)
        if node.node not in self._writer.cluster.nodes:
            raise UnreachableError(f"the node {node.node} has not finished joining")
        login = node_logins.NodeLogin(node.token or "", int(time.time()) + LOGIN_S, user)
        self._through_node(login)
        return f"{login.text}.{self._signed(login.text)}"

    def _free_name(self, wanted: str, grant: Grant) -> str:
        name = wanted
        number = 1
        while self.is_taken(name, grant):
            number += 1
            name = f"{wanted[:90]}-{number}"
        return name

    def task_secret(self, slot: int) -> str:
        return f"slot.{slot}.{self._signed(str(slot))}"

    def task_seed(self, leader: int) -> bytes:
        """For the key that the nodes of one attempt share."""
        return bytes.fromhex(self._signed(f"nodes of slot {leader}"))

    def machine_secret(self, machine: Machine) -> str:
        """The same each time, so that a launch can be repeated. It is good only while it is issued."""
        return self._signed(f"machine {machine.id} {machine.created_at}")[:40]

    def _signed(self, text: str) -> str:
        if self._key is None:
            if not self._key_file.exists():
                write_secret(self._key_file, os.urandom(32))
            self._key = self._key_file.read_bytes()
        return hmac.new(self._key, text.encode(), hashlib.sha256).hexdigest()

    def blob_owner(self, caller: Caller, job: int | None, reading: str | None = None) -> str:
        """Whose blobs the caller means. A node has those of the jobs that it runs, and reads only theirs."""
        if caller.role != "node":
            return caller.user if job is None else self.check_owner(caller, job)
        node = self._writer.cluster.nodes.get(caller.node or "")
        slots = node.slots.values() if node else ()
        live = next((slot.job for slot in slots if slot.record.job == job), None)
        if not live or (reading and not self._may_read(live, reading)):
            raise NotFoundError("that file belongs to no job on this node")
        return live.record.owner

    def _may_read(self, job: LiveJob, blob: str) -> bool:
        """Its own, and those of the jobs whose results or files it takes."""
        holders = {job.record.id, *job.record.upstream, *(job.graph.input_jobs if job.graph else ())}
        return any(self._writer.store.payloads.uses_blob(key, blob) for key in holders)

    def is_taken(self, name: str, grant: Grant = Grant()) -> bool:
        node = self._writer.cluster.nodes.get(name)
        if node and grant.job and node.record.grant == grant and not node.connected:
            return False  # a job's host, back after its lease ran out
        return node is not None or self._writer.store.credentials.is_enrolled(name)

    def _person(self, name: str) -> Caller:
        return Caller("admin" if self.is_admin(name) else "user", Grant(name))

    def _holder(self, secret: str, credential: Credential) -> Caller:
        person = self._person(credential.grant.owner or "")
        return replace(person, token=hashed(secret), expires_at=credential.expires_at)

    def _signed_in(self, cookie: str) -> Caller:
        found = self._writer.store.credentials.find(cookie)
        if not found or found.kind != "browser" or (found.expires_at or 0) < time.time():
            raise DeniedError("this browser is no longer signed in", "`rota web` signs it in")
        return replace(self._holder(cookie, found), browser=True)

    def _owner_of_task(self, secret: str) -> str | None:
        """For what may be a `task_secret`, which is good while its slot lasts."""
        key = secret.split(".")[1]
        if not (key.isascii() and key.isdigit() and len(key) < 18):
            return None
        slot = self._writer.cluster.slots.get(int(key))
        if slot and hmac.compare_digest(secret.encode(), self.task_secret(slot.record.id).encode()):
            return slot.job.record.owner
        return None

    def _through_node(self, login: node_logins.NodeLogin) -> Caller:
        """What is open stays so when the login's hour is over, since the client has the next by then."""
        cluster = self._writer.cluster
        credential = self._writer.store.credentials.with_hash(login.credential)
        if not credential or login.expires_at < time.time():
            raise DeniedError("this login through a node has ended")
        node_logins.check_may_speak(credential, cluster.nodes.get(credential.node or ""), login.user)
        why = None
        if self.is_admin(login.user):
            is_built_in = login.user in (self.account, "root")
            why = node_logins.why_only_looking(cluster, credential, login.user, is_built_in=is_built_in)
        return Caller("task", Grant(login.user), through=credential.node, only_looks_because=why)

    def _identify(self, authorization: str) -> Caller:
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer" or not secret:
            raise DeniedError("this needs a token", "`rota login TOKEN` keeps one")
        if secret.startswith("rota-login-"):  # whole, as curl and Prometheus would send it
            secret = decode_token("login", secret).secret or ""
        if secret.startswith("slot."):
            if owner := self._owner_of_task(secret):
                return Caller("task", Grant(owner))
        elif secret.startswith(node_logins.PREFIX):
            text, _, signature = secret.rpartition(".")
            if hmac.compare_digest(signature.encode(), self._signed(text).encode()):
                return self._through_node(node_logins.NodeLogin.parse(text))
        elif owner := self.node_request_owners.get(hashed(secret)):
            return Caller("task", Grant(owner))
        elif credential := self._writer.store.credentials.find(secret):
            if credential.expires_at is not None and credential.expires_at < time.time():
                maker = "users token NAME"
                if credential.kind == "join":
                    is_shared = not credential.grant.owner or secret.startswith(SITE_TOKEN)
                    maker = "nodes token --everyone" if is_shared else "nodes token"
                raise DeniedError("the token has expired", f"`rota {maker}` makes a new one")
            if credential.kind == "user":
                return self._holder(secret, credential)
            caller = partial(Caller, grant=credential.grant, node=credential.node, token=hashed(secret))
            if credential.kind == "join":
                return caller("join", shared_by_root=secret.startswith(SITE_TOKEN))
            if credential.kind in NODE_KINDS:
                return caller("node", shared_by_root=credential.kind == "site_node")
        raise DeniedError("the server does not know this credential: it was revoked, or has ended")
