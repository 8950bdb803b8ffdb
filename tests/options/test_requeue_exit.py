"""`--requeue-exit` and `--requeue-exit-hold`."""

import pytest

import rota
from rota.client.submit import drafts

from support.clusters import until


def policy(**options):
    return drafts.of_command(["true"], options).submission.policy


def test_codes_are_numbers_lists_or_ranges():
    assert (
        policy(requeue_exit="7, 1-3").again_on == policy(requeue_exit=[7, 3, 2, 1]).again_on == (1, 2, 3, 7)
    )
    assert policy(requeue_exit=99).again_on == 99
    assert policy(requeue_exit="none").again_on is policy(requeue_exit=[]).again_on is None


@pytest.mark.parametrize("codes", [0, "256", "-1", "5-3", "1-999", "often", 1.5, True])
def test_what_is_no_exit_code_of_a_failure_is_refused(codes):
    with pytest.raises(rota.UsageError, match="no exit code of a failure"):
        policy(requeue_exit=codes)


def test_a_code_cannot_both_requeue_and_hold():
    with pytest.raises(rota.UsageError, match="exit code 4 is in both"):
        policy(requeue_exit="1-9", requeue_exit_hold=4)


def test_a_task_is_requeued_or_held_by_its_code_and_fails_by_any_other(cluster):
    client = cluster.client
    job = client.submit(["sh", "-c", "exit $ROTA_ATTEMPT"], requeue_exit="1-2", requeue_exit_hold=[3, 9])
    until(lambda: client.show(job).state == "held")
    assert [attempt.exit_code for attempt in client.attempts(job)] == [1, 2, 3]
    cluster.rota("alter", job.id, "--requeue-exit", "4")
    assert client.wait(client.release(job)).state == "failed"
    assert [attempt.exit_code for attempt in client.attempts(job)] == [1, 2, 3, 4, 5]


def test_a_job_with_a_terminal_refuses_it(cluster):
    assert (
        "not requeued" in cluster.rota("run", "--pty", "--requeue-exit", "3", "--", "true", status=2).stderr
    )


def test_a_requeued_task_finds_its_checkpoint_though_only_its_result_is_collected(cluster, tmp_path):
    (work := tmp_path / "work").mkdir()
    code = (
        "if [ -e checkpoint ]; then cp checkpoint result; else echo $ROTA_ATTEMPT > checkpoint; exit 75; fi"
    )
    options = ["--snapshot", "--collect", "result", "--requeue-exit", "75", "--name", "resumed"]
    cluster.rota("run", *options, "--", "sh", "-c", f"[ $ROTA_ATTEMPT -le 2 ] || exit 1; {code}", cwd=work)
    assert (work / "result").read_text() == "1\n"
    assert "requeued after exit code 75" in next(cluster.client.attempts("resumed")).message


def test_a_running_task_that_will_be_requeued_can_be_altered_for_its_next_attempt(cluster, tmp_path):
    code = 'until [ -e $0 ]; do sleep 0.02; done; [ $ROTA_ATTEMPT = 2 ] || exit 75; echo "$ROTA_CPUS"'
    job = cluster.client.submit(["sh", "-c", code, tmp_path / "gate"], requeue_exit=75)
    cluster.until_started(job)
    cluster.client.alter(job, cpus=2)
    (tmp_path / "gate").touch()
    assert cluster.client.wait(job).state == "succeeded"
    assert cluster.client.output(job) == "2\n"
