import json
import re
import sys

import pytest

import rota
from rota.cli.main import rota as group

from support.clusters import alive, gate, pids, until


def test_show_has_the_contracted_fields_and_each_attempts_usage(cluster):
    code = "import time; hoard = b'x' * (80 << 20)\nwhile time.process_time() < 0.2: pass"
    job = cluster.json("run", "--name", "usage", "--time", "1h", "--", sys.executable, "-c", code)["id"]
    shown = cluster.json("show", "usage")
    assert (shown["id"], shown["name"], shown["state"]) == (job, "usage", "succeeded")
    assert shown["request"] == {
        "cpus": 1,
        "memory_bytes": None,
        "gpus": None,
        "time_s": 3600,
        "gpu_memory_bytes": None,
        "nodes": None,
        "preemptible": False,
        "disk_bytes": None,
    }
    assert shown["tasks"] == {
        "total": 1,
        "waiting": 0,
        "running": 0,
        "succeeded": 1,
        "failed": 0,
        "cancelled": 0,
    }
    [attempt] = shown["attempts"]
    assert (attempt["node"], attempt["cause"]) == (cluster.json("nodes")[0]["name"], "success")
    assert attempt["cpu_s"] >= 0.2 and 80 << 20 <= attempt["peak_memory_bytes"] < 200 << 20
    assert shown["submitted_at"] < attempt["started_at"] < attempt["ended_at"] < shown["ended_at"]
    assert re.search(r"\n1 +1 +\S+ .* \d+(\.\d)?M +success", cluster.rota("show", job).stdout)


def test_attempts_are_listed_across_pages_and_gaps(cluster):
    with cluster.executor() as executor:
        list(executor.map(abs, range(4_500)))
    assert [attempt.task for attempt in cluster.client.attempts(executor.job)] == list(range(1, 4_501))
    assert len(cluster.client.task(f"{executor.job}.4321").attempts) == 1
    huge = cluster.shell("true", array="1-100000000", hold=True)
    assert cluster.json("show", huge)["attempts"] == []


def test_ls_says_why_jobs_wait(cluster):
    first = cluster.shell(gate(), array="1-3", max_running=1)
    jobs = {
        first: "may run only 1 task at once",
        cluster.shell("true", cpus=2): r"needs 2 CPUs; \S+ has 1 CPU free",
        cluster.shell("true", after=first): f"waits for job {first} to succeed",
        cluster.shell("true", hold=True): "held",
    }
    listed = {job["id"]: job for job in cluster.json("ls")}
    assert all(re.match(reason, listed[job]["message"]) for job, reason in jobs.items())
    assert listed[first]["tasks"]["running"] == 1
    assert f"waits for job {first}" in cluster.rota("ls").stdout


def test_memory_requests_are_not_oversubscribed(cluster):
    mem = f"{cluster.client.nodes()[0].memory_bytes * 2 // 3}B"
    job = cluster.client.show(cluster.shell(gate(), array="1-2", mem=mem))
    assert (job.tasks.running, job.reason.resource) == (1, "memory_bytes")


def test_retries_keep_each_attempts_output(cluster):
    job = cluster.shell("echo try $ROTA_ATTEMPT; [ $ROTA_ATTEMPT = 2 ]", retries=5)
    cluster.rota("wait", job)
    first, second = cluster.client.attempts(job)
    assert second.started_at - first.ended_at >= 0.99
    assert cluster.rota("logs", job).stdout == "try 2\n"
    assert cluster.rota("logs", "--attempt", "1", job).stdout == "try 1\n"
    assert "no attempt 3" in cluster.rota("logs", "--attempt", "3", job, status=1).stderr


def test_cancel_takes_a_task_or_a_job_and_returns_when_it_is_gone(cluster):
    job = cluster.shell(f"echo $$ >> pids{{}}; {gate()}", array="10-40:10")
    [first], [second] = pids(cluster.cwd / "pids10"), pids(cluster.cwd / "pids20")
    cluster.rota("cancel", f"{job}.10", f"{job}.40")
    assert not alive(first) and alive(second)
    assert cluster.json("cancel", job)[0]["state"] == "cancelled"
    assert not alive(second) and not (cluster.cwd / "pids40").exists()
    assert "--cancelled also runs its 4" in cluster.rota("retry", job, status=1).stderr
    (cluster.cwd / "gate").touch()
    cluster.rota("retry", "--cancelled", job)
    assert cluster.json("wait", job)[0]["tasks"]["succeeded"] == 4


def test_hold_lets_running_tasks_finish_and_starts_no_more(cluster):
    job = cluster.shell(gate(), array="1-6")
    cluster.rota("hold", job)
    (cluster.cwd / "gate").touch()
    until(lambda: cluster.client.show(job).state == "held")
    assert cluster.client.show(job).tasks.succeeded <= 2
    cluster.rota("release", job)
    cluster.rota("wait", job)
    assert "already finished" in cluster.rota("hold", job, status=1).stderr


def test_after_follows_success_failure_or_any_ending(cluster):
    first = cluster.shell(f"{gate()}; exit 1", name="first-step")
    afters = ["first-step", f"{first}:failure", "first-step:any"]
    jobs = [cluster.rota("submit", "--after", after, "--", "test", "-e", "gate").stdout for after in afters]
    (cluster.cwd / "gate").touch()
    done = cluster.rota("wait", "--json", *jobs, status=1)
    assert [job["state"] for job in json.loads(done.stdout)] == ["cancelled", "succeeded", "succeeded"]
    assert f"on the success of job {first}, which failed" in done.stderr


def test_wait_gives_a_tasks_own_code_and_can_time_out(cluster):
    job = cluster.shell(f"[ {{}} = 5 ] && exit 5; {gate()}", array="5-6")
    cluster.rota("wait", f"{job}.5", status=5)
    assert "still running after 100ms" in cluster.rota("wait", "--timeout", "100ms", job, status=1).stderr


def test_logs_come_in_task_order_with_a_tail_and_as_json(cluster):
    job = cluster.client.run(["sh", "-c", "seq {}; echo e >&2"], array="3,1,2").id
    assert cluster.rota("logs", job).stdout.split() == list("123112")
    assert cluster.client.output(f"{job}.2") == "1\n2\n"
    quiet = cluster.client.run(["seq", "200000"]).id
    assert cluster.rota("logs", "--tail", "2", quiet).stdout == "199999\n200000\n"
    assert "at most the last 1M" in cluster.rota("logs", "--tail", "199999", quiet).stderr
    assert cluster.rota("logs", "-f", "-n", "1", quiet).stdout == "200000\n"
    pieces = map(json.loads, cluster.rota("logs", "--json", quiet).stdout.splitlines())
    assert "".join(piece["text"] for piece in pieces).split() == list(map(str, range(1, 200_001)))


def test_output_can_be_read_while_the_task_runs(cluster):
    job = cluster.shell(f"echo early; {gate()}")
    assert next(cluster.client.logs(job, follow=True)).data == b"early\n"
    assert [attempt.cause for attempt in cluster.client.attempts(job)] == [None]


def test_a_name_means_the_newest_job_but_cancel_does_not_choose_among_unfinished_ones(cluster):
    older, newer = (cluster.shell("true", name="twin", hold=True) for _ in range(2))
    assert cluster.json("show", "twin")["id"] == newer
    assert f"{newer} (held), {older} (held)" in cluster.rota("cancel", "twin", status=1).stderr
    with pytest.raises(rota.RefusedError, match="several"):
        cluster.client.cancel("twin.1")
    cluster.client.release("twin")
    assert cluster.client.wait("twin").id == newer
    assert cluster.client.cancel("twin").id == older
    assert cluster.client.cancel("twin").state == "succeeded"
    with pytest.raises(rota.RefusedError, match="several"):
        cluster.client.resolve("twin", unique=True)


def test_a_name_with_a_number_is_a_task_unless_a_job_has_that_name(cluster):
    sweep = cluster.shell("echo {}", name="fit.sh", array="22-23")
    cluster.client.wait(sweep)
    assert cluster.rota("logs", "fit.sh.23").stdout == "23\n"
    dotted = cluster.shell("true", name="fit.sh.22")
    assert cluster.client.resolve("fit.sh.22") == (dotted, None, None)
    assert cluster.client.resolve("fit.sh.22.1") == (dotted, 1, None)
    with pytest.raises(rota.NotFoundError, match="has no task 24"):
        cluster.client.task("fit.sh.24")
    with pytest.raises(rota.NotFoundError, match=r"no job named fat\.3 or fat"):
        cluster.client.show("fat.3")


@pytest.mark.parametrize("command", ["show", "logs", "wait", "cancel", "retry", "hold", "release"])
def test_an_unknown_job_is_named(cluster, command):
    assert "no job 999999" in cluster.rota(command, "999999", status=1).stderr
    assert "must be a whole number" in cluster.rota(command, "9" * 30, status=2).stderr


def test_one_unknown_job_does_not_spare_the_others(cluster):
    job = cluster.shell("true", hold=True)
    said = cluster.rota("cancel", "nameless", f"{job}.2", job, status=1).stderr
    assert "no job named nameless" in said and "has no task 2" in said
    assert cluster.client.show(job).state == "cancelled"


def test_users_text_cannot_drive_the_terminal(cluster):
    job = cluster.client.run(["true", "\x1b[2Jx\ny"]).id
    assert r"\x1b[2Jx\ny" in cluster.rota("show", job).stdout


def test_every_command_has_help_and_those_that_report_have_json():
    for name, command in group.commands.items():
        assert command.help
        options = [param for param in command.params if param.param_type_name == "option"]
        assert all(option.help or option.hidden for option in options)
        assert any("--json" in option.opts for option in options) != (
            name in ("server", "agent", "login", "completion", "dispy", "attach", "web", "db", "setup")
        )


def test_bash_completes_commands_and_jobs_without_starting_a_cluster(cluster, fresh):
    def complete(cluster, words):
        env = {
            "_ROTA_COMPLETE": "bash_complete",
            "COMP_WORDS": f"rota {words}",
            "COMP_CWORD": str(len(words.split())),
        }
        return [line.split(",")[1] for line in cluster.rota(env=env).stdout.split()]

    assert "complete " in cluster.rota("completion", "bash").stdout
    assert complete(cluster, "re") == ["results", "retry", "requeue", "release", "renew"]
    assert complete(cluster, "run --arr") == ["--array"]
    cluster.shell("true", name="zebra")
    assert complete(cluster, "logs ze") == ["zebra"]
    assert complete(fresh, "logs ze") == []
    assert not fresh.home.exists()
