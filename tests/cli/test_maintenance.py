import time

import pytest

import rota

from support.clusters import alive, gate, pids, until


@pytest.fixture
def node(cluster):
    [view] = cluster.client.nodes()
    yield view.name
    if cluster.client.windows():
        cluster.client.cancel_maintenance("*", all=True)


def test_a_window_is_shown_with_the_tasks_that_may_run_into_it_and_keeps_others_off(cluster, node):
    running = cluster.shell(f"echo $$ > pid; {gate()}", array="7", time="3h")
    [pid] = pids(cluster.cwd / "pid")
    said = cluster.rota(
        "nodes", "maintain", "*", "--start", "2h", "--duration", "4h", "--reason", "new disks"
    )
    assert "1 task may still run" in said.stderr and f"{running}.7 " in said.stderr
    waiting = cluster.shell("true")
    for command in (["nodes"], ["nodes", "windows"], ["top"], ["why", waiting]):
        assert "new disks" in cluster.rota(*command).stdout
    cluster.rota("run", "--time", "1h", "--", "true")

    cluster.client.maintain(node, start="now", duration="1h")
    assert cluster.node_state() == "draining" and alive(pid)
    (cluster.cwd / "gate").touch()
    until(lambda: cluster.node_state() == "maintenance")
    assert "still in maintenance" in cluster.rota("nodes", "resume", node).stderr
    assert cluster.causes(running) == ["success"] and not cluster.causes(waiting)
    cluster.rota("nodes", "maintain", node, "--cancel", "--all")
    cluster.rota("wait", waiting)


def test_one_of_several_windows_is_cancelled_by_its_start_as_it_is_listed(cluster, node):
    for start in ("now", "90m", "2099-01-09 08:00", "2099-01-09T08:00"):
        cluster.client.maintain(node, start=start, duration="2h")
    assert "3 maintenance windows" in cluster.rota("nodes", "maintain", node, "--cancel", status=1).stderr
    listed = cluster.rota("nodes", "windows").stdout.splitlines()[2][:19]
    cluster.rota("nodes", "maintain", node, "--cancel", "--start", listed)
    [ended] = cluster.client.cancel_maintenance(node, start="now")
    assert ended.starts_at <= time.time() and cluster.node_state() == "up"
    with pytest.raises(rota.NotFoundError, match="at that time"):
        cluster.client.cancel_maintenance(node, start="2099-01-09 10:01")
    [left] = cluster.json("nodes")[0]["windows"]
    assert left["starts_at"] == time.mktime((2099, 1, 9, 8, 0, 0, 0, 0, -1))


def test_a_window_is_changed_by_its_start_as_it_is_listed(cluster, node):
    cluster.client.maintain(node, start="90m", duration="4h")
    listed = cluster.rota("nodes", "windows").stdout.splitlines()[1][:19]
    cluster.client.maintain(node, start=listed, duration="1h")
    assert [window.ends_at - window.starts_at for window in cluster.client.windows()] == [3_600]


def test_doctor_does_not_say_that_a_node_in_maintenance_takes_tasks(cluster, node):
    cluster.client.maintain(node, start="now", duration="1h", reason="new disks")
    [finding] = (each for each in cluster.client.doctor() if each.check == "nodes")
    assert finding.level == "warning" and "new disks" in finding.message


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("* --start 2h", "needs --start and --duration"),
        ("* --start 2020-01-01 --duration 1h", "in the past"),
        ("* --start 9/1 --duration 1h", "ambiguous"),
        ("* --start 2h --duration 4", "no unit"),
        ("* --cancel --duration 1h", "takes no --duration"),
        ("* nowhere --start 2h --duration 1h", "no node nowhere"),
    ],
)
def test_a_mistake_is_named_and_plans_nothing(cluster, node, options, said):
    status = 1 if "nowhere" in options else 2
    assert said in cluster.rota("nodes", "maintain", *options.split(), status=status).stderr
    assert not cluster.client.windows()


@pytest.mark.slow
def test_a_window_outlasts_a_restart_and_the_node_takes_work_again_by_itself(fresh):
    fresh.serve()
    window = fresh.client.maintain("*", start="now", duration="8s")
    job = fresh.shell("true")
    fresh.kill("server")
    fresh.start_server()
    fresh.rota("wait", job)
    assert fresh.client.show(job).started_at >= window.ends_at and not fresh.client.windows()
