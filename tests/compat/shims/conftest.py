import os
import shlex

import pytest

from rota.compat.shims import installation

from support.processes import forking


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    return installation.write(tmp_path_factory.mktemp("shims"), slurm=True, gridengine=True)[0].parent


@pytest.fixture(scope="session")
def forked_stand_ins(tmp_path_factory):
    scripts = installation.write(tmp_path_factory.mktemp("shims"), slurm=True, gridengine=True)
    for script in scripts:
        script.write_text(
            script.read_text().replace("\nexec ", f"\nexec {shlex.join(forking.through_fork_server())} ")
        )
    return scripts[0].parent


@pytest.fixture
def sh(request, cluster, stand_ins, forked_stand_ins):
    """Runs shell code with the stand-ins on PATH. Unless it is to fail, it may say nothing on stderr."""
    directory = stand_ins if request.node.get_closest_marker("cold_start") else forked_stand_ins

    def run(code, status=0, on=cluster):
        env = {"PATH": f"{directory}:{os.environ['PATH']}", "USER": cluster.client.whoami()}
        done = on.rota("-ec", code, program=["sh"], env=env, status=status)
        assert status or not done.stderr
        return done.stdout + done.stderr

    return run
