"""What earlier versions stored and said. A change that fails here needs a migration, not a new recording."""

import pkgutil
import tarfile
from pathlib import Path

import msgspec
import pytest

import rota

pytestmark = pytest.mark.parametrize(
    "recorded",
    sorted(path.parent for path in Path(__file__).parent.glob("*/home.tar.xz")),
    ids=lambda path: path.name,
)

# A recording names each class as its release did.
MOVED = {
    "rota.model.overviews.Picture": "rota.model.dashboard_views.TaskGrid",
    "rota.model.overviews.": "rota.model.dashboard_views.",
    "rota.model.submissions.": "rota.model.jobs.submissions.",
    "rota.model.views.Outlook": "rota.model.views.Estimate",
    "rota.wire.api.Alter": "rota.wire.alter.Alter",
    "rota.wire.slots.Furnish": "rota.wire.slots.StageFiles",
    "rota.wire.slots.Pulse": "rota.wire.slots.Heartbeat",
}


def class_of(name):
    for old, new in MOVED.items():
        name = name.replace(old, new)
    return pkgutil.resolve_name(name)


def holds(new, old):
    """It may have more fields."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    return all(map(holds, new, old)) and len(new) >= len(old) if isinstance(old, list) else new == old


def test_every_message_is_still_read_whole(recorded):
    for name, old in map(msgspec.json.decode, (recorded / "messages.jsonl").read_bytes().splitlines()):
        read = msgspec.json.decode(msgspec.json.encode(old), type=class_of(name))
        assert holds(msgspec.json.decode(msgspec.json.encode(read)), old), name


def test_the_database_opens_and_the_runners_directory_is_adopted(recorded, fresh):
    with tarfile.open(recorded / "home.tar.xz") as archive:
        archive.extractall(fresh.home.parent, filter="data")
    fresh.configure(keep_results="36000d")
    fresh.start_server()
    client = fresh.client
    sweep, calls, script, running = map(client.show, range(1, 5))
    assert (sweep.tasks.succeeded, sweep.failures[0].tasks, client.output(sweep)) == (
        2,
        [2],
        "out1\nout2\nout3\n",
    )
    assert [row["state"] for row in client.results(sweep)] == ["succeeded", "failed", "succeeded"]
    assert len(client.results(calls)) == 3
    with rota.Executor.attach(calls.id, home=fresh.home, trust=True) as executor:
        assert [future.result() for future in executor.futures] == [1, 2, 3]
    assert (script.state, script.request.time_s, script.batch_compat.dialect) == ("held", 300, "slurm")
    assert [queue.max_time_s for queue in client.queues()] == [None, 7_200]
    assert (client.users()[0].weight, client.users()[0].limits.max_cpus) == (2, 8)
    assert running.state == "running"
    fresh.start_agent(name="lab")
    assert client.wait(running, timeout=60).state == "succeeded"
    assert (client.output(running), fresh.causes(running)) == ("before\nafter\n", ["success"])
