"""Real MPI programs, on hosts that have no ssh and cannot look each other's names up."""

import contextlib
import shutil
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from support.clusters import alive, gate, lines, pids, until

pytestmark = pytest.mark.cold_start
SYSTEM_PYTHON = "/usr/bin/python3"  # which has Debian's mpi4py
PROGRAM = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
int main(void) {
    int rank, size, sum;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    char name[20];
    sprintf(name, "part.%d", rank);
    FILE *file = fopen(name, "w");
    fprintf(file, "%d of %d: %d on %s, %s\n", rank, size, sum, getenv("ROTA_NODE"), getenv("SET_BY_SCRIPT"));
    fclose(file);
    /* MPICH 4.0 over TCP can hang in MPI_Finalize, unless every pair has spoken and all have left MPI before. */
    int sent[4] = {0}, received[4];
    MPI_Alltoall(sent, 1, MPI_INT, received, 1, MPI_INT, MPI_COMM_WORLD);
    if (system("echo >> $MEET; while [ $(wc -l < $MEET) -lt 4 ]; do sleep 0.05; done")) return 1;
    return MPI_Finalize();
}
"""


def unavailable():
    for program in ("mpirun.openmpi", "mpicc.openmpi", "mpirun.mpich", "mpicc.mpich"):
        if not shutil.which(program):
            return f"this needs {program}"
    return (
        "this needs Debian's python3-mpi4py"
        if subprocess.run([SYSTEM_PYTHON, "-c", "import mpi4py"]).returncode
        else None
    )


@pytest.fixture
def two(hosts, need, request):
    need(SimpleNamespace(unavailable=unavailable))
    for name in ("h1", "h2"):
        hosts.add(name, shares_disk=getattr(request, "param", True))
    (hosts.cwd / "program.c").write_text(PROGRAM)
    return hosts


@pytest.mark.parametrize("two", [True, False], ids=["shared", "copies"], indirect=True)
@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_plain_mpirun_forms_one_world(two, mpi):
    code = (
        f"mpicc.{mpi} program.c && SET_BY_SCRIPT=yes MEET={two.home}.met mpirun.{mpi} ./a.out && cat part.*"
    )
    said = two.rota("run", "--nodes", "2", "--cpus", "2", "--", "sh", "-c", code).stdout
    assert [line for line in said.splitlines() if " of " in line] == [
        f"{rank} of 4: 6 on h{1 + rank // 2}, yes" for rank in range(4)
    ]
    assert lines(two.cwd / "part.3") == ["3 of 4: 6 on h2, yes"]


@pytest.mark.parametrize(
    ("directives", "flags"),
    [
        ("#SBATCH -N 2 -n 3", ""),
        ("#SBATCH -n 3", ""),
        ("#$ -cwd -V -pe mpi 3", "-np $NSLOTS"),
        ("#PBS -V -d . -l select=3:ncpus=1", "-machinefile $PBS_NODEFILE"),
    ],
)
def test_mpi4py_reduces_over_the_processes_that_a_script_asks_for(two, directives, flags):
    two.script(
        """
        import socket
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        total, hosts = world.allreduce(world.rank + 1), world.gather(socket.gethostname())
        if not world.rank:
            print(total, *hosts)
        """
    )
    script = two.script(
        f"#!/bin/bash\n{directives}\nmpirun.openmpi {flags} {SYSTEM_PYTHON} program.py", "job.sh"
    )
    assert two.rota("run", script).stdout == "6 h1 h1 h2\n"


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_an_mpi_program_under_srun_is_refused(two, mpi):
    subprocess.run([f"mpicc.{mpi}", "program.c"], cwd=two.cwd, check=True)
    script = two.script("#!/bin/sh\n#SBATCH -N 2 -n 4\nsrun ./a.out", "job.sh")
    assert "start it with plain mpirun" in two.rota("run", script, status=1).stderr
    assert not list(two.cwd.glob("part.*"))


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_an_mpi_program_under_ranks_is_refused(two, mpi):
    subprocess.run([f"mpicc.{mpi}", "program.c"], cwd=two.cwd, check=True)
    said = two.rota("run", "--nodes", "2", "--ranks", "2", "--", "./a.out", status=1).stderr
    assert "each of its 4 processes would run alone" in said
    assert not list(two.cwd.glob("part.*"))


def test_a_ranks_exception_says_more_than_mpirun(two):
    code = "from mpi4py import MPI; assert MPI.COMM_WORLD.size > 1, 'alone'"
    job = two.client.wait(
        two.client.submit(["mpirun.openmpi", SYSTEM_PYTHON, "-c", code], cwd=two.cwd, nodes=1)
    )
    assert [attempt.message for attempt in two.client.attempts(job)] == ["exit code 1: AssertionError: alone"]


def test_agents_on_one_machine_form_one_world_too(hosts, need):
    need(SimpleNamespace(unavailable=unavailable))
    for name in ("a", "b"):
        hosts.join(name, hosts.token, "--cpus=2", prefix=hosts.network.on("head"))
    code = "from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1))"
    said = hosts.rota(
        "run", "--nodes=2", "--cpus=2", "--", "mpirun.openmpi", SYSTEM_PYTHON, "-c", code
    ).stdout
    assert said.replace("\n", "") == "4444"


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_each_rank_gets_its_warning_once(two, mpi):
    program = """
        import os, signal, time
        signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"warned\\n"))
        print(os.getpid(), file=open("pids", "a"), flush=True)
        signal.pause()
        time.sleep(2)  # in which a second would come
    """
    job = two.shell(f"mpirun.{mpi} {SYSTEM_PYTHON} {two.script(program)}", nodes=2, time="1h", warn="5m")
    pids(two.cwd / "pids", 2)
    two.client.alter(job, time="20s")
    assert two.client.output(two.client.wait(job)) == "warned\nwarned\n"


def test_what_open_mpi_says_of_a_crash_is_the_cause(two):
    # Open MPI may not name a rank that dies before all have started. MPI_Init, in the import, waits for that.
    program = two.script(
        """
        import signal
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 1:
            signal.raise_signal(signal.SIGSEGV)
        signal.pause()
        """
    )
    said = two.rota("run", "--nodes=2", "--", "mpirun.openmpi", SYSTEM_PYTHON, program, status=139).stderr
    assert "process rank 1" in said.splitlines()[-1] and "Traceback" not in said


def waiting_ranks(two, **options):
    job = two.shell(f"mpirun.openmpi sh -c 'echo $$ >> pids; {gate()}; echo done'", nodes=2, **options)
    return job, pids(two.cwd / "pids", 2)


def test_restarts_of_the_server_and_of_an_agent_disturb_nothing(two):
    job, _ = waiting_ranks(two)
    two.kill("server")
    two.restart("h2")
    two.start()
    two.restart("h1")
    (two.cwd / "gate").touch()
    assert two.client.output(two.client.wait(job)) == "done\ndone\n"
    assert two.causes(job) == ["success"]


def test_a_lost_node_ends_the_attempt_everywhere_and_it_runs_on_others(two):
    job, started = waiting_ranks(two)
    two.network.cut("h2")
    for process in two.network.processes("h2"):  # as when it loses its power
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    two.network.heal("h2")
    two.add("h3")
    until(lambda: len(lines(two.cwd / "pids")) == 4)
    assert not any(map(alive, started))
    (two.cwd / "gate").touch()
    assert two.client.wait(job).state == "succeeded"
    assert next(iter(two.client.attempts(job))).message == "node lost: h2 was silent for 15s"


def test_nodes_that_cannot_reach_each_other_are_named(two):
    subprocess.run(
        [*two.network.on("h1"), "ip", "route", "add", "prohibit", two.network.addresses["h2"]], check=True
    )
    said = two.rota("run", "--nodes", "2", "--", "true", status=1).stderr
    assert f"h1 cannot reach h2 at {two.network.addresses['h2']}" in said
