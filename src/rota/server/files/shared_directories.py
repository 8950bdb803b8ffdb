"""Finding out which nodes have a submit directory, and so whether a job needs a snapshot.

A node looks when a job is submitted and when it joins, unless the answer is known. It gets no task of
that directory meanwhile. That it has a directory is remembered until it reboots. That it lacks one is
remembered for less long, since somebody may mount it.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Container
from functools import lru_cache, partial
from pathlib import PurePosixPath
from typing import NamedTuple

from msgspec import DecodeError
from msgspec.structs import replace

from rota.core import queries
from rota.core.inputs.nodes import LookEnded, LookStarted
from rota.core.queries import admission
from rota.core.state.clock import Now
from rota.core.state.live import LiveNode
from rota.errors import DirectoryNeededError, SnapshotNeededError
from rota.host.home import own_site
from rota.model.cluster.nodes import Node, NodeInfo
from rota.model.files.sites import Evidence, Origin, Site, site_of
from rota.model.jobs.job import Job, JobPolicy
from rota.model.jobs.submissions import Submission
from rota.model.jobs.task_spec import TaskSpec
from rota.server.links.node_requests import NodeRequests, may_serve
from rota.server.writer import Writer
from rota.wire.node_requests import Look, NodeRequestDone

_NEW_MACHINE = "one that is yet to join"
_ANSWER_S = 10  # that a submit waits. A slower node is taken to lack the directory until it says otherwise
_LACKS_S = 3_600  # for which it is believed that a node lacks one
_INSISTING_S = 5  # the same, for a job that cannot do without the directory
_MOST_HAD = 1_000
_MOST_LACKED = 100
_AGAIN_S = 60  # after a look that failed


class _Question(NamedTuple):
    owner: str
    origin: Origin
    directory: str
    evidence: Evidence


class SharedDirectories:
    def __init__(self, writer: Writer, node_requests: NodeRequests) -> None:
        self._writer = writer
        self._node_requests = node_requests
        self._wanted: dict[str, dict[int, None]] = {}  # unfinished jobs, by their origins' first keys
        self._evidence = lru_cache(10_000)(self._read_evidence)
        self._looks: dict[tuple[str, str], asyncio.Future[None]] = {}  # by node and first key
        for job in writer.cluster.jobs.values():
            self.note(job.record)

    async def look_before(self, owner: str, submission: Submission) -> None:
        """Before a submit, have the nodes look for its directory."""
        constraints = submission.policy.constraints
        spec = submission.spec
        if spec.evidence and not constraints.ssh_hosts:
            origin = _origin(self._writer, owner, constraints.origin, spec)
            insists = submission.in_place_only or bool(spec.snapshot and spec.snapshot.is_partial)
            question = _Question(owner, origin, spec.cwd, spec.evidence)
            await self._look_everywhere(question, _INSISTING_S if insists else _LACKS_S)

    async def node_with(self, job: Job) -> LiveNode | None:
        """One that can write to the job's directory as its owner."""
        found = self._node_with(job)
        if not found and (question := self._question(job)):
            await self._look_everywhere(question, _LACKS_S)
            found = self._node_with(job)
        return found

    def note(self, job: Job) -> None:
        keys = job.policy.constraints.origin.keys
        if not keys or job.policy.constraints.ssh_hosts:
            return
        if not job.state.finished:
            self._wanted.setdefault(keys[0], {})[job.id] = None
        elif keys[0] in self._wanted:
            self._wanted[keys[0]].pop(job.id, None)
            if not self._wanted[keys[0]]:
                del self._wanted[keys[0]]

    def remembered(self, name: str, info: NodeInfo) -> NodeInfo:
        """What a joining node says of itself, with what is known of its disks."""
        known = self._writer.cluster.nodes.get(name)
        is_same = known is not None and known.record.info.incarnation == info.incarnation
        has = known.record.info.site.has if known and is_same else {}
        return replace(info, site=replace(info.site, has=has, lacks={}))

    def joined(self, node: LiveNode) -> None:
        self._look_for_jobs(node)

    def _look_for_jobs(self, node: LiveNode, failed: Container[str] = ()) -> None:
        """For the directories of unfinished jobs that are unknown to it, or whose look has failed."""
        if not node.record.info.runs_node_requests:
            return
        jobs = self._writer.cluster.jobs
        only_job = node.record.grant.job
        by_owner = defaultdict(list)
        # Of the jobs under a key, the oldest and the newest, since one's directory may have been deleted.
        samples = {key for ids in self._wanted.values() for key in (next(iter(ids)), next(reversed(ids)))}
        keys = {only_job} if only_job else samples
        for job in (jobs[key].record for key in keys if key in jobs):
            origin = job.policy.constraints.origin
            has_failed = bool(origin.keys) and origin.keys[0] in failed
            is_open = has_failed or origin.is_unknown_to(node.record.info.site)
            if is_open and may_serve(node, job.owner, only_job) and (question := self._question(job)):
                by_owner[job.owner].append(question)
        for questions in by_owner.values():
            self._look(node, questions)

    def _look_again(self, name: str, keys: set[str]) -> None:
        if node := self._writer.cluster.nodes.get(name):
            self._look_for_jobs(node, keys - node.looking)

    def _node_with(self, job: Job) -> LiveNode | None:
        origin = job.policy.constraints.origin
        able = (node for node in self._writer.cluster.nodes.values() if may_serve(node, job.owner, job.id))
        having = [node for node in able if origin.seen_from(node.record.info.site)]
        return min(having, key=lambda node: node.record.info.site.machine != origin.machine, default=None)

    def _question(self, job: Job) -> _Question | None:
        origin = job.policy.constraints.origin
        found = self._evidence(job.id) if origin.keys else None
        return _Question(job.owner, origin, *found) if found else None

    def _read_evidence(self, job: int) -> tuple[str, Evidence] | None:
        try:
            spec = self._writer.store.payloads.spec(job)
        except DecodeError:  # its job is cancelled when it gets a slot
            return None
        return (spec.cwd, spec.evidence) if spec.evidence else None

    async def _look_everywhere(self, question: _Question, trusted_s: float) -> None:
        looks = set()
        key = question.origin.keys[0]
        stale = time.time() - trusted_s
        for name, node in self._writer.cluster.nodes.items():
            site = node.record.info.site
            if question.origin.seen_from(site) or not may_serve(node, question.owner, None):
                continue
            if site.lacks.get(key, 0) < stale:
                looks.add(self._looks.get((name, key)) or self._look(node, [question]))
        if looks:
            await asyncio.wait(looks, timeout=_ANSWER_S)

    def _look(self, node: LiveNode, questions: list[_Question]) -> asyncio.Future[None]:
        name = node.record.name
        keys = {question.origin.keys[0] for question in questions}
        task = Look([(question.directory, question.evidence) for question in questions])
        answer = self._node_requests.start(node, questions[0].owner, task)

        def learn(done: NodeRequestDone, now: Now) -> None:
            if not done.cut_off and (live := self._writer.cluster.nodes.get(name)):
                site = _with_findings(live.record.info.site, questions, done.reaches, now.wall)
                self._writer.apply(LookEnded(name, keys, site, failed=bool(done.trouble)))
                if done.trouble:
                    asyncio.get_running_loop().call_later(_AGAIN_S, self._look_again, name, keys)

        async def see_through() -> None:
            try:
                await self._writer.commit(partial(learn, await answer))
            finally:
                for key in keys:
                    if self._looks.get((name, key)) is look:
                        del self._looks[name, key]

        self._writer.apply(LookStarted(name, keys))
        look = asyncio.create_task(see_through())
        self._looks |= {(name, key): look for key in keys}
        return look


def _with_findings(site: Site, questions: list[_Question], reaches: list[int], wall: float) -> Site:
    has = dict(site.has)
    lacks = dict(site.lacks)
    for index, (owner, origin, directory, evidence) in enumerate(questions):
        keys = evidence.keys(owner, origin.machine, directory)
        reach = reaches[index] if index < len(reaches) else 0
        if reached := keys[: max(reach, 0)]:
            has[reached[-1]] = wall
        lacks.pop(origin.keys[0], None)
        if has.keys().isdisjoint(origin.keys):
            lacks[origin.keys[0]] = wall
    newest_had = list(has.items())[-_MOST_HAD:]
    newest_lacked = list(lacks.items())[-_MOST_LACKED:]
    return replace(site, has=dict(newest_had), lacks=dict(newest_lacked))


def locate(writer: Writer, owner: str, submission: Submission, *, listening: bool) -> Submission:
    """Settle where the job's directory is seen, and ask for a snapshot if some node would need one."""
    spec = submission.spec
    policy = submission.policy
    origin = _origin(writer, owner, policy.constraints.origin, spec)
    if policy.constraints.ssh_hosts or not origin.keys:  # no node will look
        origin = replace(origin, namespace=None)
    sites = [*submission.sites, *expected_sites(writer, owner, policy, listening=listening)]
    may_grow = listening or bool(writer.cluster.pools) or policy.constraints.ssh_hosts
    constraints = replace(
        policy.constraints,
        origin=_widest(origin, sites, may_grow=may_grow),
        snapshot_bytes=spec.snapshot and spec.snapshot.size_bytes,
        needs_directory=bool(spec.snapshot and spec.snapshot.is_partial),
    )
    needs_it = submission.in_place_only or constraints.needs_directory
    if needs_it and constraints.ssh_hosts and not any(map(origin.seen_from, submission.sites)):
        raise DirectoryNeededError(f"none of the hosts has {spec.cwd}", "leave out --no-snapshot")
    if not spec.snapshot and not submission.in_place_only and not all(map(constraints.in_place, sites)):
        raise SnapshotNeededError(f"some nodes do not have {spec.cwd}, so the job needs a snapshot of it")
    return replace(submission, policy=replace(policy, constraints=constraints))


def expected_sites(writer: Writer, owner: str, policy: JobPolicy, *, listening: bool) -> list[Site]:
    """Of the nodes that a job may come to use, apart from its own SSH hosts."""
    cluster = writer.cluster
    constraints = policy.constraints
    sites = [_expected_site(writer, node) for node in admission.candidates(cluster, owner, policy)]
    has_ssh_pool = any(pool.record.spec.is_standing for pool in cluster.pools.values())
    may_join = (
        (has_ssh_pool and not constraints.pool)
        or queries.awaits_a_pool(cluster, policy)
        or (listening and not sites)
    )
    return [*sites, Site(_NEW_MACHINE)] if may_join and not constraints.ssh_hosts else sites


def is_everywhere(writer: Writer, job: Job, *, listening: bool) -> bool:
    """Whether every node that the job may come to use has its directory."""
    constraints = job.policy.constraints
    sites = expected_sites(writer, job.owner, job.policy, listening=listening)
    return constraints.needs_directory or (
        not constraints.ssh_hosts and all(map(constraints.origin.seen_from, sites))
    )


def _expected_site(writer: Writer, node: Node) -> Site:
    """A pool's next machine is another host. A batch system's will have this one's network mounts."""
    if not node.grant.machine:
        return node.info.site
    if not node.info.site.unknown:
        return replace(node.info.site, machine=_NEW_MACHINE)
    shares = writer.cluster.pools[node.grant.pool or ""].record.spec.kind in ("slurm", "gridengine")
    return site_of(_NEW_MACHINE, own_site()[1] if shares else "")


def _origin(writer: Writer, owner: str, given: Origin, spec: TaskSpec) -> Origin:
    shared = given.shared or any(map(PurePosixPath(spec.cwd).is_relative_to, writer.settings.shared_paths))
    keys = spec.evidence.keys(owner, given.machine, spec.cwd) if spec.evidence else ()
    return replace(given, shared=shared, keys=keys)


def _widest(origin: Origin, sites: list[Site], *, may_grow: bool) -> Origin:
    """Without the keys that no node needs. Jobs from many directories of one disk then share a scheduling class."""
    by_name = replace(origin, keys=())
    others = [site for site in sites if not by_name.seen_from(site)]
    if not others and (origin.shared or not may_grow):
        return replace(by_name, namespace=None)
    if not others:
        return replace(origin, keys=origin.keys[-1:]) if origin.mount else origin
    widest = (
        max((at for at, key in enumerate(origin.keys) if key in site.has), default=0) for site in others
    )
    return replace(origin, keys=origin.keys[min(widest) :])
