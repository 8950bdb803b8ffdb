import os
from collections import Counter

import pytest

from support.clusters import alive, gate, lines, pids, until


@pytest.fixture
def two_nodes(fresh):
    fresh.configure(kill_grace="200ms", bench="2s")
    fresh.start_server()
    fresh.start_agent("--label", "ssd", name="ws01")
    fresh.start_agent("--label", "room=b", "--max-transfer", "1K", name="ws02")
    return fresh


def nodes_used(cluster, *options):
    return set(cluster.rota("run", "--array", "1-8", *options, "--", "printenv", "ROTA_NODE").stdout.split())


def test_patterns_and_labels_select_nodes(two_nodes):
    assert (
        nodes_used(two_nodes, "--node", "ws[02-09]") == nodes_used(two_nodes, "--label", "room=b") == {"ws02"}
    )
    assert nodes_used(two_nodes, "--node", "WS*", "--label", "ssd") == {"ws01"}
    assert (
        "no node matches room=c" in two_nodes.rota("run", "--label", "room=c", "--", "true", status=1).stderr
    )
    two_nodes.rota("nodes", "set", "ws0[1-2]", "--label", "room=c", "--unlabel", "ssd", "--cpus", "1")
    two_nodes.kill("server")
    two_nodes.start_server()
    assert [
        (node["cpus"], node["labels"]["room"], "ssd" in node["labels"]) for node in two_nodes.json("nodes")
    ] == [(1, "c", False)] * 2
    assert "no node nowhere" in two_nodes.rota("nodes", "drain", "ws01", "nowhere", status=1).stderr


def test_drain_lets_tasks_finish_and_drain_now_moves_them_for_free(two_nodes):
    job = two_nodes.shell(f"echo $$ >> $ROTA_NODE; {gate()}", array="1-2", per_host=1)
    [first], [second] = pids(two_nodes.cwd / "ws01"), pids(two_nodes.cwd / "ws02")
    two_nodes.rota("nodes", "drain", "ws01")
    two_nodes.rota("nodes", "drain", "--now", "ws02")
    until(lambda: two_nodes.node_state("ws02") == "drained")
    assert alive(first) and not alive(second) and two_nodes.node_state("ws01") == "draining"
    assert "is drained until" in two_nodes.client.show(job).message
    two_nodes.rota("nodes", "resume", "ws*")
    (two_nodes.cwd / "gate").touch()
    two_nodes.rota("wait", job)
    assert Counter(two_nodes.causes(job)) == {"success": 2, "node_lost": 1}


def test_a_drain_keeps_its_reason_until_it_ends_and_shows_it_wherever_the_node_is(two_nodes):
    reason = "[red]fan[/] <b>2</b> is löud"
    two_nodes.rota("nodes", "drain", "ws01", "--reason", " [red]fan[/] <b>2</b>\nis löud\n")
    two_nodes.rota("nodes", "drain", "ws01", "--now")
    job = two_nodes.shell("true", node="ws01")
    for command in (["nodes"], ["why", job], ["top"]):
        assert reason in two_nodes.rota(*command).stdout
    for bad, said in (("x" * 201, "the limit is 200"), ("\x1b[2J", "cannot be printed")):
        assert said in two_nodes.rota("nodes", "drain", "ws02", "--reason", bad, status=2).stderr
    two_nodes.kill("server")
    two_nodes.start_server()
    assert [node["drain_reason"] for node in two_nodes.json("nodes")] == [reason, None]
    two_nodes.client.resume("ws01")
    two_nodes.client.drain("ws01")
    assert two_nodes.node("ws01").drain_reason is None


def test_fewer_cpus_take_effect_between_tasks(two_nodes):
    job = two_nodes.shell("sleep 0.05", array="1-100000", node="ws01")
    two_nodes.rota("nodes", "set", "ws01", "--cpus", "1")
    until(lambda: two_nodes.node("ws01").cpus_used == 1)
    assert two_nodes.client.show(job).tasks.running == 1


def test_a_node_that_fails_every_task_is_quarantined_within_a_few_and_returns_by_itself(two_nodes):
    code = f"[ $ROTA_NODE = ws01 ] && [ ! -e mended ] && exit 1; echo $ROTA_NODE >> ran; [ {{}} -lt 10 ] || {gate()}"
    job = two_nodes.shell(code, array="1-200")
    until(lambda: two_nodes.node_state("ws01") == "benched")
    (two_nodes.cwd / "mended").touch()
    assert "in a row failed at once (exit code 1)" in two_nodes.node("ws01").message
    until(lambda: "ws01" in lines(two_nodes.cwd / "ran"))
    (two_nodes.cwd / "gate").touch()
    assert 3 <= two_nodes.client.wait(job).tasks.failed <= 8


def test_a_script_that_fails_everywhere_quarantines_no_node(two_nodes):
    job = two_nodes.shell("exit 1", array="1-200")
    while not two_nodes.client.show(job).state.finished:
        assert {node.state for node in two_nodes.client.nodes()} == {"up"}
    assert [(node.state, node.message) for node in two_nodes.client.nodes()] == [("up", None)] * 2


def test_a_negative_number_of_cpus_leaves_that_many_free(fresh):
    cores = len(os.sched_getaffinity(0))
    assert "would offer none" in fresh.rota("agent", "--cpus", -cores, status=2).stderr
    if cores > 1:
        assert fresh.serve("--cpus", "-1").client.nodes()[0].cpus == cores - 1
