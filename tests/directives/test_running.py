"""Other schedulers' scripts, run."""

import json
import os
import shlex
import sys

import pytest

from support.clusters import ROTA, gate, lines, until


def submit(cluster, text, *options, name="job.sh", **more):
    return int(cluster.rota("submit", *options, cluster.script(text, name), **more).stdout)


def run(cluster, text, *options, **more):
    return cluster.client.wait(submit(cluster, text, *options, **more), timeout=60)


def variables(path):
    return dict(line.split("=", 1) for line in lines(path) if "=" in line)


@pytest.fixture
def own_home(fresh, tmp_path, monkeypatch):
    """A cluster whose tasks have a home that the test may write to."""
    (home := tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(home))
    fresh.serve()
    return home


def test_a_slurm_array_has_its_variables_and_output_names(cluster):
    text = "#SBATCH -J sweep -a 3-7:4 -c 2 --mem=200 -o logs/%x-%A_%3a.txt\nenv; echo oops >&2"
    job = run(cluster, text, env={"KEPT": "yes"})
    seen = variables(path := cluster.cwd / f"logs/sweep-{job.id}_007.txt")
    wanted = {
        "ARRAY_TASK_ID": "7",
        "ARRAY_TASK_MIN": "3",
        "ARRAY_TASK_COUNT": "2",
        "ARRAY_JOB_ID": str(job.id),
    }
    wanted |= {
        "CPUS_PER_TASK": "2",
        "MEM_PER_NODE": "200",
        "SUBMIT_DIR": str(cluster.cwd),
        "JOB_NAME": "sweep",
    }
    assert {name: seen[f"SLURM_{name}"] for name in wanted} == wanted
    assert (seen["KEPT"], lines(path)[-1]) == ("yes", "oops")
    assert seen["SLURM_JOB_ID"] != variables(cluster.cwd / f"logs/sweep-{job.id}_003.txt")["SLURM_JOB_ID"]


def test_slurm_narrows_the_environment_and_sets_cpus_per_task_only_when_asked(cluster):
    job = run(cluster, "#SBATCH --export=ONE,TWO=2\nenv", env={"ONE": "1", "OTHER": "x"})
    seen = variables(cluster.cwd / f"slurm-{job.id}.out")
    assert [seen.get(name) for name in ("ONE", "TWO", "OTHER", "SLURM_CPUS_PER_TASK")] == [
        "1",
        "2",
        None,
        None,
    ]


def test_grid_engine_starts_at_home_without_the_environment(fresh, own_home):
    text = "#!/bin/false\n#$ -S /bin/sh -N plain -v ONE=1 -pe smp 2\nenv; cat $PE_HOSTFILE >&2"
    job = run(fresh, text, env={"OTHER": "x"})
    seen = variables(own_home / f"plain.o{job.id}")
    names = ("PWD", "SGE_O_WORKDIR", "SGE_TASK_ID", "NSLOTS", "ONE", "OTHER")
    assert list(map(seen.get, names)) == [str(own_home), str(fresh.cwd), "undefined", "2", "1", None]
    assert lines(own_home / f"plain.e{job.id}")[-1].split()[1] == "2"


def test_pbs_starts_at_home_and_writes_where_it_was_submitted(fresh, own_home):
    job = run(fresh, "#PBS -N p -j oe -J 0-1 -l select=1:ncpus=2:mpiprocs=2\nenv; wc -l < $PBS_NODEFILE >&2")
    seen = variables(path := fresh.cwd / f"p.o{job.id}.1")
    assert (seen["PWD"], seen["PBS_O_WORKDIR"]) == (str(own_home), str(fresh.cwd))
    assert (seen["PBS_JOBID"], seen["PBS_ARRAY_INDEX"], lines(path)[-1]) == (f"{job.id}[1].rota", "1", "2")


def test_grid_engine_outputs_go_into_a_directory_and_are_joined(cluster):
    (cluster.cwd / "logs").mkdir()
    job = run(cluster, "#$ -cwd -V -j y -o logs -e ignored -t 2-3 -N a\necho $SGE_TASK_ID >&2")
    assert {path.name: path.read_text() for path in (cluster.cwd / "logs").iterdir()} == {
        f"a.o{job.id}.2": "2\n",
        f"a.o{job.id}.3": "3\n",
    }


def test_dependencies_keep_their_meaning(cluster):
    first = submit(cluster, f"#$ -cwd -V -N step_one\n{gate()}; exit 1")
    by_name = submit(cluster, "#$ -cwd -V -hold_jid step_*,never_was\ntrue")
    on_success = submit(cluster, f"#SBATCH -d afterok:{first}\ntrue")
    on_failure = submit(cluster, f"#PBS -d . -V -W depend=afternotok:{first}.rota\ntrue")
    single = submit(cluster, "#SBATCH -J step_one -d singleton\ntrue")
    jobs = (by_name, on_success, on_failure, single)
    assert {cluster.client.show(job).reason.after.job for job in jobs} == {first}
    (cluster.cwd / "gate").touch()
    assert [cluster.client.wait(job).state for job in jobs] == [
        "succeeded",
        "cancelled",
        "succeeded",
        "succeeded",
    ]


def test_exit_code_99_runs_a_grid_engine_job_again_and_100_holds_it(cluster):
    job = submit(
        cluster, '#$ -cwd -V\necho $RESTARTED >> runs; exit $(echo 99 100 0 | cut -d " " -f $ROTA_ATTEMPT)'
    )
    until(lambda: cluster.client.show(job).state == "held")
    assert "100" in cluster.client.show(job).message
    cluster.client.release(job)
    assert (cluster.client.wait(job).state, lines(cluster.cwd / "runs")) == ("succeeded", ["0", "1", "1"])


@pytest.mark.parametrize(
    ("directive", "warned"),
    [
        ("#SBATCH -t 1 --signal=B:USR1@58", ["shell"]),
        ("#SBATCH -t 1 --signal=USR1@58", ["step"]),
        ("#$ -cwd -V -l h_rt=60,s_rt=2", ["shell", "step"]),
    ],
)
@pytest.mark.slow
def test_a_warning_signal_reaches_whom_the_dialect_says(cluster, directive, warned):
    cluster.script("trap 'echo step >> warned' USR1; " + gate() + "\n", "step.sh")
    step = "srun sh step.sh" if "SBATCH" in directive else "sh step.sh"
    job = submit(cluster, f"{directive}\ntrap 'echo shell >> warned' USR1; {step} & wait; wait")
    until(lambda: len(lines(cluster.cwd / "warned")) == len(warned))
    (cluster.cwd / "gate").touch()
    cluster.client.wait(job)
    assert sorted(lines(cluster.cwd / "warned")) == warned


def test_a_request_for_several_nodes_is_for_each(cluster):
    script = cluster.script("#!/bin/sh\n#SBATCH -N 2 --ntasks-per-node=2 -J mpi\ntrue", "job.pbs")
    shown = json.loads(cluster.rota("submit", "--dry-run", "--json", script, status=1).stdout)
    assert (shown["name"], shown["request"]["cpus"], shown["nodes"]) == ("mpi", 2, 2)
    assert "2 CPUs on each of 2 nodes" in cluster.rota("submit", "--dry-run", script, status=1).stdout
    said = cluster.rota("submit", script, status=1).stderr
    assert "the job needs 2 nodes" in said and "the script's request is on line 2" in said


def test_a_dry_run_without_a_cluster_refuses_what_it_can_know_and_says_what_it_cannot(fresh):
    wide, large = fresh.script("#SBATCH -N 9999\ntrue", "wide"), fresh.script("#SBATCH -c 999\ntrue", "large")
    assert "from 1 to 1,024" in fresh.rota("run", "--dry-run", wide, status=2).stderr
    assert "were not checked" in fresh.rota("submit", "--dry-run", large).stderr
    assert not fresh.home.exists()


@pytest.mark.parametrize("line", ["-c 999", "-d afterok:999999", "-w a,b", "-C fast", "--test-only"])
def test_a_dry_run_is_refused_as_the_submit_is(cluster, line):
    script = cluster.script(f"#SBATCH {line}\ntrue", "job.sh")
    status = 2 if line == "--test-only" else 1
    refusal = cluster.rota("submit", script, status=status).stderr
    assert cluster.rota("submit", "--dry-run", script, status=status).stderr.endswith(refusal)


def test_a_dry_run_submits_nothing(cluster):
    before = cluster.client.ls(limit=1)
    assert (
        "not checked"
        not in cluster.rota("submit", "--dry-run", cluster.script("#SBATCH -c 2\ntrue", "a")).stderr
    )
    assert cluster.client.ls(limit=1) == before


def test_a_script_that_asks_for_no_limit_gets_no_default(fresh):
    fresh.serve()
    fresh.rota("queues", "set", "default", "--default-mem", "50M", "--default-time", "1h")
    hungry = f"""{sys.executable} -c 'import time; kept = b"x" * (120 << 20); time.sleep(0.5)'"""
    assert fresh.causes(run(fresh, f"#SBATCH -c 1\n{hungry}")) == ["out_of_memory"]
    for line in ("#SBATCH --mem=0 -t 0", "#$ -cwd -V -l h_vmem=INFINITY,h_rt=INFINITY"):
        job = run(fresh, f"{line}\n{hungry}")
        assert (job.state, job.request.memory_bytes, job.request.time_s) == ("succeeded", None, None)
    fresh.rota("queues", "set", "default", "--max-time", "2h")
    endless = fresh.script("#SBATCH -t UNLIMITED\ntrue", "endless")
    assert "at most 2h, and the job asks for no limit" in fresh.rota("submit", endless, status=1).stderr
    assert fresh.client.show(submit(fresh, "#SBATCH -t 0\ntrue", "--time", "5m")).request.time_s == 300


@pytest.mark.parametrize(
    ("line", "command"),
    [("#SBATCH -o out", "sstat"), ("#$ -cwd -j y -o out", "qmod"), ("#PBS -d . -j oe -o out", "qsig")],
)
def test_a_command_that_rota_lacks_is_refused_inside_a_job(cluster, line, command):
    assert run(cluster, f"{line}\n{command} 1").state == "failed"
    assert f"this job runs on rota, which has no {command}" in (cluster.cwd / "out").read_text()


def test_a_whole_nodes_gpus_count_against_the_limit(fresh):
    fresh.serve("--gpus", "2")
    fresh.rota("queues", "set", "default", "--max-gpus", "1")
    script = fresh.script("#SBATCH --exclusive\ntrue", "job.sh")
    assert "leave out --exclusive" in fresh.rota("submit", script, status=1).stderr


def test_a_pbs_jobs_qsub_and_qdel_are_those_of_pbs(cluster):
    job = run(cluster, "#PBS -d . -o out\nsequel=$(echo true | qsub -h -l walltime=5:00); qdel $sequel")
    sequel = cluster.client.wait(job.id + 1)
    assert (sequel.batch_compat.dialect, sequel.request.time_s, sequel.state) == ("pbs", 300, "cancelled")


def test_a_job_that_a_script_submits_has_the_sites_commands_again(cluster):
    text = f"#SBATCH -o out\n{shlex.join(ROTA)} run -- sh -c 'echo $SLURM_CLUSTERS $PATH'"
    run(cluster, text, env={"SLURM_CLUSTERS": "north"})
    assert lines(cluster.cwd / "out") == [f"north {os.environ['PATH']}"]


def test_the_servers_refusal_names_the_line(cluster):
    script = cluster.script("#SBATCH --mem 2000T\ntrue", "job.sh")
    assert "request is on line 1" in cluster.rota("submit", script, status=1).stderr


def test_run_shows_the_output_unless_the_script_names_a_file(cluster):
    done = cluster.rota("run", cluster.script("#SBATCH --wckey=x\necho out; echo err >&2", "job.sh"))
    assert (done.stdout, done.stderr) == ("out\n", "rota: without effect here: --wckey\nerr\n")
    assert os.listdir(cluster.cwd) == ["job.sh"]


def test_rota_lines_alone_change_nothing_else(cluster):
    job = run(cluster, "#ROTA --name own --array 1-2 --env A=b  # two\necho $A$ROTA_TASK$SLURM_JOB_ID")
    assert (job.name, cluster.client.output(job)) == ("own", "b1\nb2\n")
