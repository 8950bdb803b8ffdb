"""Many nodes in one process, each on a real connection made by the agent's own link.

They run nothing. A task takes about $TASK_S seconds, and one in $FAILING fails.
Run it as `python -m support.simulated_nodes TOKEN NAME:COUNT:CPUS:GPUS...`; it prints a line once all have enrolled.
"""

import asyncio
import gc
import logging
import random
import resource
import secrets
import sys
import time

import msgspec
import uvloop
from msgspec.structs import replace

from rota.agent.link import Link
from rota.model.cluster.nodes import Gpu, NodeInfo, Status
from rota.model.files.sites import Site
from rota.model.jobs.tasks import Cause, Ending
from rota.net import http
from rota.wire import api, slots
from rota.wire.addresses import decode_token

from support.fake_node import Host, Play

_TRACEBACK = b"""Traceback (most recent call last):
  File "fit.py", line 88, in <module>
    model.fit(batches, rate=args.rate)
  File "fit.py", line 41, in fit
    raise FloatingPointError("the loss is no longer finite")
FloatingPointError: the loss is no longer finite
"""
_FAILURES = [(Ending(Cause.EXIT_CODE, 1), _TRACEBACK)] * 3 + [
    (Ending(Cause.OUT_OF_MEMORY, detail="it used more than it asked for"), b"")
]


class Node(Host):
    now = staticmethod(time.time)

    def __init__(self, name, cpus, gpus):
        gpu_devices = tuple(Gpu(f"GPU-{name}-{number}", "NVIDIA A100", 80 << 30) for number in range(gpus))
        super().__init__(
            name, NodeInfo(cpus, cpus << 32, "first", "cgroup", Site(name), gpus=gpu_devices, isolates=True)
        )
        self._timers = {}

    async def busy_gpus(self):
        return ()

    def held_runners(self):
        return {}

    def play(self, runner, task):
        env, chance = runner.opened.spec.env_overrides, random
        seconds = float(env.get("TASK_S", 0)) * chance.uniform(0.6, 1.4)
        if "FAILING" not in env:
            return Play(seconds)
        said = "".join(
            f"epoch {epoch:2}  loss {chance.uniform(2, 2.3) / epoch:.4f}\n" for epoch in range(1, 9)
        ).encode()
        if runner.run.attempt == 1 and chance.random() < 1 / float(env["FAILING"]):
            ending, stderr = chance.choice(_FAILURES)
            return Play(seconds / 2, ending, said, stderr)
        return Play(seconds, stdout=said)

    def advance(self, runner):
        super().advance(runner)
        if timer := self._timers.pop(runner, None):
            timer.cancel()
        if runner.deadline:
            self._timers[runner] = asyncio.get_running_loop().call_later(
                runner.deadline - time.time(), self.advance, runner
            )

    async def serve(self, address):
        link = Link(address, self)
        keeping = asyncio.create_task(link.keep())
        await asyncio.sleep(random.uniform(0, 5))
        while not keeping.done():
            link.heartbeat(
                slots.Heartbeat(
                    Status(random.uniform(0, 0.4), self.info.memory_bytes, 900 << 30), time.time()
                )
            )
            await asyncio.sleep(5)
        await keeping


def enrolled(join_address, name):
    secret = secrets.token_urlsafe(32)
    with http.exchange(
        join_address, "POST", "/enrol", body=[msgspec.json.encode(api.Enrol(name, secret))]
    ) as reply:
        reply.read()
    return replace(join_address, secret=secret)


async def main(token, *kinds):
    join_address, nodes = decode_token("join", token), []
    for name, *numbers in (kind.split(":") for kind in kinds):
        count, cpus, gpus = map(int, numbers)
        nodes += (Node(f"{name}{number:02}", cpus, gpus) for number in range(1, count + 1))
    addresses = [enrolled(join_address, node.name) for node in nodes]
    print("enrolled", flush=True)
    await asyncio.gather(*(node.serve(address) for node, address in zip(nodes, addresses, strict=True)))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    logging.disable(logging.WARNING)  # or each would tell of a restart
    gc.disable()  # one process stands for a thousand
    uvloop.run(main(*sys.argv[1:]))
