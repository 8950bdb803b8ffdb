"""One row that cannot be read is set aside and reported, and stops nothing else."""

import contextlib
import sqlite3

import pytest

import rota
from rota.core.inputs.cluster import PutProject
from rota.model.cluster.nodes import Grant
from rota.model.cluster.projects import Project
from rota.model.jobs.job import After, Condition, JobFilter
from rota.store.credentials import NODE_KINDS, Credential

from support.clusters import gate, until
from support.core_model import CoreModel

GARBAGE = ["'{'", "CAST(x'ff7b' AS TEXT)", '\'{"name": "other"}\'']


def damage(cluster, *statements):
    cluster.client.down()
    with contextlib.closing(sqlite3.connect(cluster.home / "rota.db")) as database, database:
        for statement in statements:
            assert database.execute(statement).rowcount, statement


def stored(core, table):
    return core.store.database._driver.execute(f"SELECT record FROM {table}").fetchall()


@pytest.mark.parametrize("garbage", GARBAGE)
@pytest.mark.parametrize("table", ["users", "queues", "nodes", "projects"])
def test_running_tasks_go_on_nothing_new_starts_and_the_row_is_kept(tmp_path, table, garbage):
    core = CoreModel(tmp_path)
    core.join(cpus=1)
    core.apply(PutProject(Project("bio")))
    running, waiting = core.submit(project="bio"), core.submit(project="bio")
    core.store.database._driver.execute(f"UPDATE {table} SET record = {garbage}")
    rows = stored(core, table)
    core._check_state = lambda: None  # the store does not follow a stand-in
    core.restart()
    core.join(cpus=1)
    core.finish(running, after_s=5)
    assert (core.job(running).state, core.job(waiting).state) == ("succeeded", "waiting")
    assert stored(core, table) == rows
    assert "is damaged" in core.store.damage.warning("ada", is_admin=True)


@pytest.mark.parametrize("kind", NODE_KINDS)
def test_a_damaged_node_keeps_the_owner_of_its_credential(tmp_path, kind):
    core = CoreModel(tmp_path)
    core.join("n1")
    core.store.credentials.add("secret", Credential(kind, Grant("ada"), "n1"))
    core.store.database._driver.execute("UPDATE nodes SET record = '{'")
    assert [node.grant.owner for node in core.store.records.nodes()] == ["ada"]


@pytest.mark.parametrize(
    "change",
    [
        "jobs SET record = '[]' WHERE id = 1",
        "jobs SET record = replace(record, '\"ada\"', '\"root\"') WHERE id = 1",
        "tasks SET phase = 'x', slot = 0 WHERE job = 1",
        "tasks SET attempts = 'x' WHERE job = 1",
        "tasks SET slot = 99 WHERE job = 1",
        "tasks SET first = 7 WHERE job = 1",
        "slots SET allotment = '' WHERE job = 1",
        "slots SET opened_at = 'x' WHERE job = 1",
    ],
)
def test_a_damaged_job_is_listed_as_cancelled_and_nothing_waits_for_it(tmp_path, change):
    core = CoreModel(tmp_path)
    core.join(cpus=1)
    damaged, sound = core.submit(), core.submit()
    heir = core.submit(after=(After(damaged, Condition.SUCCESS),))
    core.store.database._driver.execute(f"UPDATE {change}")
    core.restart()
    core.join(cpus=1)
    listed = {job.id: job for job in core.store.accounting.newest(JobFilter(), 99, 99)}
    assert [listed[key].state for key in (damaged, sound, heir)] == ["cancelled", "running", "cancelled"]
    assert listed[damaged].owner == "ada" and "damaged" in listed[damaged].cancelled_because


def test_an_admin_is_told_what_is_damaged_and_nothing_is_allowed_until_it_is_mended(fresh):
    fresh.serve()
    fresh.client.add_queue("small", max_cpus=1)
    fresh.client.add_project("bio")
    eve, bob = fresh.as_user("eve", admin=True, max_cpus=1), fresh.as_user("bob")
    job, [node] = fresh.shell(f"touch started; {gate()}"), fresh.client.nodes()
    until((fresh.cwd / "started").exists)
    damage(
        fresh,
        "UPDATE users SET record = '{' WHERE name = 'eve'",
        "UPDATE queues SET record = '{' WHERE name = 'small'",
        "UPDATE nodes SET record = '{'",
        "UPDATE projects SET record = '{'",
    )
    fresh.start_server()
    fresh.spawn("agent", "--cpus", "2")
    (fresh.cwd / "gate").touch()
    assert fresh.client.wait(job, timeout=60).state == "succeeded" and fresh.causes(job) == ["success"]
    assert bob.submit(["true"], hold=True)
    for attempt, refusal in (
        (lambda: eve.submit(["true"]), "may not submit"),
        (lambda: eve.add_user("eve"), "only an admin"),
        (lambda: bob.submit(["true"], queue="small"), "closed"),
        (lambda: bob.submit(["true"], project="bio"), "banned"),
        (lambda: fresh.client.set_project("bio", banned=None), "`rota projects add bio`"),
        (lambda: fresh.client.set_user("eve", weight=2), "`rota users add eve`"),
        (lambda: fresh.client.set_queue("small", closed=False), "`rota queues add small`"),
    ):
        with pytest.raises(rota.RefusedError, match=refusal):
            attempt()
    later = fresh.shell("true")
    assert fresh.client.show(later).state == "waiting"
    assert "the record of queue small is damaged" in fresh.rota("ls").stderr
    fresh.client.add_queue("small", max_cpus=1)
    assert "`rota users add eve`" in fresh.rota("ls").stderr
    fresh.client.add_user("eve", max_cpus=1)
    assert "`rota projects add bio`" in fresh.rota("ls").stderr
    fresh.client.add_project("bio")
    assert f"`rota nodes resume {node.name}`" in fresh.rota("ls").stderr
    fresh.rota("nodes", "resume", node.name)
    assert fresh.client.wait(later, timeout=60).state == "succeeded"
    fresh.kill("server")
    fresh.start_server()
    assert eve.submit(["true"], queue="small", project="bio", hold=True) and fresh.rota("ls").stderr == ""


def test_damage_to_what_one_job_left_costs_no_other(fresh):
    (work := fresh.cwd / "work").mkdir()
    fresh.cwd, client = work, fresh.client
    with fresh.executor() as executor:
        assert [executor.submit(abs, number).result() for number in (1, 2)] == [1, 2]
    listed, unreadable = (client.wait(fresh.shell(f"date > {name}", snapshot=True)).id for name in "ab")
    damage(
        fresh,
        f"UPDATE attempts SET results = x'c1', usage = x'c1' WHERE job = {executor.job} AND first = 0",
        f"UPDATE files SET entries = x'c1', state = 'pending' WHERE job = {listed}",
        f"UPDATE submissions SET work = x'c1' WHERE job = {unreadable}",
        f"UPDATE files SET state = 'pending' WHERE job = {unreadable}",
        f"UPDATE slots SET allotment = '' WHERE job = {listed}",
        "UPDATE landed SET record = ''",
        "INSERT INTO pools VALUES ('cloud', '')",
        "INSERT INTO machines VALUES (1, 0, '')",
        """INSERT INTO machines VALUES (2, 0, '{"id": 2, "pool": "cloud", "created_at": 0, "since": 0}')""",
        "INSERT INTO charges VALUES (1, 1e12, '')",
        f"INSERT INTO notes VALUES (1, {executor.job}, 'warning', x'c1')",
    )
    client.wait(fresh.shell("echo new > a", snapshot=True), timeout=60)
    assert (work / "a").read_text() == "new\n"
    assert len(client.ls()) == 4 and client.usage() and client.statuses([listed, unreadable])[listed]
    with rota.Executor.attach(executor.job, home=fresh.home) as again:
        assert "damaged" in str(again.futures[0].exception(60)) and again.futures[1].result(60) == 2
    assert "cannot be read" in fresh.rota("fetch", listed, status=1).stderr
    assert (
        f"the submission of job {unreadable} cannot be read"
        in fresh.rota("show", unreadable, status=1).stderr
    )
    fresh.rota("rm", listed, unreadable)
    log = (fresh.home / "server.log").read_text()
    assert all(f"{row} is set aside" in log for row in ("pool=cloud", "machine=1", "charge=1", "note=1"))


def test_a_damaged_pool_comes_back_from_the_file_paused(fresh):
    fresh.home.mkdir()
    (fresh.home / "rota.toml").write_text(
        '[pools.own]\nkind = "command"\nlist = "true"\nlaunch = "true"\nterminate = "true"\n'
    )
    assert [pool.spec.name for pool in fresh.client.pools()] == ["own"]
    damage(fresh, "UPDATE pools SET record = ''")
    assert [pool.state for pool in fresh.client.pools()] == ["paused"]


def test_the_results_of_a_job_whose_record_is_damaged_are_not_deleted_unasked(fresh):
    with fresh.executor() as executor:
        executor.submit(bytes, 3_000_000)
    sound = fresh.client.wait(fresh.client.submit(["true"], stdin=fresh.cwd / fresh.script("x" * 999_999)))
    damage(
        fresh,
        "UPDATE jobs SET ended_at = ended_at - 30 * 86400",
        f"UPDATE jobs SET record = '' WHERE id != {sound.id}",
    )

    def sizes():
        with contextlib.suppress(FileNotFoundError):  # one is being deleted
            return {path.stat().st_size // 100_000 for path in fresh.home.glob("blobs/*/*")}

    assert fresh.client.ls()[-1].state == "succeeded"
    until(lambda: (found := sizes()) and 9 not in found and 30 in found)
