"""Steps of several tasks, and other schedulers' scripts on several nodes."""

import pytest

from support.clusters import gate, lines, until

pytestmark = pytest.mark.slow  # each step starts a Python


def sbatch(cluster, directives, body, *options, **more):
    script = cluster.script(f"#!/bin/bash\n#SBATCH {directives}\n{body}\n", "job.sh")
    return cluster.rota("run", *options, script, **more)


def test_every_task_starts_with_slurms_variables(pair):
    names = "PROCID LOCALID NODEID NTASKS STEP_NUM_NODES STEP_TASKS_PER_NODE STEP_NODELIST"
    show = " ".join(f"$SLURM_{name}" for name in names.split())
    body = "echo $SLURM_NNODES $SLURM_TASKS_PER_NODE $SLURM_JOB_CPUS_PER_NODE; export X=set; "
    body += f"srun -l sh -c 'echo {show} $ROTA_NODE $X' | sort"
    assert sbatch(pair, "-N 2 -n 3", body).stdout.splitlines() == [
        "2 2,1 2(x2)",
        "0: 0 0 0 3 2 2,1 127.0.0.1,n2 n1 set",
        "1: 1 1 0 3 2 2,1 127.0.0.1,n2 n1 set",
        "2: 2 0 1 3 2 2,1 127.0.0.1,n2 n2 set",
    ]


@pytest.mark.parametrize(
    ("directives", "nodes"),
    [
        ("-n 2", "n1 n1"),
        ("-n 4", "n1 n1 n2 n2"),
        ("-n 2 -c 2", "n1 n2"),
        ("-N 2", "n1 n2"),
        ("-N 2 --ntasks-per-node=2", "n1 n1 n2 n2"),
    ],
)
def test_a_script_gets_as_many_nodes_as_its_tasks_need(pair, directives, nodes):
    assert sorted(sbatch(pair, directives, "srun printenv ROTA_NODE").stdout.split()) == nodes.split()


def test_fewer_cpus_than_tasks_are_refused_at_submit(pair):
    said = sbatch(pair, "-n 4", "srun true", "--cpus", "2", status=2).stderr
    assert "line 2: the script starts 4 processes on a node, and has 2 CPUs there" in said
    assert sbatch(pair, "-n 4", "srun echo", "--cpus", "2", "--nodes", "2").stdout == "\n" * 4


def test_small_steps_share_the_nodes_out(pair):
    step = f"srun -N1 -n1 sh -c 'echo $ROTA_NODE >> began; {gate()}'"
    script = pair.script(f"#!/bin/bash\n#SBATCH -N 2\nfor n in 1 2 3; do {step} & done; wait", "job.sh")
    job = pair.rota("submit", script).stdout
    until(lambda: len(lines(pair.cwd / "began")) >= 2)
    assert sorted(lines(pair.cwd / "began")) == ["n1", "n2"]
    (pair.cwd / "gate").touch()
    assert pair.client.wait(job).state == "succeeded" and len(lines(pair.cwd / "began")) == 3


def test_each_task_gets_its_gpu_its_file_and_all_the_input(pair):
    body = "seq 50000 | srun -o out.%t sh -c 'echo $CUDA_VISIBLE_DEVICES $(wc -l)'"
    sbatch(pair, "-N 2 --ntasks-per-node=2 --gpus-per-task=1", body)
    assert [lines(pair.cwd / f"out.{task}") for task in range(4)] == [["0 50000"], ["1 50000"]] * 2


def test_a_step_that_exports_nothing_still_numbers_gpus_as_its_task_does(pair):
    code = "/bin/sh -c 'echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER'"
    sbatch(pair, "-N 2 --gpus-per-task=1", f"srun --export=NONE -o out.%t {code}")
    assert [lines(pair.cwd / f"out.{task}") for task in range(2)] == [["0 PCI_BUS_ID"]] * 2


def test_a_task_that_fails_ends_its_step_unless_that_is_turned_off(pair):
    code = (
        "'[ $SLURM_PROCID = 0 ] || { touch failed; exit 3; }; "
        + gate("failed")
        + "; sleep $0; echo survived'"
    )
    done = sbatch(pair, "-N 2", f"srun -K0 sh -c {code} 0.2; echo $?; srun sh -c {code} 600", status=3)
    assert done.stdout.split()[:2] == ["survived", "3"] and done.stdout.count("survived") == 1
    assert "srun: error: n2: task 1: Exited with exit code 3" in done.stdout + done.stderr


def test_a_signal_to_srun_reaches_its_tasks(pair):
    # A bare `exit` would give the status of the interrupted `wait`, and the other task would be stopped for that.
    task = "sh -c 'trap \"echo got; exit 0\" USR1; echo >> ready; sleep 600 & wait'"
    body = f"srun {task} & until [ $(cat ready 2>&- | wc -l) = 2 ]; do sleep 0.05; done; kill -USR1 $!; wait"
    assert sbatch(pair, "-N 2", body).stdout == "got\ngot\n"


def test_srun_outside_a_job_makes_one_of_several_tasks(pair, tmp_path_factory):
    shims = tmp_path_factory.mktemp("shims")
    pair.rota("shims", shims, "--slurm")
    said = pair.rota("-N2", "-l", "printenv", "ROTA_NODE", program=[shims / "srun"]).stdout
    assert sorted(said.splitlines()) == ["0: n1", "1: n2"]


@pytest.mark.parametrize(
    ("directives", "body", "said"),
    [
        (
            "#PBS -l select=2:ncpus=2:mpiprocs=2",
            "echo $PBS_NUM_NODES $(cat $PBS_NODEFILE)",
            "2 127.0.0.1 127.0.0.1 n2 n2",
        ),
        ("#PBS -l nodes=2:ppn=1", "echo $PBS_NP $(cat $PBS_NODEFILE)", "2 127.0.0.1 n2"),
        ("#$ -pe orte 3", "echo $NHOSTS $NSLOTS $(cut -d' ' -f1,2 $PE_HOSTFILE)", "2 3 127.0.0.1 2 n2 1"),
    ],
)
def test_pbs_and_grid_engine_list_their_hosts(pair, directives, body, said):
    assert pair.rota("run", pair.script(f"#!/bin/sh\n{directives}\n{body}\n", "job.sh")).stdout == f"{said}\n"


def test_a_grid_engine_environment_for_threads_stays_on_one_node(pair):
    script = pair.script("#!/bin/sh\n#$ -pe smp 3\ntrue\n", "job.sh")
    assert "no node has 3 CPUs" in pair.rota("submit", script, status=1).stderr
