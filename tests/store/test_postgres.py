import contextlib
import threading

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import rota
from rota.model.cluster.users import User
from rota.model.events import UserChanged
from rota.store import migrations, schema
from rota.store.db.damage import Damage
from rota.store.db.database import Statement, StoreError
from rota.store.records import Records

from engines import postgres
from support.clusters import Cluster, gate, until

pytestmark = pytest.mark.xdist_group("postgres")


@pytest.fixture(scope="module")
def server(need):
    need(postgres)
    with postgres.Lab() as lab:
        yield lab


@pytest.fixture
def url(server):
    return server.new_database()


def test_the_same_migrations_give_the_fresh_schema(server):
    from rota.store.db.postgres import Postgres

    fresh, migrated = server.new_database(), server.new_database()
    with contextlib.closing(Postgres(migrated, taking=False)) as old:
        migrations.upgrade(old.engine(), "0003")
    for url in (fresh, migrated):
        with contextlib.closing(Postgres(url)) as database, database.engine().connect() as connection:
            context = MigrationContext.configure(connection)
            assert (context.get_current_revision(), compare_metadata(context, schema.metadata)) == (
                schema.REVISION,
                [],
            )


def test_a_deposed_server_can_commit_nothing(url):
    from rota.store.db.postgres import Postgres, TakenError

    first, losses = Postgres(url), []
    first.on_loss = losses.append
    with pytest.raises(TakenError):
        Postgres(url)
    with pytest.raises(StoreError), first.transaction():
        Records(first, Damage()).save([UserChanged(User("stale"))])
        with contextlib.closing(Postgres(url, taking=False)) as other:
            other._driver.execute("SELECT pg_terminate_backend(%s, 9000)", [first._driver.info.backend_pid])
        second = Postgres(url)
    with pytest.raises(StoreError), first.transaction():
        Records(first, Damage()).save([UserChanged(User("later"))])
    assert Records(second, Damage()).users() == [] and "hunter2" not in until(lambda: losses)[0]
    first.close(), second.close()


def take(url):
    from rota.store.db.postgres import Postgres, TakenError

    with contextlib.suppress(TakenError):
        return Postgres(url)


def test_a_server_that_freezes_halfway_through_a_batch_of_statements_is_deposed(url):
    def rows():
        yield from [{"row": 1}] * 1_000
        assert not take(url)  # at first it may only be slow
        until(lambda: take(url), 30).close()

    with contextlib.closing(take(url)) as first, pytest.raises(StoreError), first.transaction():
        first.run_many(Statement(sa.select(sa.bindparam("row"))), rows())


def test_so_is_one_that_freezes_just_after_a_batch(url):
    with contextlib.closing(take(url)) as first, pytest.raises(StoreError), first.transaction():
        # The driver asks for a flush after the batch if it has to wait for the replies.
        first.run_many(Statement(sa.select(sa.func.pg_sleep(sa.bindparam("s")))), [{"s": 0.2}] * 2)
        with first._driver.lock:  # which stops its heartbeat
            assert not take(url)
            until(lambda: take(url), 30).close()


def test_a_session_that_postgresql_ends_for_idling_in_a_transaction_is_a_failed_commit(url):
    with contextlib.closing(take(url)) as first, pytest.raises(StoreError), first.transaction():
        first._driver.execute("SET idle_in_transaction_session_timeout = '1500ms'")
        with first._driver.lock:
            until(lambda: take(url), 30).close()


def test_a_cluster_is_moved_with_all_that_it_holds_and_its_tasks_go_on(fresh, url):
    fresh.serve()
    fresh.client.add_project("bio", members=fresh.client.whoami())
    done = fresh.client.wait(fresh.shell("echo out$ROTA_TASK; [ $ROTA_TASK != 2 ]", array="1-3"))
    with fresh.executor(name="calls") as executor:
        assert max(executor.map(abs, range(-500, 0))) == 500
    running = fresh.shell(f"echo before; {gate()}; echo after")
    until(lambda: fresh.client.output(running))
    usage = fresh.client.job_usage(done)
    assert "the server is running" in fresh.rota("db", "copy", url, status=1).stderr
    fresh.rota("down")
    assert "hunter2" not in fresh.rota("db", "copy", url).stderr
    assert "already holds a cluster" in fresh.rota("db", "copy", url, status=1).stderr
    (fresh.home / "rota.db").unlink()
    fresh.configure(database=url)
    fresh.serve()
    assert fresh.client.show(done) == done and fresh.client.output(done) == "out1\nout2\nout3\n"
    assert [f.result() for f in rota.Executor.attach("calls", home=fresh.home).futures] == list(
        range(500, 0, -1)
    )
    (fresh.cwd / "gate").touch()
    assert (
        fresh.client.wait(running).state == "succeeded" and fresh.client.output(running) == "before\nafter\n"
    )
    assert fresh.client.job_usage(done) == usage and usage.used_cpu_hours
    assert [(row.project, row.jobs) for row in fresh.client.usage("project")] == [("bio", 3)]
    assert len(fresh.client.ls(project="bio")) == len(fresh.client.ls()) == 3
    fresh.client.add_project("chem")
    fresh.client.remove_project("bio")
    fresh.kill("server")
    fresh.start_server()
    assert [project.name for project in fresh.client.projects()] == ["chem"]
    assert fresh.shell("true") == running + 1 and "hunter2" not in fresh.rota("config").stdout
    assert not (fresh.home / "rota.db").exists()


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def test_a_backup_taken_under_load_is_a_whole_cluster(fresh, request, kind):
    if kind == "postgresql":
        fresh.configure(database=request.getfixturevalue("url"))
    fresh.serve()
    fresh.client.add_project("bio")
    fresh.client.wait(fresh.shell("seq 2000000"))
    held = fresh.client.submit(
        script=fresh.cwd / fresh.script("echo kept", "job.sh"), hold=True, cwd=fresh.cwd
    )
    stop, jobs = threading.Event(), []
    submitter = threading.Thread(
        target=lambda: [jobs.append(fresh.shell("true", hold=True)) for _ in iter(stop.is_set, True)]
    )
    submitter.start()
    acknowledged = until(lambda: jobs[-1:])[0]
    fresh.rota("db", "backup", "saved")
    stop.set(), submitter.join()
    assert "exists" in fresh.rota("db", "backup", "saved", status=1).stderr
    with contextlib.closing(Cluster(fresh.cwd / "saved", fresh.cwd)) as restored:
        assert restored.client.show(acknowledged).state == "held"
        assert restored.client.projects() == fresh.client.projects() != []
        restored.client.wait(restored.client.release(held))
        assert restored.client.output(held) == "kept\n" and restored.client.output(1).endswith("\n2000000\n")


@pytest.mark.parametrize(
    ("database", "words"),
    [
        ("mysql://x", "not a URL like postgresql://"),
        ("postgresql://me:hunter2@/none?host=/nowhere", "cannot reach"),
    ],
)
def test_a_wrong_database_is_named_without_its_password(need, fresh, database, words):
    need(postgres)
    fresh.configure(database=database)
    said = fresh.rota("ls", status=2 if "mysql" in database else 1).stderr
    assert words in said and "hunter2" not in said
