"""One seeded history: the real server, store and agents' state, with faults for a while and then none.

`python -m simulation.run FIRST STOP`, in tests/, runs a range of seeds.
"""

import asyncio
import contextlib
import logging
import random
import sqlite3
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from msgspec.structs import replace

from rota.agent.state import AgentState
from rota.core.inputs.cluster import PutUser
from rota.core.inputs.nodes import DrainNode
from rota.core.scheduler import backlog
from rota.errors import DiskFullError, RefusedError, RotaError, UnreachableError
from rota.host.home import Home
from rota.inside.inputs import NotReadyError
from rota.model.cluster.nodes import Drain, Gpu, Grant, NodeInfo, Status
from rota.model.cluster.pools import Phase, PoolSpec, Sighting
from rota.model.cluster.users import Limits, User
from rota.model.jobs.job import After, Condition, JobFilter, JobPolicy, Resources
from rota.model.jobs.submissions import Submission
from rota.model.jobs.task_spec import Command, Python, TaskSpec
from rota.model.jobs.tasks import Blob, Cause, Ending
from rota.model.version import PROTOCOL
from rota.server import service, writer
from rota.server.auth.guard import Caller
from rota.server.autoscaler import pool_driver, scaling_loop
from rota.server.commands import job_commands
from rota.server.net import disk_warning
from rota.server.ops.disk_space import Disk
from rota.server.queries import job_queries
from rota.server.settings import Settings
from rota.store.credentials import Credential
from rota.store.db.sqlite import Sqlite
from rota.store.store import Store
from rota.wire import api, slots
from rota.wire.addresses import Address, decode_token

from simulation import graphs
from simulation.checker import LOST_AFTER_S, MOST_CPUS, Checker
from simulation.network import EPOCH, Link, Loop
from support.fake_node import SUCCESS, Host, Play

_FAULTY_S, _PATIENCE_S, _MEMORY, _DISK_BYTES = 40, 5_000, 8 << 30, 1 << 20
_SCRATCH_BYTES = 100 << 30
_POOL = PoolSpec(
    "pool", "command", 2, _MEMORY, max_machines=2, idle_timeout_s=5, join_timeout_s=40, everyone=True
)


class Node(Host):
    def __init__(self, simulation, name, info, token=None):
        super().__init__(name, info)
        self._simulation, self._token, self.secret = simulation, token, f"the secret of {name}".ljust(32)
        self.link, self._down_since, self.cut_until, self.is_gone = None, simulation.loop.time(), 0, False
        self._timers = {}
        self._workers = defaultdict(graphs.Worker)
        self.full_until = self.starved_until = 0
        simulation.nodes.append(self)
        simulation.later(0, 1, self._connect)

    @property
    def is_lent(self):
        return self._token is not None

    @property
    def silent_s(self):
        return 0 if self._down_since is None else self._simulation.loop.time() - self._down_since

    def now(self):
        return EPOCH + self._simulation.loop.time()

    def send(self, message):
        self.link.send(message)

    def play(self, runner, task):
        chance, program = self._simulation.chance, runner.opened.spec.program
        if runner.opened.node_rank:  # a member only serves, until it is stopped
            self._simulation.checker.member_started(self, runner, task)
            return Play(2 * _PATIENCE_S)
        worker = self._workers[runner] if isinstance(program, Python) else None
        try:
            seconds, given = worker.load(runner, task) if worker else (float(program.argv[0]), {})
        except NotReadyError:
            return Play(0, Ending(Cause.DEPENDENCY))
        run = self._simulation.checker.started(
            self, runner, task, given, EPOCH + self._simulation.loop.time()
        )
        seconds *= chance.uniform(0.5, 1.5) if chance.random() < 0.97 else 20
        ending = Ending(Cause.EXIT_CODE, 1) if chance.random() < (0.02 if worker else 0.06) else SUCCESS
        values = (run.mark,) if worker else ()
        if chance.random() < (0.03 if worker else 0.1):
            values = (Blob(run.digest),)
            run.is_stored = self._simulation.store_blob(runner.opened.owner, run.digest)
        elif worker and worker.inputs.chain_job and ending is SUCCESS:
            worker.inputs.pass_on(task, run.mark)
        return Play(min(seconds, 40), ending, run.mark, values=values)

    def start(self, opened):
        if self._simulation.loop.time() < max(self.full_until, self.starved_until):
            self.perform(self.state.faulted(opened.slot, "it has no room"))
            self._heartbeat()
        else:
            super().start(opened)

    def read(self, slot, offset):
        """Without a descriptor it tries again, unless the agent has restarted or the slot is gone by then."""
        state = self.state
        if self._simulation.loop.time() < self.starved_until:
            self._simulation.later(0.5, 0.5, lambda: state is self.state and self.read(slot, offset))
        else:
            super().read(slot, offset)

    def _heartbeat(self):
        is_troubled = self._simulation.loop.time() < max(self.full_until, self.starved_until)
        if self.link:
            self.send(
                slots.Heartbeat(
                    Status(0, _MEMORY, 0, trouble="it has no room" if is_troubled else None), self.now()
                )
            )
        if is_troubled:
            self._simulation.later(1, 1, self._heartbeat)

    def on_end(self, runner, ending):
        if ending.cause is not Cause.DEPENDENCY:
            self._simulation.checker.ended(runner, ending)

    def discard(self, runner):
        self._simulation.checker.discarded(runner)
        super().discard(runner)

    def advance(self, runner):
        super().advance(runner)
        if timer := self._timers.pop(runner, None):
            timer.cancel()
        if runner.deadline:
            self._timers[runner] = self._simulation.loop.call_at(
                runner.deadline - EPOCH + 1e-5, self.advance, runner
            )

    def hear(self, link, messages):
        for message in messages:
            if link is not self.link or isinstance(message, api.Problem):
                return
            if isinstance(message, slots.Exit):
                self.switch_off()
                return
            if isinstance(message, slots.Welcome):
                if self.silent_s >= LOST_AFTER_S:
                    self._simulation.checker.excuse(set(self.runners.values()))
                self._down_since = self._down_since if link.is_ending else None
                self._heartbeat()
            self.perform(self.state.received(message))

    def note_down(self, link):
        link.is_ending = True
        if link is self.link and self._down_since is None:
            self._down_since = self._simulation.loop.time()

    def hang_up(self, link):
        if link and link is self.link:
            self.note_down(link)
            self.link = None
            self.state.disconnected()
            link.abandon()
            self._simulation.later(0, 1, self._connect)

    def restart_agent(self):
        self.hang_up(self.link)
        self.state = AgentState(self.name, self.info, list(self.runners))
        for slot, runner in self.runners.items():
            if runner.dead:
                self.state.runner_ended(slot, runner.lost_because)

    def kill_runner(self):
        for runner in [runner for runner in self.runners.values() if not runner.dead][:1]:
            self._simulation.checker.excuse({runner})
            self.end(runner, "its runner was killed")

    def wipe(self):
        self._simulation.checker.excuse(set(self.runners.values()))
        while self.runners:
            self.discard(self.runners.popitem()[1])
        self.info = replace(self.info, incarnation=f"{self.info.incarnation}+")
        self.restart_agent()

    def switch_off(self):
        if self.silent_s >= LOST_AFTER_S:
            self._simulation.checker.excuse(set(self.runners.values()))
        self.is_gone = True
        self.hang_up(self.link)
        while self.runners:
            self.discard(self.runners.popitem()[1])

    def _connect(self):
        simulation = self._simulation
        if self._token and self.silent_s >= LOST_AFTER_S:  # a machine's lease
            self.switch_off()
        if self.is_gone:
            return
        can_connect = simulation.loop.time() >= max(
            self.cut_until, self.starved_until, simulation.starved_until
        )
        caller = simulation.identify(self.secret) if can_connect else None
        if not caller:
            if joining := self._token and simulation.identify(self._token):
                simulation.ask(lambda now: simulation.service.auth.enrol(joining, self.name, self.secret))
            simulation.later(0.5, 2, self._connect)
            return
        self.link = Link(simulation, self)
        simulation.loop.create_task(simulation.service.agents.serve(self.link, caller, PROTOCOL))
        self.perform(self.state.connected())


class Engine:
    """It keeps its own books, refuses now and then, and loses replies."""

    def __init__(self, simulation):
        self._simulation, self._nodes = simulation, {}

    def launch(self, order):
        simulation, name = self._simulation, order.arguments[2].removeprefix("--name=")
        if simulation.is_faulty and simulation.chance.random() < 0.1:
            raise RefusedError("there is no room")
        self._nodes[order.name] = Node(
            simulation,
            name,
            NodeInfo(2, _MEMORY, name, disk_bytes=_SCRATCH_BYTES, bookable_disk_bytes=_SCRATCH_BYTES),
            decode_token("join", order.token).secret,
        )
        if simulation.is_faulty and simulation.chance.random() < 0.2:
            raise UnreachableError("the reply was lost")

    def list(self):
        return [Sighting(name, name, Phase.RUNNING) for name, node in self._nodes.items() if not node.is_gone]

    def terminate(self, machine):
        self._nodes[machine.name].switch_off()

    def last_words(self, name):
        return ""


class Simulation:
    def __init__(self, seed, directory):
        self.chance, self.loop, self.checker, self.nodes = random.Random(seed), Loop(), Checker(), []
        self.service, self.is_faulty, self.engine, self._home = None, False, Engine(self), Home(directory)
        self._has_pool, self._unanswered, self._failure = seed % 3 == 0, 0, None
        self._has_graph = seed % 2 == 0
        self._small_jobs = 16 if seed % 4 == 1 else 0  # each with a request of its own
        self._totals = {}  # of the arrays, by name
        self.full_until = self.starved_until = 0

    def run(self):
        """Gives what the database holds of attempts, by which two runs can be compared."""
        clock = SimpleNamespace(monotonic=self.loop.time, time=lambda: EPOCH + self.loop.time())
        with contextlib.ExitStack() as stack:
            for module in (writer, pool_driver, scaling_loop, disk_warning):
                stack.enter_context(patch.object(module, "time", clock))
            stack.enter_context(patch.object(pool_driver, "in_thread", self._slowly))
            stack.enter_context(patch.object(pool_driver.kinds, "engine", lambda place: self.engine))
            stack.enter_context(patch.object(service, "Writer", partial(Mortal, self)))
            stack.enter_context(patch.object(Disk, "measure", staticmethod(self._measure)))
            stack.enter_context(patch.multiple(backlog, _FEW=2, _FEW_IN_A_FAMILY=1))  # as in a long queue
            stack.callback(self._close)
            self.loop.set_exception_handler(self._fail)
            return self.loop.run_until_complete(self._play())

    @property
    def is_full(self):
        return self.loop.time() < self.full_until

    def _measure(self, directory):
        return _DISK_BYTES, 0 if self.is_full else _DISK_BYTES

    def store_blob(self, owner, digest):
        """As an agent does before it sends the report. It gives up on some."""
        if self.is_full and self.chance.random() < 0.5:
            return False
        (self._home.blobs / owner).mkdir(exist_ok=True)
        (self._home.blobs / owner / digest).touch()
        return True

    def later(self, least_s, most_s, action, *arguments):
        self.loop.call_later(self.chance.uniform(least_s, most_s), action, *arguments)

    def identify(self, secret):
        with contextlib.suppress(RotaError):
            return self.service and self.service.auth._identify(f"Bearer {secret}")
        return None

    def ask(self, change, then=lambda answer: None):
        """As a client does: again and again, until an answer arrives."""
        self._unanswered += 1
        asking = SimpleNamespace(is_open=True)

        def answered(future):
            error = future.exception()
            is_lost = not self.service or isinstance(error, writer.StoreError | DiskFullError)
            if asking.is_open and not is_lost and not (self.is_faulty and self.chance.random() < 0.15):
                asking.is_open, self._unanswered = False, self._unanswered - 1
                if error and not isinstance(error, RotaError):
                    raise error
                error or then(future.result())

        def send():
            if asking.is_open:
                self.later(0.5, 2, send)
                if self.service and self.loop.time() >= self.starved_until:
                    self.service.writer.commit(change).add_done_callback(answered)

        send()

    def kill_server(self):
        if self.service:
            self.service.writer.is_dead, self.service = True, None
            self._store.database.close()
            for task in asyncio.all_tasks(self.loop) - {self._main}:
                task.cancel()
            for link in filter(None, (node.link for node in self.nodes)):
                link.cut()
            self.later(0.1, self.chance.choice([2, 2, 2 * LOST_AFTER_S]), self._start_server)

    def _start_server(self):
        self._store = Store(Sqlite(self._home.database), self._home.blobs)
        self.checker.restarted(self._sql)
        network = SimpleNamespace(address=lambda secret: Address(("nowhere",), None, secret))
        settings = Settings(lost_after_s=LOST_AFTER_S, quarantine_s=3, shared_paths=("/",))
        self.service = service.Service(self._home, self._store, settings, network, expects_agent=False)
        self.loop.create_task(scaling_loop.run(self.service))
        self.loop.create_task(self.service.watch_disk())

    async def _play(self):
        self._main = asyncio.current_task()
        self._start_server()
        await self.service.writer.commit(self._set_up)
        await asyncio.sleep(2)
        self.is_faulty = True
        for number in range(self.chance.randint(2, 5)):
            self.later(0, _FAULTY_S / 2, self._submit, f"job-{number}")
        if self._has_graph:
            self.later(0, _FAULTY_S / 4, self._submit_graph, [])
        for number in range(self._small_jobs):
            self.later(0, _FAULTY_S / 8, self._submit, f"small-{number}", True)
        for _ in range(self.chance.randint(3, 25)):
            self.later(0, _FAULTY_S, self._meddle)
        while self.loop.time() < _PATIENCE_S and not self._failure:
            await asyncio.sleep(self.chance.uniform(0, 3 + self.loop.time() / 20))
            self.is_faulty = self.loop.time() < _FAULTY_S + 3
            if self.service:
                own = self.service.writer
                self.checker.looked(
                    [job_queries.job_view(own, job) for job in job_queries.newest(own, JobFilter(), 99, 99)]
                )
                busy = (
                    own.cluster.jobs
                    or own.cluster.slots
                    or any(pool.machines for pool in own.cluster.pools.values())
                )
                if not (
                    self.is_faulty or self._unanswered or busy or any(node.runners for node in self.nodes)
                ):
                    break
        if self._failure:
            raise self._failure
        self.checker.settled(self._sql, self.nodes, self.engine.list())
        return self._sql("SELECT job, first, stop, attempt, slot, cause, usage FROM attempts ORDER BY id")

    def _set_up(self, now):
        own = self.service.writer
        for number in range(self.chance.randint(1, 3)):
            node = Node(
                self,
                f"n{number}",
                NodeInfo(
                    self.chance.randint(2, 4), _MEMORY, "a", gpus=(Gpu("0"),), disk_bytes=_SCRATCH_BYTES
                ),
            )
            own.store.credentials.add(node.secret, Credential("node", Grant(), node.name))
        for name, cpus in MOST_CPUS.items():
            own.apply(PutUser(User(name, limits=Limits(max_cpus=cpus))))
        scaling_loop.apply_file(own, {"pool": _POOL} if self._has_pool else {}, now)

    def _submit(self, name, is_small=False):
        pick, known = self.chance.choice, list(self.checker.acknowledged.values())
        seconds, tasks = pick([(0.004, 20), (0.004, 50), (0.5, 8), (6, 4), (25, 2)])
        request = Resources(pick([1, 1, 2]), pick([None, 3 << 30]), pick([None, None, None, 0.5, 1]))
        if is_small:
            seconds, tasks = pick([0.5, 6]), 1
            request = Resources(
                1, self.chance.randint(1 << 30, 6 << 30), time_s=self.chance.randint(900, 9_000)
            )
        elif tasks < 10:
            own_nodes = sum(not node.is_lent for node in self.nodes)
            request = replace(request, nodes=pick([None, 1, own_nodes, min(own_nodes, 2)]))
        request = replace(
            request, preemptible=pick([False, False, True]), disk_bytes=pick([None, None, 40 << 30, 70 << 30])
        )
        after = (After(pick(known), Condition.ANY),) if known and pick([0, 0, 1]) else ()
        sweeps = [
            (job, self._totals[key]) for key, job in self.checker.acknowledged.items() if key in self._totals
        ]
        if sweeps and pick([0, 0, 1]):
            other, total = pick(sweeps)
            tasks = min(tasks, total)
            on = pick([Condition.SUCCESS, Condition.SUCCESS, Condition.ANY])
            after += (pick([After(other, on, each=True)] * 2 + [After(other, on, task=tasks)]),)
        self._totals[name] = tasks
        policy = self.checker.policy[name] = JobPolicy(
            request,
            retries=pick([0, 2]),
            rerun=request.preemptible or pick([True, True, False]),
            max_running=pick([None, None, 2]),
            after=after,
            begin_at=pick([None, None, None, EPOCH + self.loop.time() + 20]),
        )
        submission = Submission(
            name, name, TaskSpec(Command((str(seconds),), array=f"1-{tasks}"), "/", {}), policy
        )
        caller = Caller("user", Grant(pick(list(MOST_CPUS))))
        self.ask(
            lambda now: job_commands.submit(self.service.writer, caller, submission, now, listening=False),
            partial(self.checker.acknowledged.__setitem__, name),
        )

    def _submit_graph(self, jobs):
        """Two jobs of calls, which take each other's results."""
        if len(jobs) == 2:
            graphs.Client(self, jobs).go_on()
            return
        pick, name = self.chance.choice, f"calls-{len(jobs)}"
        policy = JobPolicy(
            Resources(pick([1, 1, 2])), retries=pick([0, 2]), rerun=pick([True, True, True, False])
        )
        self.checker.policy[name] = policy
        submission = Submission(name, name, TaskSpec(Python("python", "3.11", ()), "/", {}), policy)
        caller = Caller("user", Grant("ada"))

        def submitted(job):
            self.checker.acknowledged[name] = job
            self._submit_graph([*jobs, job])

        self.ask(
            lambda now: job_commands.submit(self.service.writer, caller, submission, now, listening=False),
            submitted,
        )

    def _meddle(self):
        pick = self.chance.choice
        node, job = pick([node for node in self.nodes if not node.is_gone]), self.chance.randint(1, 4)

        def partition():
            node.cut_until = self.loop.time() + pick([0, 5, 2 * LOST_AFTER_S])
            node.link and node.link.cut()

        def for_a_while(change, undo):
            def then(answer):
                self._unanswered += 1
                self.later(
                    0, 15, lambda: (self.ask(undo), setattr(self, "_unanswered", self._unanswered - 1))
                )

            self.ask(change, then)

        def requeue(now):
            self.checker.requeue(job, self._sql)
            job_commands.requeue(self.service.writer, job, None)

        def drain(how, now):
            if node.name in self.service.writer.cluster.nodes:
                self.service.writer.apply(DrainNode(node.name, how))

        def lack(party, what):
            return lambda: setattr(party, f"{what}_until", self.loop.time() + pick([2, 10, 2 * LOST_AFTER_S]))

        faults = [
            *(lack(party, what) for party in (self, node) for what in ("full", "starved")),
            partition,
            partition,
            node.restart_agent,
            node.restart_agent,
            node.kill_runner,
            node.wipe,
            self.kill_server,
        ]
        deeds = [
            lambda: self.ask(
                lambda now: job_commands.cancel(
                    self.service.writer, "ada", job, api.Cancel(pick([None, 1, 2]))
                )
            ),
            lambda: self.ask(requeue),
            lambda: for_a_while(partial(drain, pick([Drain.NOW, Drain.GENTLY])), partial(drain, Drain.NO)),
            lambda: for_a_while(
                lambda now: job_commands.hold(self.service.writer, job),
                lambda now: job_commands.release(self.service.writer, job, now),
            ),
        ]
        pick(faults + deeds)()

    async def _slowly(self, call):
        await asyncio.sleep(self.chance.uniform(0, 0.5))
        answer = call()
        await asyncio.sleep(self.chance.uniform(0, 0.5))
        return answer

    def _sql(self, query):
        return self._store.database._driver.execute(query).fetchall()

    def _fail(self, loop, context):
        self._failure = self._failure or context.get("exception")

    def _close(self):
        self._main, self.is_faulty = None, False
        self._start_server = lambda: None
        self.kill_server()
        self.loop.run_until_complete(asyncio.sleep(0.001))
        self.loop.close()


class Mortal(writer.Writer):
    """A commit may fail, and the server may die between a commit and what follows from it."""

    def __init__(self, simulation, store, *rest):
        self._simulation, self.is_dead, save = simulation, False, store.records.save

        def save_or_fail(events):
            save(events)
            if events and simulation.is_full and simulation.chance.random() < 0.3:
                error = sqlite3.OperationalError("database or disk is full")
                error.sqlite_errorcode = sqlite3.SQLITE_FULL
                raise error
            if events and simulation.is_faulty and simulation.chance.random() < 0.004:
                raise sqlite3.OperationalError("the database is out of order")

        store.records.save = save_or_fail
        super().__init__(store, *rest)

    def _round(self):
        if not self.is_dead:
            super()._round()  # whose replies and orders have not left yet
            if self._simulation.is_faulty and self._simulation.chance.random() < 0.004:
                self._simulation.kill_server()


class _Bugs(logging.Handler):
    """The server logs a bug and goes on. Here it ends the run."""

    def __init__(self, simulation):
        super().__init__()
        self._simulation = simulation

    def emit(self, record):
        if record.exc_info:
            self._simulation._fail(None, {"exception": record.exc_info[1]})


def simulate(seed):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        simulation, log = Simulation(seed, Path(directory)), logging.getLogger("rota")
        with patch.object(log, "handlers", [_Bugs(simulation)]), patch.object(log, "propagate", False):
            return simulation.run()


if __name__ == "__main__":
    seeds, failed, attempts = range(*map(int, sys.argv[1:])), 0, 0
    for seed in seeds:
        try:
            attempts += sum(stop - first for _, first, stop, *_ in simulate(seed))
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {error!r}", flush=True)
    print(f"{len(seeds) - failed:,} of {len(seeds):,} seeds passed, with {attempts:,} attempts")
    sys.exit(bool(failed))
