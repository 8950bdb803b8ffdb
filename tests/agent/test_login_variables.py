from msgspec.structs import replace

from rota.agent.slots.machine_setup import MachineSetup
from rota.model.jobs.task_spec import Command, Packages, TaskSpec

OF_LOGIN = {"PATH": "/tools:/bin", "DATA": "/theirs", "R_HOME": "/r", "PYTHONPATH": "/modules"}
SPEC = TaskSpec(Command(("true",)), "/", {"PATH": "/venv:/bin", "DATA": "/mine"})


def env_of(spec):
    return MachineSetup(of_login=OF_LOGIN).applied(spec).env


def test_the_submitters_variables_come_first_and_search_paths_are_extended():
    assert env_of(SPEC) == OF_LOGIN | {"PATH": "/venv:/bin:/tools", "DATA": "/mine"}


def test_a_job_with_its_own_python_or_image_is_not_given_the_hosts():
    assert "PYTHONPATH" not in env_of(replace(SPEC, packages=Packages("3.11", ("numpy",))))
    assert env_of(replace(SPEC, container="docker://r-base")) == SPEC.env
