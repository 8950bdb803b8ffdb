"""Workflow tools from PyPI, unchanged, on a personal cluster in a network namespace."""

import importlib.util
import os
import shlex
import sys
import textwrap

import pytest

from engines import box
from support.clusters import ROTA

SNAKEMAKE = os.environ.get("SNAKEMAKE")  # the program, in an environment of its own
pytestmark = pytest.mark.xdist_group("tools")


class Tools:
    @staticmethod
    def unavailable():
        missing = [name for name in ("dask_jobqueue", "submitit") if not importlib.util.find_spec(name)]
        return (
            box.unavailable() or (missing and f"needs {missing[0]}") or (not SNAKEMAKE and "needs SNAKEMAKE")
        )


@pytest.fixture(scope="module")
def host(need):
    need(Tools)
    with box.Box("laptop") as made:
        made.variables |= {
            "ROTA_HOME": made.home("root") / "rota",
            "PATH": f"{made.home('root')}/bin:{box.PATH}",
        }
        made.shell(f"{shlex.join(ROTA)} shims bin")
        yield made
        made.shell(f"{shlex.join(ROTA)} down --cancel")


def python(host, code):
    (host.home("root") / "program.py").write_text(textwrap.dedent(code))
    return host.shell(f"{sys.executable} program.py 2> errors || {{ cat errors; false; }}").splitlines()


@pytest.mark.parametrize("kind", ["SLURMCluster", "SGECluster"])
def test_dask_jobqueue(host, kind):
    said = python(
        host,
        f"""
        import os, dask_jobqueue, distributed, rota
        with dask_jobqueue.{kind}(cores=1, memory="1GB", log_directory="logs") as cluster:
            cluster.scale(jobs=2)
            with distributed.Client(cluster) as client:
                client.wait_for_workers(2, timeout=90)
                print(client.submit(sum, client.map(lambda n: n * n, range(100))).result())
                jobs = set(client.run(lambda: os.environ["ROTA_JOB"]).values())
        print(len(jobs), all(rota.Client().wait(job, timeout=60).state.finished for job in jobs))
        """,
    )
    assert said == ["328350", "2 True"]


def test_submitit_with_arrays_cancel_and_checkpoints(host):
    said = python(
        host,
        """
        import os, time, rota, submitit

        class Counter(submitit.helpers.Checkpointable):
            runs = 0
            def __call__(self):
                self.runs += 1
                open("counting", "w").close()
                while self.runs == 1:
                    time.sleep(0.05)
                return self.runs

        def until(condition):
            while not condition():
                time.sleep(0.05)

        executor = submitit.AutoExecutor(folder="submitit")
        executor.update_parameters(timeout_min=5, mem_gb=1, cpus_per_task=1, slurm_array_parallelism=2)
        print(executor.cluster, executor.submit(pow, 2, 10).result())
        jobs = executor.map_array(lambda n: (n * n, submitit.JobEnvironment().job_id), range(3))
        print([job.result() for job in jobs] == [(n * n, job.job_id) for n, job in enumerate(jobs)])
        failing = executor.submit(lambda: 1 / 0)
        print("ZeroDivisionError" in str(failing.exception()))

        counter = executor.submit(Counter())
        until(lambda: os.path.exists("counting"))
        counter._interrupt(timeout=True)
        print(counter.result())

        sleepers = executor.map_array(time.sleep, [100] * 3)
        state = lambda job: job.get_info(mode="force").get("State")
        until(lambda: state(sleepers[0]) == "RUNNING")
        print(state(sleepers[2]))
        for job in reversed(sleepers):
            job.cancel()
        until(lambda: [state(job) for job in sleepers] == ["CANCELLED"] * 3)
        print(sleepers[0].done(force_check=True))
        """,
    )
    assert said == ["slurm 1024", "True", "True", "2", "PENDING", "True"]


@pytest.mark.parametrize(
    ("submit", "cancel"), [("sbatch --parsable -c {threads}", "scancel"), ("qsub -terse -cwd -V", "qdel")]
)
def test_snakemake(host, submit, cancel):
    (work := host.home("root") / cancel).mkdir()
    (work / "Snakefile").write_text(
        textwrap.dedent("""
            rule total:
                input: expand("{n}.square", n=[2, 3, 4])
                output: "total"
                shell: "cat {input} > {output}; echo job$ROTA_JOB | tr -d 0-9 >> {output}; [ $ROTA_JOB ]"
            rule square:
                output: "{n}.square"
                shell: "echo $(({wildcards.n} * {wildcards.n})) > {output}"
        """)
    )
    (status := work / "status").write_text(
        """#!/bin/sh
        case $(sacct -j "$1" -X -n -P -o State) in COMPLETED) echo success;; PENDING|RUNNING) echo running;;
        *) echo failed;; esac"""
    )
    status.chmod(0o755)
    options = ["--cluster-generic-submit-cmd", submit, "--cluster-generic-cancel-cmd", cancel]
    options += ["--seconds-between-status-checks", "1"]
    options += ["--cluster-generic-status-cmd", str(status)] * (cancel == "scancel")
    host.shell(f"cd {cancel}; {SNAKEMAKE} -j 3 --executor cluster-generic {shlex.join(options)}")
    assert (work / "total").read_text() == "4\n9\n16\njob\n"


def test_snakemakes_slurm_plugin_with_an_account_given_or_guessed(host):
    (work := host.home("root") / "plugin").mkdir()
    (work / "Snakefile").write_text(
        textwrap.dedent("""
            rule given:
                output: "{account}.given"
                resources: slurm_account=lambda wildcards: wildcards.account, slurm_partition="default"
                shell: "echo $SLURM_JOB_ID.$SLURM_STEP_ID > {output}"
            rule guessed:
                output: "{number}.guessed"
                resources: mem_mb=1000
                shell: "echo $SLURM_JOB_ID > {output}"
        """)
    )
    snakemake = f"cd plugin; {SNAKEMAKE} -j3 --executor=slurm --slurm-init-seconds-before-status-checks=1"

    def account_of(output):
        job = (work / output).read_text().strip()
        return host.shell(f"sacct -nP -o Account -s COMPLETED -j {job}").strip()

    # While there are no projects, any name will do.
    host.shell(f"{snakemake} any.given 1.guessed 2.guessed --slurm-array-jobs=guessed")
    assert [account_of(name) for name in ("any.given", "1.guessed", "2.guessed")] == ["any", "", ""]

    rota = shlex.join(ROTA)
    host.shell(f"{rota} projects add physics; {rota} projects add own; {rota} users set root --project own")
    host.shell(f"{snakemake} physics.given 3.guessed --slurm-pass-command-as-script")
    assert (work / "physics.given").read_text().endswith(".0\n")  # it ran as a step
    assert (account_of("physics.given"), account_of("3.guessed")) == ("physics", "own")
    assert "account other appears to be invalid" in host.shell(f"{snakemake} other.given", check=False)
