import os

import pytest

from rota.compat.shims import installation


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    return installation.write(tmp_path_factory.mktemp("shims"), slurm=True, gridengine=True)[0].parent


@pytest.fixture
def sh(cluster, stand_ins):
    """Runs shell code with the stand-ins on PATH. Unless it is to fail, it may say nothing on stderr."""

    def run(code, status=0, on=cluster):
        env = {"PATH": f"{stand_ins}:{os.environ['PATH']}", "USER": cluster.client.whoami()}
        done = on.rota("-ec", code, program=["sh"], env=env, status=status)
        assert status or not done.stderr
        return done.stdout + done.stderr

    return run
