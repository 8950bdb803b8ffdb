from rota.model.jobs import environment
from rota.model.jobs.task_spec import Command, TaskSpec

NODE = {"HOME": "/node", environment.SLOT_MARKER: "x"}


def task_environment(submitter, cpus=2, **overrides):
    work = TaskSpec(Command(("true",)), "/", environment.of_submitter(submitter), overrides)
    return environment.of_slot(work, 7, cpus, NODE)


def test_an_enclosing_job_leaves_nothing_behind():
    around = {"ROTA_TASK": "3", "ROTA_PARAM_x": "1", "SLURM_JOB_ID": "9", "SGE_TASK_ID": "1", "JOB_ID": "4"}
    kept = {"SLURM_CONF": "/etc/slurm.conf", "ROTA_HOME": "/h", "LANG": "C"}
    assert environment.of_submitter(around | kept) == kept


def test_slurms_variables_are_the_users_own_outside_a_job():
    assert environment.of_submitter({"SLURM_CPU_BIND": "none"}) == {"SLURM_CPU_BIND": "none"}


def test_a_token_for_slurm_reaches_a_task_only_if_it_is_named():
    assert "SLURM_JWT" not in task_environment({"SLURM_JWT": "secret"})
    assert task_environment({}, SLURM_JWT="secret")["SLURM_JWT"] == "secret"


def test_job_id_is_the_users_own_outside_grid_engine():
    assert environment.of_submitter({"JOB_ID": "mine"}) == {"JOB_ID": "mine"}


def test_a_nested_job_gets_thread_counts_for_its_own_request():
    assert task_environment(task_environment({}, cpus=8), cpus=1)["MKL_NUM_THREADS"] == "1"


def test_the_users_omp_count_is_not_undercut_by_a_more_specific_one():
    chosen = task_environment({"OMP_NUM_THREADS": "5"})
    assert chosen["OMP_NUM_THREADS"] == "5"
    assert "OPENBLAS_NUM_THREADS" not in chosen


def test_the_node_wins_over_the_submitter_but_not_over_an_explicit_value():
    assert task_environment({"HOME": "/laptop"})["HOME"] == "/node"
    assert task_environment({}, HOME="/mine")["HOME"] == "/mine"
