import csv
import io
import json

import pytest

from rota.model.cluster.users import Limits

from support.clusters import gate, until


def test_queues_and_limits_change_while_running_and_survive_a_restart(fresh):
    fresh.start_server()
    fresh.start_agent(name="n1")
    me = fresh.client.whoami()
    fresh.rota("queues", "add", "short", "--policy", "FIFO", "--default-mem", "64M", "--max-time", "1h")
    fresh.rota("nodes", "set", "n1", "--queue", "short", "--cpus", "4")
    fresh.rota("users", "set", me, "--queue", "short", "--max-jobs", "1", "--max-cpus", "3")
    first, second = (fresh.shell(gate(), queue="short") for _ in range(2))
    fresh.rota("queues", "close", "short")
    fresh.kill("server")
    fresh.start_server()
    until(lambda: fresh.node_state("n1") == "up")

    request = fresh.client.show(first).request
    assert (request.memory_bytes, request.time_s) == (64 << 20, 3_600)
    assert "may have 1 running job in queue short" in fresh.client.show(second).message
    assert (
        "fifo, spread" in fresh.rota("queues").stdout
        and "in short: 3 CPUs, 1 job" in fresh.rota("users").stdout
    )

    def refusal(*options):
        return fresh.rota("submit", "--queue", "short", *options, "--", "true", status=1).stderr

    assert "queue short is closed" in refusal()
    fresh.rota("queues", "open", "short")
    assert "at most 1h, not 2h" in refusal("--time", "2h")
    assert "may have 3 CPUs in queue short, and the job needs 4" in refusal("--cpus", "4")
    fresh.rota("users", "set", me, "--queue", "short", "--max-jobs", "none", "--ban")
    assert "may not submit jobs to queue short" in refusal()
    assert fresh.client.show(second).state == "running"

    assert "2 unfinished jobs" in fresh.rota("queues", "rm", "short", status=1).stderr
    (fresh.cwd / "gate").touch()
    fresh.rota("wait", first, second)
    assert "1 node" in fresh.rota("queues", "rm", "short", status=1).stderr
    fresh.client.set_nodes("n1", queue="default")
    fresh.rota("queues", "rm", "short")
    assert "there is no queue 'short'" in refusal()
    assert [job["id"] for job in fresh.json("ls", "--all", "--queue", "short")] == [first, second]


def test_short_and_long_share_a_node_under_their_own_names_and_limits(fresh):
    fresh.start_server()
    fresh.start_agent(name="n1")
    fresh.rota("queues", "add", "short", "--default", "--priority", "10", "--alias", "batch, all.q")
    added = fresh.rota("queues", "add", "long", "--nodes", "n[1-2]", "--total-cpus", "2", "--max-mem", "1G")
    assert "with 1 node" in added.stdout + added.stderr
    fresh.rota("nodes", "set", "n1", "--cpus", "5", "--shell-cpus", "1")
    jobs = [fresh.shell(gate(), queue=queue) for queue in ("default", "all.q", "long", "long", "long")]
    fresh.kill("server")
    fresh.start_server()
    until(lambda: fresh.node_state("n1") == "up")

    assert [fresh.client.show(job).queue for job in jobs] == ["short", "short", "long", "long", "long"]
    assert fresh.client.show(jobs[-1]).message == "queue long may have 2 CPUs in all, has 2, and needs 1 more"
    _, long, short = (line.split() for line in fresh.rota("queues").stdout.splitlines())
    assert (short[:3], short[-1], long[-4:-1]) == (
        ["short*", "open", "10"],
        "batch,all.q",
        ["1G", "2", "CPUs"],
    )
    nodes = fresh.rota("nodes").stdout
    assert "short,long" in nodes and "keeps 1 CPU for shells" in nodes
    assert (
        "may have 1G of memory"
        in fresh.rota("submit", "--queue=long", "--mem=2G", "--", "true", status=1).stderr
    )

    fresh.rota("alter", jobs[-1], "--queue", "batch")
    (fresh.cwd / "gate").touch()
    fresh.rota("wait", *jobs)
    assert fresh.client.show(jobs[-1]).queue == "short"
    fresh.rota("nodes", "set", "n1", "--queue", "long", "--queue", "batch")
    assert fresh.client.nodes()[0].queues == ("long", "short")
    fresh.rota("queues", "set", "long", "--total-cpus", "none", "--max-mem", "none")
    assert fresh.client.queues()[0].total == fresh.client.queues()[0].limits == Limits()


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("queues set default --priority high", 2, "not a value for priority"),
        ("queues set default --total-cpus -1", 2, "not a value for total-cpus"),
        ("queues set default --max-mem 64", 2, "has no unit"),
        ("queues set default --alias a/b", 2, "cannot name a queue"),
        ("nodes set * --queue default,nowhere", 1, "there is no queue 'nowhere'"),
        ("nodes set * --shell-cpus 999", 2, "shell-cpus"),
        ("queues add a/b", 2, "cannot name a queue"),
        ("queues add q --default-time 2h --max-time 1h", 2, "more than the longest"),
        ("queues set default --max-cpus lots", 2, "not a value for max-cpus"),
        ("queues rm default", 1, "so it stays"),
        ("users set no-such-person --weight 2", 1, "there is no user"),
        ("users add ada --weight 0", 2, "a weight must be"),
        ("users add ada --weight nan", 2, "not a value for weight"),
        ("usage --queue typo", 1, "there is no queue typo"),
        ("submit --gpus 1.5 -- true", 2, "whole GPUs"),
        ("ls --state done", 2, "is not a state"),
        ("usage --by day,month", 2, "one period"),
    ],
)
def test_mistakes_are_refused_with_their_cause(cluster, words, status, said):
    assert said in cluster.rota(*words.split(), status=status).stderr


def test_why_says_what_to_alter_and_the_altered_job_starts(cluster):
    first, wide = cluster.shell(gate(), time="1h"), cluster.shell("echo $ROTA_CPUS", cpus=2)
    said = cluster.rota("why", wide).stdout
    assert "needs 2 CPUs" in said and f"`rota alter {wide} --cpus 1` fits what is free" in said
    assert "no node has 3 CPUs" in cluster.rota("alter", wide, "--cpus", "3", status=1).stderr
    assert "no waiting task" in cluster.rota("alter", first, "--priority", "1", status=1).stderr
    cluster.rota("alter", wide, "--cpus", "1")
    cluster.client.wait(wide)
    assert cluster.client.output(wide) == "1\n"


def test_altering_a_sweep_leaves_its_running_task_and_changes_the_rest(cluster):
    job = cluster.shell(f"echo $ROTA_CPUS; {gate()}", array="1-2", max_running=1)
    until(lambda: cluster.client.output(job))
    cluster.client.alter(job, cpus=2)
    (cluster.cwd / "gate").touch()
    assert cluster.client.wait(job).state == "succeeded"
    assert cluster.client.output(job) == "1\n2\n"


def test_tasks_see_the_gpus_that_they_were_given(fresh):
    fresh.serve("--cpus", "4", "--gpus", "2", "--gpu-mem", "16G")
    code = f"echo $CUDA_VISIBLE_DEVICES; {gate()}"
    jobs = [fresh.shell(code, **asked) for asked in ({"gpus": "1/2"}, {"gpus": 1}, {"gpu_mem": "8G"}, {})]
    until(lambda: all(map(fresh.client.output, jobs)))
    assert [fresh.client.output(job).strip() for job in jobs] == ["0", "1", "0", ""]
    assert "2/2" in fresh.rota("nodes").stdout


def test_usage_counts_running_work_and_keeps_names_as_text(fresh):
    fresh.start_server()
    fresh.start_agent("--gpus", "1", name="1e5")
    done = fresh.client.wait(fresh.shell("sleep 0.3; false", cpus=2, gpus=0.5))
    [row] = fresh.client.usage(["user", "queue", "year"])
    assert row.cpu_hours == pytest.approx(4 * row.gpu_hours) and row.jobs == 1
    assert row.cpu_hours * 3_600 == pytest.approx(2 * (done.ended_at - done.started_at), abs=0.01)
    running = fresh.shell(gate())
    until(lambda: fresh.client.usage()[0].cpu_hours > row.cpu_hours)
    header, cells = csv.reader(io.StringIO(fresh.rota("usage", "--by", "node", "--csv").stdout))
    assert (header[0], cells[0], cells[header.index("jobs")]) == ("node", "'1e5", "2")
    assert fresh.json("usage", "--until", "2021") == []

    def listed(*filters):
        return [job["id"] for job in fresh.json("ls", "--all", *filters)]

    assert (listed("--state", "Failed,cancelled"), listed("--state", "running")) == ([done.id], [running])
    assert (listed("--since", "1h"), listed("--until", "1h"), fresh.client.ls(user="bob")) == (
        [done.id, running],
        [],
        [],
    )


def test_the_clusters_own_history_can_be_replayed(fresh):
    fresh.serve()
    jobs = [fresh.shell("sleep 0.3", cpus=2, hold=True), fresh.shell("true", array="1-300", hold=True)]
    fresh.rota("release", *jobs), fresh.rota("wait", *jobs)
    result = json.loads(fresh.rota("simulate", "--history", "--policy", "fifo", "--json").stdout)
    assert result["jobs"] == 2 and 0 < result["max_wait_s"] < 30


def test_a_queues_defaults_do_not_follow_a_job_and_a_failed_job_can_be_altered_for_its_retry(fresh):
    fresh.serve()
    fresh.client.add_queue("long", max_time="7d")
    fresh.client.set_queue("default", max_time="1h")
    job = fresh.shell('[ "$ROTA_CPUS" = 2 ]', queue="long")
    assert "queue long has no nodes" in fresh.client.alter(job, priority=1).message
    assert fresh.client.alter(job, queue="default").request.time_s == 3_600
    assert fresh.client.wait(job).state == "failed"
    assert fresh.client.alter(job, cpus=2).state == "failed"
    fresh.client.retry(job)
    assert fresh.client.wait(job).state == "succeeded"


def test_an_open_executor_outlasts_the_closing_of_its_queue_but_not_a_ban(fresh):
    fresh.serve()
    with fresh.executor() as executor:
        fresh.client.set_queue("default", closed=True)
        assert executor.submit(abs, -1).result() == 1
        fresh.client.set_user(fresh.client.whoami(), banned=True)
        assert "may not submit" in str(executor.submit(abs, -1).exception())


def test_a_running_task_gains_no_time_by_its_job_moving_to_a_longer_queue(fresh):
    fresh.start_server()
    fresh.start_agent(name="n1")
    fresh.rota("queues", "add", "short", "--default", "--max-time", "1h")
    fresh.rota("queues", "add", "long", "--nodes", "*")
    job = fresh.shell(f"touch started; {gate()}", array="1-2", max_running=1)
    until((fresh.cwd / "started").exists)
    assert fresh.client.set_queue("default", max_time="1s").name == "short"
    fresh.rota("alter", job, "--queue", "long", "--time", "3d")
    until(lambda: fresh.client.show(job).tasks.failed)
    (fresh.cwd / "gate").touch()
    fresh.rota("wait", job, status=1)
    assert [attempt.cause for attempt in fresh.client.attempts(job)] == ["time_limit", "success"]
