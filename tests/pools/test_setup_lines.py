"""What a pool's setup changes in a machine's shell, as the agent then gives it to a task."""

import os
import subprocess
import types
from pathlib import Path

import pytest

from rota.agent.slots import machine_setup
from rota.model.jobs.task_spec import Command, TaskSpec
from rota.pools import setup_lines

SYSTEM = "/usr/bin:/bin"
LMOD = Path("/usr/share/lmod/lmod/init/bash")


@pytest.fixture
def set_up(monkeypatch):
    def run(commands, shell="bash", earlier=":", **of_server):
        """`earlier` is what the shell that started the server had done."""
        argv = setup_lines.before(commands, ["/usr/bin/env", "-0"], shell)
        said = subprocess.run(
            ["bash", "-c", f'{earlier}; exec "$@"', "bash", *argv],
            env={"PATH": SYSTEM} | of_server,
            capture_output=True,
            text=True,
            check=True,
        ).stdout
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", dict(each.split("=", 1) for each in said.split("\0") if each))
            return machine_setup.take()

    return run


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_task_gets_the_changes_on_top_of_its_own_variables(set_up, shell):
    commands = [
        "export PATH=/first:$PATH:/last LD_LIBRARY_PATH=/r/lib:$LD_LIBRARY_PATH",
        "export CUDA_PATH=/cuda12 PROXY=http://new:80 TEXT='two\nlines'; unset GONE",
        "export PLUGINS=/more:$PLUGINS; cd /",
    ]
    of_server = {"GONE": "1", "STALE": "1", "PROXY": "http://old:80", "PLUGINS": "/servers"}
    setup = set_up(commands, shell, **of_server)
    own = {"PATH": "/venv/bin:/bin", "CUDA_PATH": "/cuda11", "GONE": "1", "PLUGINS": "/own", "MINE": "1"}
    assert setup.variables(own) == {
        "PATH": "/first:/venv/bin:/bin:/last",
        "LD_LIBRARY_PATH": "/r/lib",
        "CUDA_PATH": "/cuda12",
        "PROXY": "http://new:80",
        "TEXT": "two\nlines",
        "PLUGINS": "/more:/own",
        "MINE": "1",
    }


@pytest.mark.parametrize(
    ("command", "path"),
    [
        ("PATH=/a:$PATH", "/a:/own:/b"),
        ("PATH=$PATH:/a", "/own:/b:/a"),
        ("PATH=/b:/a:/usr/bin:/bin", "/b:/own"),
        ("PATH=/new:/a:/usr/bin:/bin", "/new:/own"),
        ("PATH=/only", "/only:/own"),
    ],
)
def test_entries_that_the_servers_path_had_already(set_up, command, path):
    setup = set_up([command], PATH=f"/a:/b:{SYSTEM}")
    assert setup.variables({"PATH": "/own:/b"}) == {"PATH": path}


def test_a_value_that_the_server_had_already_is_still_set(set_up):
    setup = set_up(["export MODE=fast"], MODE="fast")
    assert setup.variables({"MODE": "slow"}) == {"MODE": "fast"}


def test_limits_and_the_umask_are_changed_too(set_up):
    setup = set_up(["ulimit -S -n 777", "ulimit -S -s 4096", "umask 027"], earlier="umask 022")
    spec = setup.applied(TaskSpec(Command(("true",)), "/", {}, umask=0o22, rlimits={"NOFILE": 1, "CORE": 5}))
    assert (spec.rlimits, spec.umask) == ({"NOFILE": 777, "STACK": 4 << 20, "CORE": 5}, 0o27)


@pytest.mark.parametrize("earlier", [":", "module load R"])
def test_a_module_is_loaded_whether_or_not_the_server_had_it(need, set_up, tmp_path, earlier):
    need(types.SimpleNamespace(unavailable=lambda: None if LMOD.exists() else "Lmod is not installed"))
    (tmp_path / "R").mkdir()
    (tmp_path / "R/4.lua").write_text('prepend_path("PATH", "/r/bin") setenv("R_HOME", "/r")')
    setup = set_up(
        ["module load R"], earlier=f". {LMOD}; module use {tmp_path}; {earlier}", HOME=str(tmp_path)
    )
    got = setup.variables({"PATH": "/bin"})
    assert (got["PATH"], got["R_HOME"]) == ("/r/bin:/bin", "/r")


def test_the_engines_scratch_directory_is_used_and_a_lasting_one_is_left_alone(set_up, tmp_path):
    for name in ("job.3", "user3"):
        (tmp_path / name).mkdir()
    of_job = {
        "SLURM_TMPDIR": f"{tmp_path}/job.3",
        "SCRATCH": f"{tmp_path}/user3",
        "LOCAL_SCRATCH": "/nowhere",
    }
    setup = set_up([], SLURM_JOB_ID="3", **of_job)
    assert (setup.scratch, setup.scratch_names) == (f"{tmp_path}/job.3", ("SLURM_TMPDIR",))
    assert setup.variables({})["SCRATCH"] == f"{tmp_path}/user3"
    assert setup.variables({"SCRATCH": "/own"})["SCRATCH"] == "/own"


def test_a_temporary_directory_that_the_setup_chooses_wins(set_up, tmp_path):
    setup = set_up(["export TMPDIR=/var/tmp"], SLURM_JOB_ID="3", SLURM_TMPDIR=str(tmp_path))
    assert setup.scratch is None
    assert "TMPDIR" not in setup.variables({"TMPDIR": "/tmp"})
