"""Tasks that fill the cluster and wait for jobs of their own."""

import shlex
import sys

import pytest

from support.clusters import ROTA, gate, until

OWN = shlex.join(ROTA)
PYTHON = shlex.quote(sys.executable)
WAYS = {
    "run": f"{OWN} run -- {OWN} run -- true",
    "piped": f"echo in | {OWN} run -- cat",
    "wait": f"{OWN} wait $({OWN} submit -- true).1",
    "client": f"""{PYTHON} -c 'import rota; assert rota.Client().run(["true"]).state == "succeeded"'""",
    "sbatch": f"{OWN} shims bin$ROTA_TASK && bin$ROTA_TASK/sbatch --wait --wrap true",
}


@pytest.mark.parametrize("way", WAYS)
def test_tasks_on_every_cpu_finish_the_jobs_that_they_wait_for(cluster, way):
    both = f"touch started$ROTA_TASK; {gate('started1')}; {gate('started2')}"
    job = cluster.shell(f"{both}; {WAYS[way]}", array="1-2")
    assert cluster.client.wait(job, timeout=100).state == "succeeded", cluster.client.output(job, "stderr")


def test_executors_inside_calls_finish(cluster):
    code = """
        import rota

        def count(depth):
            if not depth:
                return 1
            with rota.Executor() as executor:
                return sum(executor.map(count, [depth - 1] * 2))

        print(count(3))
    """
    assert cluster.python(code).stdout == "8\n"


def test_a_task_that_only_submits_lends_nothing_and_memory_is_never_lent(cluster):
    most = cluster.client.nodes()[0].memory_bytes * 2 // 3 >> 20
    submit = f"{OWN} submit --name"
    code = f"{submit} small -- true; {submit} large --mem {most}M -- true; {gate()}; {OWN} wait large"
    parent = cluster.shell(code, cpus=2, mem=f"{most}M")
    until(lambda: cluster.client.ls(name="large"))
    assert cluster.client.show("small").message.startswith("needs 1 CPU")
    (cluster.cwd / "gate").touch()
    assert cluster.client.wait("small", timeout=60).state == "succeeded"
    said = cluster.rota("why", "large").stdout
    assert f"of memory free while job {parent} waits in rota" in said


def test_waits_outlast_a_restart_of_the_server_under_a_users_limit(fresh):
    client = fresh.serve().client
    client.set_user(client.whoami(), max_cpus=1)
    inner = f"echo > deep; {gate()}; {OWN} run -- true"
    job = fresh.shell(f"{OWN} run --array 1-2 -- sh -c {shlex.quote(inner)}")
    until((fresh.cwd / "deep").exists)
    fresh.kill("server")
    (fresh.cwd / "gate").touch()
    fresh.start_server()
    assert client.wait(job, timeout=100).state == "succeeded"
    assert [len(fresh.causes(each)) for each in client.ls()] == [1, 1, 2, 1]
