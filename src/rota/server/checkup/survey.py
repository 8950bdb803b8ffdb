"""Asking the nodes about accounts and directories: every user's for an admin, and else the caller's own."""

import asyncio
import contextlib
import pwd
from dataclasses import dataclass

from rota.core.state.live import LiveNode
from rota.host import this_node
from rota.host.files import evidence
from rota.model.files.sites import Evidence
from rota.server.auth.guard import Caller
from rota.server.links.node_requests import may_serve
from rota.server.service import Service
from rota.wire.node_requests import Inspect, Inspection, Look, NodeRequestDone

ANSWER_S = 15
_MOST_ACCOUNTS = 2_000
_SAMPLED_HOMES = 3


@dataclass(frozen=True)
class Directory:
    path: str
    owner: str  # as whom a node looks
    evidence: Evidence


@dataclass(frozen=True)
class Answers:
    inspection: Inspection | None  # None from an older agent
    trouble: str | None
    shares: dict[str, bool]  # by directory, where it could look


@dataclass(frozen=True)
class Survey:
    uids: dict[str, int | None]  # of the users that were asked about, on the server's machine
    answers: dict[str, Answers]  # by node


async def take(service: Service, caller: Caller, asked: list[tuple[str, Evidence]]) -> Survey:
    cluster = service.writer.cluster
    directories = [Directory(path, caller.user, seen) for path, seen in asked]
    if caller.is_admin:
        # Those with only a token, like Prometheus, need no account until they have a job.
        with_jobs = {job.record.owner for job in cluster.jobs.values()}
        people = await asyncio.to_thread(this_node.login_accounts)
        names = with_jobs | {account.pw_name for account in people[:_MOST_ACCOUNTS]}
        accounts = await asyncio.to_thread(_accounts, names | cluster.users.keys())
        names |= accounts.keys()
        names -= {name for name, user in cluster.users.items() if user.record.limits.banned}
    else:
        names = {caller.user}
        accounts = await asyncio.to_thread(_accounts, names)
    names -= {"root", service.account} if caller.is_admin else {"root"}
    uids = {name: accounts[name].pw_uid if name in accounts else None for name in sorted(names)}
    if caller.is_admin:
        with contextlib.suppress(TimeoutError):
            sampled = [accounts[name] for name in uids if name in accounts][:_SAMPLED_HOMES]
            directories += await asyncio.wait_for(asyncio.to_thread(_homes, sampled), ANSWER_S)
    nodes = {
        name: node
        for name, node in cluster.nodes.items()
        if not node.record.grant.is_temporary and may_serve(node, _owner(node, caller), None)
    }
    answers = await asyncio.gather(
        *(_ask(service, node, caller, uids, directories) for node in nodes.values())
    )
    return Survey(uids, dict(zip(nodes, answers, strict=True)))


def _owner(node: LiveNode, caller: Caller) -> str:
    return (caller.is_admin and node.record.grant.owner) or caller.user


def _accounts(names: set[str]) -> dict[str, pwd.struct_passwd]:
    found = {}
    for name in names:
        with contextlib.suppress(KeyError, ValueError):
            found[name] = pwd.getpwnam(name)
    return found


def _homes(accounts: list[pwd.struct_passwd]) -> list[Directory]:
    described = ((account, evidence.describe(account.pw_dir)) for account in accounts)
    return [Directory(account.pw_dir, account.pw_name, seen) for account, seen in described if seen]


async def _ask(
    service: Service,
    node: LiveNode,
    caller: Caller,
    uids: dict[str, int | None],
    directories: list[Directory],
) -> Answers:
    async def request(owner: str, look: Look) -> NodeRequestDone:
        try:
            return await asyncio.wait_for(service.agents.node_requests.start(node, owner, look), ANSWER_S)
        except TimeoutError:
            return NodeRequestDone(0, f"no answer within {ANSWER_S} s")

    users = [name for name in uids if may_serve(node, name, None)]
    inspect = Inspect(users, list(service.writer.settings.shared_paths))
    wanted = [each for each in directories if may_serve(node, each.owner, None)]
    inspected, *looks = await asyncio.gather(
        request(_owner(node, caller), Look([], inspect)),
        *(request(each.owner, Look([(each.path, each.evidence)])) for each in wanted),
    )
    shares = {
        each.path: look.reaches[0] > 0 for each, look in zip(wanted, looks, strict=True) if look.reaches
    }
    return Answers(inspected.inspection, inspected.trouble, shares)
