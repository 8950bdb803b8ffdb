"""A pool's credential: it reaches the tasks on the pool's nodes, and its machines go before it expires."""

import asyncio
import sys
import time
from pathlib import Path

import pytest

from rota.core.autoscaler import machines, pools
from rota.host.credential_renewal import read
from rota.model.cluster.clouds import Cloud, Condor
from rota.model.cluster.pools import PoolSpec
from rota.model.jobs.task_credentials import Source
from rota.server.commands.task_credentials import PoolCredentials
from rota.server.ops.disk_space import Disk
from rota.server.settings import Settings
from rota.server.writer import Writer
from rota.store.db.sqlite import Sqlite
from rota.store.store import Store

from engines import command
from support import credential_issuer
from support.clusters import alive, gate, lines, pids, until

RENEW = f"{sys.executable} {credential_issuer.__file__}"
DUE = 86_400  # as an age


@pytest.fixture
def site(fresh, tmp_path, monkeypatch):
    """Adds a pool whose credential is the file `proxy`."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    with command.Lab() as lab:
        fresh.configure(listen="127.0.0.1", kill_grace="500ms")
        fresh.start_server()
        settings = lab.settings | {"max_machines": 1, "credential": str(tmp_path / "proxy")}
        yield lambda **more: fresh.client.add_pool("lab", **settings | more)
        fresh.close()


def pool(cluster):
    return cluster.client.pools()[0]


def test_tasks_get_it_renewed_and_a_jobs_own_takes_its_place(fresh, site, tmp_path):
    credential_issuer.write("proxy", first := credential_issuer.certificate(600), DUE)
    site(renew=f"{gate(tmp_path / 'go')}; {RENEW} 9000", cpus=2)
    job = fresh.shell(f"echo $X509_USER_PROXY > {tmp_path}/where; {gate(tmp_path / 'gate')}", pool="lab")
    copy = Path(until(lambda: lines(tmp_path / "where"))[0])
    assert copy.read_bytes() == first
    credential_issuer.write("own", own := credential_issuer.certificate(600))
    assert (
        fresh.client.run(["sh", "-c", "cat $ROTA_CREDENTIAL"], pool="lab", credential="own").state
        == "succeeded"
    )
    assert fresh.client.output(job + 1).encode() == own
    Path("go").touch()
    until(lambda: first != copy.read_bytes() == Path("proxy").read_bytes())
    assert "issuer" not in fresh.rota("pools", "--json").stdout


@pytest.mark.slow
def test_machines_have_an_expiry_while_renewal_fails_also_after_a_restart(fresh, site, tmp_path):
    credential_issuer.write("proxy", credential_issuer.certificate(9_000))
    site(renew=f"[ -e {tmp_path}/mended ] && {RENEW} 9000", min_machines=1)
    until(lambda: pool(fresh).nodes)
    assert pool(fresh).machines[0].expires_at is None
    credential_issuer.write("proxy", credential_issuer.certificate(3_600), DUE)
    expires_at = until(lambda: pool(fresh).machines[0].expires_at)
    assert expires_at == pytest.approx(time.time() + 3_600, abs=60)
    fresh.kill("server")
    Path("proxy").unlink()
    fresh.start_server()
    until(lambda: pool(fresh).nodes)
    assert pool(fresh).machines[0].expires_at == expires_at
    Path("mended").touch()
    until(lambda: pool(fresh).machines[0].expires_at is None)


def test_an_ssh_host_takes_no_task_that_would_outlast_it(fresh, lab, tmp_path):
    path = credential_issuer.write(tmp_path / "proxy", credential_issuer.certificate(600), DUE)
    fresh.start_server()
    fresh.client.add_pool("lab", kind="ssh", hosts="h1", cpus=1, credential=str(path))
    job = fresh.shell("cat $X509_USER_PROXY", time="1h")
    assert (
        fresh.rota("run", "--time", "1m", "--", "sh", "-c", "cat $X509_USER_PROXY").stdout == path.read_text()
    )
    assert "h1" in fresh.client.show(job).message and not fresh.client.show(job).started_at
    credential_issuer.write(path, credential_issuer.certificate(9_000))
    fresh.client.wait(job, timeout=60)
    assert fresh.client.output(job) == path.read_text()


def test_a_machine_without_an_agent_keeps_the_expiry_that_it_was_booted_with(tmp_path):
    path = credential_issuer.write(tmp_path / "proxy", credential_issuer.certificate(600))
    spec = PoolSpec("east", "ec2", cloud=Cloud((), demand=Condor("127.0.0.1")), credential=Source(str(path)))

    async def boot_two():
        store = Store(Sqlite(tmp_path / "rota.db"), tmp_path / "blobs")
        writer = Writer(store, Disk(tmp_path, store.database), Settings(), "ada")
        cluster, keeping = writer.cluster, PoolCredentials(writer)
        await writer.commit(lambda now: pools.put(cluster, spec, in_file=False))
        running, pool = asyncio.create_task(keeping.run()), cluster.pools["east"]
        for life_s in (600, 9_000):
            credential_issuer.write(path, data := credential_issuer.certificate(life_s), age_s=1)
            await asyncio.to_thread(until, lambda data=data: keeping.current("east").data == data)
            await writer.commit(lambda now: machines.plan(cluster, pool, now))
            await asyncio.to_thread(until, lambda: all(m.expires_at for m in pool.machines.values()))
        running.cancel()
        writer.store.database.close()
        return [machine.expires_at - time.time() for machine in pool.machines.values()]

    assert asyncio.run(boot_two()) == pytest.approx([600, 9_000], abs=60)


@pytest.mark.slow
def test_a_machine_goes_before_it_expires_and_its_task_runs_again_after_a_renewal(fresh, site, tmp_path):
    credential_issuer.write("proxy", credential_issuer.certificate(9_000))
    site(renew=f"[ -e {tmp_path}/mended ] || {{ echo no entry >&2; exit 1; }}; {RENEW} 9000")
    job = fresh.shell(f"echo $$ >> {tmp_path}/pids; {gate(tmp_path / 'mended')}", pool="lab")
    [pid] = pids(tmp_path / "pids")
    credential_issuer.write("proxy", credential_issuer.certificate(12), DUE)
    expires_at = read(Source("proxy")).expires_at
    until(lambda: not alive(pid) and not pool(fresh).nodes)
    assert time.time() < expires_at
    until(lambda: not pool(fresh).machines)
    said = "cannot renew its credential: the command ended with status 1: no entry"
    until(lambda: said in (fresh.client.show(job).message or ""))
    Path("mended").touch()
    assert fresh.client.wait(job, timeout=60).state == "succeeded"
    assert [attempt.node for attempt in fresh.client.attempts(job)][-1] == "lab-2"
