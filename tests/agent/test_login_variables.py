from msgspec.structs import replace

from rota.agent.login_variables import added_to
from rota.model.jobs.job import Resources
from rota.model.jobs.task_spec import Command, Packages, TaskSpec
from rota.wire.slots import Open

OF_LOGIN = {"PATH": "/tools:/bin", "DATA": "/theirs", "R_HOME": "/r", "PYTHONPATH": "/modules"}
SPEC = TaskSpec(Command(("true",)), "/", {"PATH": "/venv:/bin", "DATA": "/mine"})


def env_of(spec):
    return added_to(Open(1, 1, "job", "me", Resources(), spec, False, 0, 0), OF_LOGIN).spec.env


def test_the_submitters_variables_come_first_and_search_paths_are_extended():
    assert env_of(SPEC) == OF_LOGIN | {"PATH": "/venv:/bin:/tools", "DATA": "/mine"}


def test_a_job_with_its_own_python_or_image_is_not_given_the_hosts():
    assert "PYTHONPATH" not in env_of(replace(SPEC, packages=Packages("3.11", ("numpy",))))
    assert env_of(replace(SPEC, container="docker://r-base")) == SPEC.env
