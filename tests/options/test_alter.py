"""`alter` takes whatever the table lets it, by one path."""

import pytest

import rota
from rota.client.api import change_options
from rota.model.options.table import OPTIONS

WAIT_FOR_GATE = "until [ -e $0 ]; do sleep 0.02; done"


@pytest.mark.parametrize("option", [o for o in OPTIONS.values() if o.fixed], ids=lambda option: option.name)
def test_an_option_that_cannot_be_altered_is_refused_with_the_reason(option):
    with pytest.raises(rota.UsageError) as caught:
        change_options.of_job({option.name: "1"})
    assert caught.value.message == f"{option.flag} cannot be altered: {option.fixed}"


def test_none_gives_an_option_its_default_unless_it_may_be_a_name():
    asked = {
        "time": "none",
        "node": ("none",),
        "retries": "none",
        "cpus": None,
        "queue": "none",
        "name": "none",
    }
    assert change_options.of_job(asked).values() == {
        "time": None,
        "node": (),
        "retries": 0,
        "cpus": 1,
        "queue": "none",
        "name": "none",
    }


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"cpus": "none"}, "'none' is not a value for cpus"),
        ({"retries": 1.5}, "'1.5' is not a value for retries"),
        ({"rerun": "no"}, "neither True nor False"),
        ({"name": None}, "cannot be without a name"),
    ],
)
def test_a_wrong_value_is_refused(asked, words):
    with pytest.raises(rota.UsageError, match=words):
        change_options.of_job(asked)


def test_a_waiting_job_runs_as_it_was_altered(cluster):
    job = cluster.client.submit(["nice"], hold=True, name="before-alter").id
    cluster.rota("alter", job, "--name", "after-alter", "--nice", "19", "--no-rerun", "--per-host", "1")
    assert cluster.client.show("after-alter").options == {
        "name": "after-alter",
        "per_host": 1,
        "rerun": False,
        "nice": 19,
    }
    assert ["Nice", "19"] in map(str.split, cluster.rota("show", job).stdout.splitlines())
    cluster.client.wait(cluster.client.release(job))
    assert cluster.client.output("after-alter") == "19\n"
    assert cluster.client.ls(name="before-alter") == []


def test_a_refusal_changes_nothing(cluster):
    job = cluster.client.submit(["true"], hold=True)
    before = cluster.client.show(job).options
    assert "nice must be" in cluster.rota("alter", job.id, "--retries", "1", "--nice", "20", status=2).stderr
    assert "no node has" in cluster.rota("alter", job.id, "--nice", "1", "--cpus", "999", status=1).stderr
    assert "which tasks" in cluster.rota("alter", job.id, "--nice", "1", "--array", "1-2", status=2).stderr
    assert cluster.client.show(job).options == before
    cluster.client.cancel(job)


def test_a_task_that_already_runs_gets_the_retries_that_it_is_given(cluster, tmp_path):
    job = cluster.client.submit(["sh", "-c", f"{WAIT_FOR_GATE}; [ $ROTA_ATTEMPT = 2 ]", tmp_path / "gate"])
    cluster.until_started(job)
    with pytest.raises(rota.RefusedError, match="no waiting task"):
        cluster.client.alter(job, retries=1, nice=1)
    cluster.client.alter(job, retries=1)
    (tmp_path / "gate").touch()
    assert cluster.client.wait(job).state == "succeeded"


def test_a_retry_takes_every_edited_line_that_alter_could(cluster, tmp_path):
    script = tmp_path / "job.sh"
    script.write_text("#SBATCH -J first -o /dev/null\nfalse\n")
    job = cluster.client.run(script=script)
    script.write_text(
        f"#SBATCH -J second -o /dev/null\n#ROTA --nice 19\necho $SLURM_JOB_NAME $(nice) > {tmp_path}/out\n"
    )
    assert "keeps what" not in cluster.rota("retry", job.id).stderr
    assert cluster.client.wait(job).name == "second"
    assert (tmp_path / "out").read_text() == "second 19\n"
