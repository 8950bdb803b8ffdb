"""Graphs of calls for a history: the client that submits them, and the part of a worker that finds their inputs."""

from functools import partial

from msgspec import msgpack

from rota.core.inputs.jobs import CloseJob
from rota.errors import RotaError
from rota.inside.inputs import Inputs as WorkersInputs
from rota.model.cluster.nodes import Grant
from rota.model.jobs.task_spec import Inputs
from rota.model.jobs.tasks import TaskId
from rota.server.auth.guard import Caller
from rota.server.commands import job_commands, retry_chain
from rota.server.queries import job_queries
from rota.wire.retry_requests import ChainRetry


class Client:
    """It adds pieces of calls to its jobs, each once the last is answered. Then it closes them, and may retry."""

    def __init__(self, simulation, jobs):
        self._simulation = simulation
        self._totals = dict.fromkeys(jobs, 0)
        self._calls = []
        self._pieces_left = simulation.chance.randint(2, 6)

    def go_on(self, added=()):
        simulation = self._simulation
        if added is None:  # refused, since its job was cancelled
            self._pieces_left = 0
        for call, inputs in added or ():
            self._calls.append(call)
            self._totals[call.job] += 1
            simulation.checker.inputs[call.job, call.position] = [
                (each.job, each.position) for each in inputs
            ]
        if not self._pieces_left:
            simulation.ask(self._close)
            for key in range(simulation.chance.randint(0, 3)):
                simulation.later(0, 20, simulation.ask, partial(self._retry, str(key)))
            return
        self._pieces_left -= 1
        job = simulation.chance.choice(list(self._totals))
        piece = self._piece(job)
        simulation.ask(lambda now: self._add(job, piece, now), self.go_on)

    def _piece(self, job):
        chance = self._simulation.chance
        seconds, count = chance.choice([(0.004, 12), (0.004, 30), (0.5, 5), (6, 2)])
        piece = Inputs(self._totals[job], [], b"function", depends_on={})
        known = self._calls.copy()
        is_chain = chance.random() < 0.5
        for position in range(piece.first, piece.first + count):
            inputs = chance.sample(known, min(len(known), chance.choice([0, 0, 1, 2, 5])))
            if is_chain and chance.random() < 0.9:
                inputs = known[-1:]
            if inputs:
                piece.depends_on[position] = tuple(inputs)
            piece.items.append(msgpack.encode([seconds, inputs]))
            known.append(TaskId(job, position))
        return piece

    def _add(self, job, piece, now):
        writer = self._simulation.service.writer
        live = job_commands.revive(writer, job_queries.find(writer, job), now)
        try:
            job_commands.add_calls(writer, live, "client", piece)
        except RotaError:
            if not live.record.cancelled_because:
                raise
            return None
        return [(TaskId(job, at), piece.depends_on.get(at, ())) for at in range(piece.first, piece.stop)]

    def _close(self, now):
        writer = self._simulation.service.writer
        for job in self._totals.keys() & writer.cluster.jobs.keys():
            writer.apply(CloseJob(job))

    def _retry(self, key, now):
        simulation = self._simulation
        writer = simulation.service.writer
        policies = [job_queries.find(writer, job).policy for job in self._totals]
        if all(policy.rerun for policy in policies):  # or the checker would take it for a rerun
            job = simulation.chance.choice(list(self._totals))
            retry_chain.retry(writer, Caller("user", Grant("ada")), job, ChainRetry(key, None, False), now)


class Worker:
    def __init__(self):
        self._batch = None
        self.inputs = WorkersInputs(None, lambda stored: stored)

    def load(self, runner, task):
        """How long the call takes, and what it is given for each input. Raises as a real worker's loading does."""
        run = runner.run
        if run.batch != self._batch:
            self._batch = run.batch
            self.inputs.begin_batch(run.results, runner.opened.job if run.has_chain else None)
        [item] = [piece.items[task - piece.first] for piece in run.inputs if piece.first <= task < piece.stop]
        seconds, inputs = msgpack.decode(item)
        self.inputs.loaded.clear()
        return seconds, {tuple(each): self.inputs.value_of(*each) for each in inputs}
