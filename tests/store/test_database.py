import asyncio
import contextlib
import json
import re
import sqlite3

import msgspec
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from rota.model.cluster.nodes import Node, NodeInfo
from rota.model.jobs.job import Job, JobFilter, Trouble
from rota.server.queries import accounting
from rota.store import migrations, schema
from rota.store.db.database import StoreError
from rota.store.db.sqlite import Sqlite, engine_over

from support.core_model import CoreModel


def definitions(driver):
    rows = driver.execute(
        "SELECT name, sql FROM sqlite_master WHERE sql NOT NULL AND name != 'alembic_version'"
    )
    return {
        name: sorted(part.strip() for part in re.split(r"[,\n]", sql) if part.strip()) for name, sql in rows
    }


def test_the_migrations_add_up_to_the_fresh_schema(tmp_path):
    Sqlite(tmp_path / "fresh.db").close()
    migrated = sqlite3.connect(tmp_path / "migrated.db", isolation_level=None)
    migrations.upgrade(engine_over(migrated))
    assert definitions(migrated) == definitions(sqlite3.connect(tmp_path / "fresh.db"))
    with sa.create_engine(f"sqlite:///{tmp_path}/migrated.db").connect() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == schema.REVISION
        assert compare_metadata(context, schema.metadata) == []


def test_a_database_of_the_first_format_is_migrated_with_its_nodes(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "rota.db", isolation_level=None)) as old:
        migrations.upgrade(engine_over(old), "0001")
        node = {"name": "n1", "cpus": 2, "memory_bytes": 8, "incarnation": "a", "queue": "default"}
        old.execute("INSERT INTO queues VALUES ('default')")
        old.execute("INSERT INTO nodes VALUES ('n1', 'default', ?)", [json.dumps(node)])
    assert CoreModel(tmp_path).store.records.nodes() == [Node("n1", NodeInfo(2, 8, "a"))]


def test_a_database_of_the_second_format_keeps_its_running_job_and_its_tokens(tmp_path):
    request = {"cpus": 2, "memory_bytes": 4, "gpus": None, "time_s": None}
    job = {
        "id": 1,
        "name": "fit",
        "owner": "ada",
        "terms": {"request": request},
        "submitted_at": 5,
        "state": "running",
    }
    node = {"name": "n1", "offer": {"cpus": 2, "memory_bytes": 8, "incarnation": "a"}}
    with contextlib.closing(sqlite3.connect(tmp_path / "rota.db", isolation_level=None)) as old:
        migrations.upgrade(engine_over(old), "0002")
        old.executescript("""
            INSERT INTO queues VALUES ('default');
            INSERT INTO users VALUES ('ada');
            INSERT INTO tasks VALUES (1, 0, 'sent', 0, 0, 0, 1, 1);
            INSERT INTO slots VALUES (1, 1, 'n1', 7, NULL, 0, 0, 0, 7);
            INSERT INTO credentials VALUES ('abc', 'user', 'ada', NULL, NULL, NULL, NULL);
            INSERT INTO jobs VALUES (2, 'ada', 'default', 'torn', 9, '{"id": 2', 0);
        """)
        old.execute("INSERT INTO nodes VALUES ('n1', 'default', ?)", [json.dumps(node)])
        record = json.dumps(job | {"tasks": {"total": 1, "running": 1}, "batches": 1})
        old.execute("INSERT INTO jobs VALUES (1, 'ada', 'default', 'fit', NULL, ?, 0)", [record])
    core = CoreModel(tmp_path)
    taken = core.cluster.nodes["n1"].taken
    assert (core.running(), taken.cpus, taken.memory_bytes) == ([1], 2, 4)
    assert [found.name for found in core.store.accounting.newest(JobFilter(since=5, until=6), 9, 9)] == [
        "fit"
    ]
    assert [token.hash for token in core.store.credentials.issued_to("ada")] == ["abc"]


def test_the_sentences_that_the_seventh_format_compared_get_their_codes(tmp_path):
    expired, no_setup = "its credential has expired", "its setup failed on every node that it may use"
    records = [
        {"name": "a", "held": True, "held_because": expired},
        {"name": "b", "cancelled_because": no_setup},
        {"name": f'"held_because":"{expired}"', "held": True, "held_because": "another reason"},
    ]
    with contextlib.closing(sqlite3.connect(tmp_path / "rota.db", isolation_level=None)) as old:
        migrations.upgrade(engine_over(old), "0007")
        for key, fields in enumerate(records, 1):
            record = {"id": key, "owner": "ada", "terms": {}, "submitted_at": 5} | fields
            old.execute(
                "INSERT INTO jobs (id, owner, queue, name, record) VALUES (?, 'ada', 'default', '', ?)",
                [key, msgspec.json.encode(record).decode()],
            )
        migrations.upgrade(engine_over(old))
        rows = old.execute("SELECT record FROM jobs ORDER BY id")
        jobs = [msgspec.json.decode(record, type=Job) for (record,) in rows]
    assert [job.name for job in jobs] == [fields["name"] for fields in records]
    assert [(job.held_for, job.cancelled_for) for job in jobs] == [
        (Trouble.CREDENTIAL_EXPIRED, None),
        (None, Trouble.SETUP_FAILED),
        (None, None),
    ]


def test_work_from_before_projects_keeps_its_hours_and_has_no_efficiency(tmp_path):
    job = {"id": 1, "name": "fit", "owner": "ada", "terms": {}, "submitted_at": 5, "state": "succeeded"}
    with contextlib.closing(sqlite3.connect(tmp_path / "rota.db", isolation_level=None)) as old:
        migrations.upgrade(engine_over(old), "0011")
        old.execute("INSERT INTO users VALUES ('ada', ?)", ['{"name": "ada"}'])
        old.execute("INSERT INTO queues VALUES ('default', ?)", ['{"name": "default"}'])
        old.execute("INSERT INTO nodes VALUES ('n1', 'default', '')")
        old.execute(
            "INSERT INTO jobs (id, owner, queue, name, ended_at, record) VALUES (1, 'ada', 'default', 'fit', 9, ?)",
            [json.dumps(job)],
        )
        old.execute(
            "INSERT INTO slots (id, job, node, opened_at, ended_at, closing, received, allotment)"
            " VALUES (1, 1, 'n1', 5, 3605, 1, 0, ?)",
            ['{"cpus": 2, "memory_bytes": 1073741824}'],
        )
    core = CoreModel(tmp_path)
    row = asyncio.run(accounting.of_job(core, core.job(1)))
    assert (row.project, row.cpu_hours, row.memory_gib_hours) == (None, 2, 1)
    assert (row.cpu_efficiency, row.memory_efficiency) == (None, None)


def test_every_commit_is_synced(tmp_path):
    full = 2
    assert Sqlite(tmp_path / "rota.db")._driver.execute("PRAGMA synchronous").fetchone() == (full,)


def test_a_newer_format_is_refused_with_both_versions(tmp_path):
    Sqlite(tmp_path / "rota.db").close()
    with sqlite3.connect(tmp_path / "rota.db") as driver:
        driver.execute("UPDATE alembic_version SET version_num = '9999'")
    driver.close()
    with pytest.raises(StoreError, match=f"format 9999, and this rota reads up to {schema.REVISION}"):
        Sqlite(tmp_path / "rota.db")


def test_a_file_that_is_no_database_is_refused_and_left_alone(tmp_path):
    (tmp_path / "rota.db").write_text(text := "thesis\n" * 1000)
    with pytest.raises(StoreError, match="not a database"):
        Sqlite(tmp_path / "rota.db")
    assert (tmp_path / "rota.db").read_text() == text


def test_one_unreadable_job_is_set_aside(tmp_path):
    core = CoreModel(tmp_path)
    damaged, sound = core.submit(), core.submit()
    core.store.database._driver.execute("UPDATE jobs SET record = '{' WHERE id = ?", [damaged])
    core.restart()
    assert list(core.cluster.jobs) == [sound]
    assert [job.id for job in core.store.accounting.newest(JobFilter(), 99, 99)] == [sound, damaged]
    assert core.job(damaged).cancelled_because.startswith("its record is damaged")
