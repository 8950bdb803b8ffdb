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
