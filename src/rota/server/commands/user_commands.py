"""Users and their tokens. Each change runs inside one of the writer's rounds."""

from msgspec import UNSET
from msgspec.structs import replace

from rota.core import queries
from rota.core.inputs.cluster import AddUser, PutUser
from rota.core.state.clock import Now
from rota.errors import DeniedError, NotFoundError, RefusedError, UsageError
from rota.model.cluster.nodes import Grant
from rota.model.cluster.projects import project_name
from rota.model.cluster.users import NO_LIMITS, User, check_user_name
from rota.model.units import MAX_SECONDS
from rota.model.views import TokenView
from rota.server.auth.guard import Caller, has_account
from rota.server.commands import project_commands
from rota.server.commands.partial_updates import patched
from rota.server.service import Service
from rota.store.credentials import Credential, Issued, Kind
from rota.wire.addresses import Address
from rota.wire.api import ChangeUser, NewToken, Token

_ID_LENGTH = 10
_SHOWN_AS = {"user": "login", "link": "browser"}


def find(service: Service, name: str) -> User:
    """An account of this machine is a user before it has ever called."""
    if user := service.writer.cluster.users.get(name):
        return user.record
    if not has_account(name):
        raise NotFoundError(f"there is no user {name[:100]!r}", "`rota users add` makes one")
    return User(name)


def change(service: Service, name: str, asked: ChangeUser) -> set[str]:
    """Gives the tokens that it revoked."""
    cluster = service.writer.cluster
    damage = service.writer.store.damage
    is_damaged = damage.has("user", name)
    if is_damaged and not asked.create:
        raise RefusedError(
            f"the record of user {name} is damaged, so their other limits are not known",
            f"`rota users add {name}` with all of them makes it anew",
        )
    if is_damaged:
        was = User(name)
    elif asked.create and name not in cluster.users:
        check_user_name(name)
        was = User(name)
    else:
        was = find(service, name)
    if asked.admin is False and name in (service.account, "root"):
        raise RefusedError(f"{name} controls the server's files, and so is always an admin")
    user = patched(was, asked)
    if asked.queue is None:
        user = replace(user, limits=patched(was.limits, asked))
    else:
        if {asked.admin, asked.weight, asked.budget, asked.project} != {UNSET}:
            raise UsageError(
                "a user's role, weight, budget and project are the same in every queue",
                "set them without --queue",
            )
        queue = queries.resolve_queue(cluster, asked.queue)
        in_queues = dict(was.in_queues)
        in_queues[queue] = patched(in_queues.get(queue, NO_LIMITS), asked)
        in_queues = {each: limits for each, limits in in_queues.items() if limits != NO_LIMITS}
        user = replace(user, in_queues=in_queues)
    if isinstance(asked.project, str):
        default = project_name(asked.project)
        project_commands.check_default(cluster, name, default)
        user = replace(user, project=default)
    service.writer.apply(PutUser(user))
    damage.mend("user", name)
    may_be_demoted = (was.admin or is_damaged) and not user.admin
    if may_be_demoted:  # some of these tokens would make nodes that run everyone's jobs
        return _revoke(service, [token for token in _issued(service, name) if token.kind == "join"])
    return set()


def new_token(service: Service, caller: Caller, asked: NewToken, now: Now) -> Token:
    writer = service.writer
    user = asked.user or caller.user
    if asked.expires_s is not None and not 0 < asked.expires_s <= MAX_SECONDS:
        raise UsageError("a token must last for more than no time, and at most 100 years")
    if asked.everyone:
        caller.need_admin("make nodes that run everyone's jobs")
    if user != caller.user:
        caller.need_admin("make a token for someone else")
        find(service, user)
        if user in (service.account, "root") and caller.role != "local":
            raise DeniedError(f"only {user} may make a token for {user}")
    if asked.job is not None:
        user = service.auth.check_owner(caller, asked.job)
        if asked.kind != "join":
            raise UsageError("only a token for hosts can be tied to a job")
        if asked.job not in writer.cluster.jobs:
            raise RefusedError(f"job {asked.job} has finished, so it needs no hosts")
    elif not service.tls_port and not service.guest_socket:
        raise RefusedError("this server has no network port", "start it with `rota server --listen :7682`")
    expires_at = None if asked.expires_s is None else now.wall + asked.expires_s
    kind: Kind = "join" if asked.kind == "join" else "user"
    is_for_everyone = asked.everyone and kind == "join" and not asked.job
    grant = Grant(None if is_for_everyone else user, asked.job)
    credential = service.auth.within_parent(
        Credential(kind, grant, expires_at=expires_at, issuer=user, created_at=now.wall, parent=caller.token)
    )
    writer.apply(AddUser(user))
    secret = service.auth.issue(credential)
    if service.tls_port:
        address = service.tls_port.address(secret)
    else:
        guest_socket = service.guest_socket
        endpoints = (str(guest_socket.with_suffix(".tunnel")),) if guest_socket else ()
        address = Address(endpoints, None, secret)
    return Token(address, credential.expires_at, writer.settings.lease_s)


def tokens(service: Service, caller: Caller, name: str) -> list[TokenView]:
    _check_own(service, caller, name)
    return [
        TokenView(
            token.hash[:_ID_LENGTH], _SHOWN_AS.get(token.kind, token.kind), token.created_at, token.expires_at
        )
        for token in _issued(service, name)
    ]


def revoke(service: Service, caller: Caller, name: str, ids: tuple[str, ...]) -> set[str]:
    """With no ids, all of the user's. What was made with them goes too."""
    _check_own(service, caller, name)
    issued = {token.hash[:_ID_LENGTH]: token for token in _issued(service, name)}
    for key in ids:
        if key not in issued:
            raise NotFoundError(f"{name} has no token {key[:40]!r}", f"`rota users tokens {name}` lists them")
    return _revoke(service, [issued[key] for key in ids or issued])


def _check_own(service: Service, caller: Caller, name: str) -> None:
    if name != caller.user:
        caller.need_admin("see or revoke someone else's tokens")
        find(service, name)


def _issued(service: Service, name: str) -> list[Issued]:
    return service.writer.store.credentials.issued_to(name)


def _revoke(service: Service, issued: list[Issued]) -> set[str]:
    return service.writer.store.credentials.revoke_with_descendants(token.hash for token in issued)
