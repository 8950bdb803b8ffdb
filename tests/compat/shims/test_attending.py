"""The job of `srun`, `salloc` or `qrsh` holds no node for nobody."""

import os
import signal

import pytest

from support.clusters import gate, until
from support.pseudo_terminal import Terminal


def named(cluster, name):
    return until(lambda: [job for job in cluster.client.ls(unfinished=True) if job.name == name])[0]


def until_cancelled(cluster, job):
    until(lambda: cluster.client.show(job).state == "cancelled")


@pytest.mark.parametrize(
    ("command", "ending", "is_held"),
    [("srun", signal.SIGKILL, True), ("srun", signal.SIGTERM, False), ("salloc", signal.SIGHUP, True)],
)
def test_a_killed_command_takes_its_job_along(cluster, stand_ins, command, ending, is_held):
    words = ["-J", "killed", *["-H"] * is_held, "sh", "-c", gate()]
    process = cluster.spawn(*words, program=[stand_ins / command], start_new_session=True)
    job = named(cluster, "killed")
    if not is_held:
        cluster.until_started(job)
    os.killpg(process.pid, ending)
    assert process.wait() == -ending
    until_cancelled(cluster, job)


def test_a_job_whose_output_nobody_reads_is_cancelled(cluster, sh):
    assert sh("srun -J unread sh -c 'while echo y; do sleep 0.05; done' | head -1") == "y\n"
    until_cancelled(cluster, "unread")


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_shell_ends_with_its_command(cluster, stand_ins, ending):
    with Terminal(cluster, "-J", "ended", program=[stand_ins / "salloc"]) as terminal:
        terminal.shows("detaches")
        job = named(cluster, "ended")
        terminal.process.send_signal(ending)
        terminal.exit_status()
        assert "still runs" not in terminal.text
    until_cancelled(cluster, job)


def test_a_shell_that_was_left_on_purpose_goes_on(cluster, stand_ins):
    with Terminal(cluster, "-J", "left", program=[stand_ins / "salloc"]) as terminal:
        terminal.shows("detaches").type("\x1d")
        assert terminal.exit_status() == 0
    with Terminal(cluster, "attach", "left") as terminal:
        terminal.shows("detaches").type("exit 4\n")
        assert terminal.exit_status() == 4


def test_a_closed_terminal_is_not_taken_for_detaching(cluster, stand_ins):
    """Its keys end before the login shell passes SIGHUP on."""
    with Terminal(cluster, f"trap '' HUP; {stand_ins}/salloc -J closed", program=["sh", "-c"]) as terminal:
        terminal.shows("detaches")
        job = named(cluster, "closed")
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), terminal.near)
        until_cancelled(cluster, job)


def test_srun_says_at_a_terminal_why_it_waits(cluster, stand_ins):
    with Terminal(cluster, "-H", "-J", "told", "echo", "ran", program=[stand_ins / "srun"]) as terminal:
        terminal.shows("queued and waiting for resources").shows("held")
        cluster.client.release(named(cluster, "told"))
        terminal.shows("ran")
        assert terminal.exit_status() == 0
