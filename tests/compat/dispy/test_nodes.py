"""Choosing nodes, changing them, and losing them."""

# ruff: noqa: F821  (jobs use the globals that a node gives them)

import sys

import pytest

import rota.dispy as dispy
from rota.dispy import DispyJob, DispyNode, NodeAllocate

from support.clusters import lines, until

pytestmark = pytest.mark.slow  # the tests start and lose nodes


def where(gate="/"):
    while not os.path.exists(gate):
        time.sleep(0.01)
    return dispy_node_name


def setup(log, word):
    global said
    said = word
    with open(log, "a") as file:
        print("setup", word, file=file)
    return 0


def cleanup(log, word):
    with open(log, "a") as file:
        print("cleanup", said, file=file)


def used(cluster, count):
    until(lambda: len(cluster.status().nodes) == count)
    return {node.name: node.cpus for node in cluster.status().nodes}


def places(cluster):
    return {job() for job in [cluster.submit() for _ in range(20)]}


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (None, {"east": 2, "west": 2}),
        ("127.0.0.*", {"east": 2, "west": 2}),
        (["localhost"], {"east": 2, "west": 2}),
        (["w*", "no..node"], {"west": 2}),
        ([("east", None, 1), ["west", 9701, 9]], {"east": 1, "west": 2}),
        ([{"host": "east", "cpus": -1}, NodeAllocate("west", cpus=-2)], {"east": 1}),
        ([DispyNode("west", "west", 2), "nowhere*"], {"west": 2}),
    ],
)
def test_each_way_to_name_nodes(make, nodes, expected):
    cluster = make(where, nodes)
    assert used(cluster, len(expected)) == expected and places(cluster) <= set(expected)


def test_allocate_sees_each_node_and_gives_it_its_own_files_and_arguments(make, tmp_path):
    seen = {}

    class ByName(NodeAllocate):
        def allocate(self, cluster, ip_addr, name, cpus, avail_info=None, platform=""):
            seen[ip_addr] = cluster.name, cpus, avail_info, platform
            (tmp_path / name).write_text(f"for {name}")
            self.depends, self.setup_args = [name], (name,)
            return 99 if name == "east" else 1

    def load(name):
        global text
        with open(name) as file:
            text = file.read()
        return 0

    cluster = make(lambda: text, [ByName("*")], setup=load)
    assert used(cluster, 2) == {"east": 2, "west": 1}
    for node in cluster.status().nodes:
        for way in (node, node.name, node.ip_addr):
            job = cluster.submit_job_id_node("id", way)
            assert (job(), job.id, job.ip_addr) == (f"for {node.name}", "id", node.ip_addr)
        name, cpus, info, platform = seen[node.ip_addr]
        assert (name, cpus) == ("<lambda>", 2) and platform.lower().startswith(sys.platform)
        assert 0 <= info.cpu <= 100 and info.memory > 0 and info.disk > 0 and 0 <= info.swap <= 100


def test_allocate_knows_what_is_free_on_a_cluster_that_has_just_started(fresh, make, monkeypatch):
    class Roomy(NodeAllocate):
        def allocate(self, cluster, ip_addr, name, cpus, avail_info=None, platform=""):
            return cpus if avail_info.memory > 1 and avail_info.disk > 1 else 0

    monkeypatch.setenv("ROTA_HOME", str(fresh.home))
    fresh.serve()
    with make(lambda: 7, [Roomy("*")]) as cluster:
        job = cluster.submit()
        until(lambda: job.result == 7, 15)


def test_nodes_are_added_paused_and_closed_while_it_runs(make, tmp_path):
    log, heard = tmp_path / "log", []
    east, west = (NodeAllocate(name, setup_args=(str(log), name)) for name in ("east", "west"))
    cluster = make(where, [east], setup=setup, cleanup=cleanup)
    cluster.cluster_status = lambda status, node, job: job or heard.append((status, node.name))
    assert places(cluster) == {"east"} and cluster.submit_node("west") is None
    cluster.discover_nodes(west)
    assert used(cluster, 2) and cluster.deallocate_node("east") == 0 and places(cluster) == {"west"}
    assert cluster.allocate_node([east]) == 0 and cluster.close_node("west") == 0
    assert places(cluster) == {"east"} and cluster.submit_node("west") is None
    until(lambda: lines(log) == ["setup east", "setup west", "cleanup west"])
    until(lambda: (DispyNode.Closed, "west") in heard)
    assert cluster.allocate_node(west) == 0 and cluster.submit_node("west")() == "west"
    assert cluster.allocate_node("no..node") == cluster.deallocate_node("no..node") == -1


def test_closing_a_node_ends_the_jobs_that_need_it(make, tmp_path):
    cluster = make(where, [("east", None, 1), "west"])
    busy = cluster.submit_node("east", str(tmp_path / "never"))
    until(lambda: cluster.node_jobs("east") == [busy])
    pinned = cluster.submit_node("east")
    assert cluster.close_node("east", terminate_pending=True) == 0 and cluster.wait(30)
    assert (busy.status, pinned.status) == (DispyJob.Terminated, DispyJob.Abandoned)


def test_resetup_runs_cleanup_and_asks_allocate_again(make, tmp_path):
    log, words = tmp_path / "log", iter("ab")

    class Next(NodeAllocate):
        def allocate(self, cluster, ip_addr, name, cpus, avail_info=None, platform=""):
            self.setup_args = str(log), next(words)
            return cpus

    cluster = make(lambda: said, [Next("east")], setup=setup, cleanup=cleanup)
    assert cluster.submit()() == "a" and cluster.resetup_node("east") == 0 and cluster.submit()() == "b"
    cluster.close()
    assert lines(log) == ["setup a", "cleanup a", "setup b", "cleanup b"]


def test_a_nodes_cpus_can_be_changed(make, tmp_path):
    cluster = make(where, "east")
    assert cluster.set_node_cpus("east", -1) == 1 and cluster.set_node_cpus("no..node", 1) == -1
    jobs = [cluster.submit(str(tmp_path / "gate")) for _ in range(3)]
    until(lambda: cluster.node_jobs("east"))
    assert cluster.node_jobs("east") == jobs[:1]
    assert cluster.set_node_cpus("east", 9) == 2
    until(lambda: len(cluster.node_jobs("east")) == cluster.status().nodes[0].busy == 2)
    (tmp_path / "gate").touch()
    assert cluster.wait(30)


def test_each_heartbeat_says_what_is_free(make):
    heard = []
    make(
        where,
        "east",
        pulse_interval=0.1,
        cluster_status=lambda status, node, _: heard.append((status, node)),
    )
    node = until(lambda: next((node for status, node in heard if status == DispyNode.AvailInfo), None))
    assert node.name == "east" and node.avail_info.memory > 0


def test_an_exclusive_cluster_keeps_others_waiting(make, two_nodes):
    mine = make(where, kind=dispy.SharedJobCluster, exclusive=True)
    assert mine.submit()()
    other = two_nodes.shell("true")
    assert mine.submit()() and two_nodes.client.show(other).state == "waiting"
    mine.close()
    assert two_nodes.client.wait(other, timeout=60).state == "succeeded"


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_lost_nodes_jobs_are_abandoned_or_run_again(fresh, make, monkeypatch, tmp_path, reentrant):
    fresh.configure(lost_after="2s")
    fresh.start_server()
    fresh.start_agent(name="doomed")
    monkeypatch.setenv("ROTA_HOME", str(fresh.home))
    heard, ended, gate = [], [], str(tmp_path / "gate")
    cluster = make(where, reentrant=reentrant, job_status=ended.append)
    cluster.cluster_status = lambda status, node, job: heard.append((status, node and node.name, job))
    free, pinned = cluster.submit(gate), cluster.submit_node("doomed", gate)
    until(lambda: len(cluster.node_jobs("doomed")) == 2)
    queued = cluster.submit_node("doomed")
    fresh.start_agent(name="late")
    fresh.kill("agent", "doomed")
    assert pinned() is None and queued() is None
    assert pinned.status == queued.status == DispyJob.Abandoned and "doomed" in queued.exception
    (tmp_path / "gate").touch()
    assert (free(), free.status) == (("late", DispyJob.Finished) if reentrant else (None, DispyJob.Abandoned))
    assert cluster.submit_node("doomed") is None and cluster.submit()() == "late"
    cluster.shutdown()
    assert {(DispyJob.Abandoned, "doomed", pinned), (DispyNode.Closed, "doomed", None)} <= set(heard)
    assert pinned in ended
    fresh.start_agent(name="doomed")  # which ends what the killed one left


def test_quick_jobs_that_are_not_reentrant_never_run_twice(fresh, make, monkeypatch, tmp_path):
    def note(log, number, agent):
        with open(log, "a") as file:
            print(number, file=file)
        if number == 300 and dispy_node_name == "doomed":  # the rest of its batch runs, and nobody hears
            os.kill(agent, signal.SIGKILL)

    fresh.configure(lost_after="2s")
    fresh.start_server()
    agent = fresh.start_agent(name="doomed").pid
    monkeypatch.setenv("ROTA_HOME", str(fresh.home))
    cluster, log = make(note), tmp_path / "log"
    jobs = [cluster.submit(str(log), number, agent) for number in range(800)]
    until(lambda: fresh.node_state("doomed") == "lost")
    fresh.start_agent(name="late")
    assert cluster.wait(60) and len(lines(log)) == len(set(lines(log)))
    assert {job.status for job in jobs} == {DispyJob.Finished, DispyJob.Abandoned}
    assert sum(job.status == DispyJob.Abandoned for job in jobs) > 2, "they were sent ahead"
    fresh.start_agent(name="doomed")  # which ends what the killed one left
