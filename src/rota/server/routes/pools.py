"""Pools and their machines. A pool's settings run programs as the server's account, so only that may give them."""

from litestar import delete, get, post
from litestar.datastructures import State
from litestar.params import FromPath, JSONBody

from rota.core import queries
from rota.core.inputs.autoscaler import (
    LiftBans,
    PausePool,
    RemovePool,
    ResumePool,
    StartTrialMachine,
    StopMachine,
)
from rota.core.state.clock import Now
from rota.errors import DeniedError, NotFoundError, RefusedError
from rota.model.cluster.clouds import Ban
from rota.model.cluster.pools import Machine
from rota.model.views import MachineView, PoolView
from rota.server.auth.guard import USERS
from rota.server.autoscaler import scaling_loop
from rota.server.ops import reloading
from rota.server.queries import cluster_queries
from rota.server.routes.request_context import Call, Key, Number, caller_of, service_of
from rota.server.writer import Writer
from rota.wire import api


def _views(writer: Writer) -> list[PoolView]:
    return [cluster_queries.pool_view(writer, pool) for _, pool in sorted(writer.cluster.pools.items())]


def _view(writer: Writer, name: str) -> PoolView:
    return cluster_queries.pool_view(writer, queries.find_pool(writer.cluster, name))


def _change(writer: Writer, change: PausePool | ResumePool) -> None:
    queries.find_pool(writer.cluster, change.pool)
    writer.apply(change)


def _machine(writer: Writer, key: int) -> Machine:
    if machine := writer.store.machine_records.machine(key):
        return machine
    raise NotFoundError(f"there is no machine {key}")


@get("/pools", allows=USERS)
async def list_pools(state: State) -> list[PoolView]:
    return _views(service_of(state).writer)


@post("/pools", status_code=200)
async def reload_pools(state: State) -> list[PoolView]:
    """Read rota.toml again. If the file is wrong, nothing changes."""
    await reloading.reload(service_of(state))
    return _views(service_of(state).writer)


@post("/pools/{name:str}", status_code=200, allows=frozenset({"local"}))
async def add_pool(state: State, name: FromPath[str], data: JSONBody[api.AddPool]) -> PoolView:
    """Add a pool, or replace the settings of one that was added so."""
    from rota.pools import kinds, variants
    from rota.server.autoscaler import pool_driver

    writer = service_of(state).writer
    spec = variants.changed(kinds.parse(name, data.settings), {}, data.defaults)
    if data.for_a_job:
        await pool_driver.try_out(service_of(state), spec)

    def add(now: Now) -> None:
        known = writer.cluster.pools.get(name)
        if known and known.record.in_file and not known.record.removed:
            raise RefusedError(f"pool {name} is in rota.toml", "change it there, and run `rota pools reload`")
        scaling_loop.check(writer, spec)
        scaling_loop.put(writer, spec, in_file=False)

    await writer.commit(add)
    return _view(writer, name)


@post("/pools/{name:str}/variants", status_code=200, allows=USERS)
async def add_variant(
    state: State, request: Call, name: FromPath[str], data: JSONBody[api.AddPool]
) -> PoolView:
    """The pool for a job that asks a batch system for these settings: this one if it has them, or else a copy."""
    from rota.pools import variants
    from rota.server.autoscaler import pool_driver

    writer = service_of(state).writer
    is_local = caller_of(request).role == "local"
    own = queries.find_pool(writer.cluster, name).record.spec
    # A script may name rota's queue for the pool, which Slurm does not know.
    asked = {key: value for key, value in data.settings.items() if (key, value) != ("partition", own.queue)}
    changed = variants.changed(own, asked, data.defaults if is_local else {})
    if changed == own:
        return _view(writer, name)
    if not is_local:
        differing = [key for key in changed.options if changed.options[key] != own.options.get(key)]
        raise DeniedError(
            f"pool {name} does not have the script's {' and '.join(differing)}",
            f"only the server's account may choose those; with --pool {name} the pool's own count",
        )
    spec = variants.for_a_job(changed)
    await pool_driver.try_out(service_of(state), spec)

    def add(now: Now) -> None:
        scaling_loop.check(writer, spec)
        scaling_loop.put(writer, spec, in_file=False)

    await writer.commit(add)
    return _view(writer, spec.name)


@delete("/pools/{name:str}", status_code=200)
async def remove_pool(state: State, name: FromPath[str]) -> None:
    writer = service_of(state).writer

    def remove(now: Now) -> None:
        if queries.find_pool(writer.cluster, name).record.in_file:
            raise RefusedError(f"pool {name} is in rota.toml", "delete it there, and run `rota pools reload`")
        writer.apply(RemovePool(name))

    await writer.commit(remove)


@post("/pools/{name:str}/pause", status_code=200, browser=True)
async def pause_pool(state: State, name: FromPath[str]) -> PoolView:
    writer = service_of(state).writer
    await writer.commit(lambda now: _change(writer, PausePool(name)))
    return _view(writer, name)


@post("/pools/{name:str}/resume", status_code=200, browser=True)
async def resume_pool(state: State, name: FromPath[str]) -> PoolView:
    writer = service_of(state).writer
    await writer.commit(lambda now: _change(writer, ResumePool(name)))
    return _view(writer, name)


@post("/pools/{name:str}/machines", status_code=200)
async def start_machine(state: State, request: Call, name: FromPath[str], key: Key = "") -> MachineView:
    """Start one for a test, whatever the demand and even in a pause."""
    writer = service_of(state).writer

    def start(now: Now) -> Machine:
        pool = queries.find_pool(writer.cluster, name)
        if pool.record.spec.is_standing:
            raise RefusedError(f"pool {name} keeps SSH hosts", "`rota nodes ping HOSTS` tests those")
        return writer.apply(StartTrialMachine(name, caller_of(request).user, key))

    await service_of(state).until_described()
    return cluster_queries.machine_view(await writer.commit(start))


@post("/bans/clear", status_code=200, browser=True)
async def clear_bans(state: State, data: JSONBody[api.ClearBans]) -> list[Ban]:
    """Answers with those that it lifted."""
    writer = service_of(state).writer

    def clear(now: Now) -> list[Ban]:
        cluster = writer.cluster
        lifted = []
        for pool in [queries.find_pool(cluster, data.pool)] if data.pool else cluster.pools.values():
            chosen = [ban for ban in pool.record.bans if ban.is_about(data.subject)]
            writer.apply(LiftBans(pool.record.spec.name, chosen))
            lifted += chosen
        return lifted

    return await writer.commit(clear)


@get("/machines/{machine:int}", allows=USERS)
async def show_machine(state: State, machine: Number) -> MachineView:
    return cluster_queries.machine_view(_machine(service_of(state).writer, machine))


@delete("/machines/{machine:int}", status_code=200)
async def stop_machine(state: State, machine: Number) -> None:
    """Its tasks run again elsewhere."""
    writer = service_of(state).writer

    def stop(now: Now) -> None:
        pool = writer.cluster.pools.get(_machine(writer, machine).pool)
        if pool and machine in pool.machines:
            writer.apply(StopMachine(pool.record.spec.name, machine, blameless=True))

    await writer.commit(stop)


HANDLERS = [
    list_pools,
    reload_pools,
    add_pool,
    add_variant,
    remove_pool,
    pause_pool,
    resume_pool,
    start_machine,
    show_machine,
    stop_machine,
    clear_bans,
]
