import contextlib
import os
import signal
import subprocess
import sys

import psutil

from rota.ssh.host_selection import choose_and_install
from rota.ssh.probing import probe, ticks_of_others

from support.clusters import until

ANY = {"max_hosts": None, "max_load": None, "min_free_memory_bytes": None}


@contextlib.contextmanager
def busy(lab, host, *variables):
    code = "while [ ! -e stop ]; do :; done; rm stop"
    with subprocess.Popen([*lab.enter(host), *variables, "sh", "-c", code]):
        try:
            until(lambda: f"sh -c {code}" in lab.processes(host))
            yield
        finally:
            lab.on(host, "touch stop")


def test_a_host_without_python_is_probed(lab, logins):
    lab.hide_python("h1")
    try:
        facts = probe(logins, "h1")
    finally:
        lab.restore_python("h1")
    assert facts.site.machine == "h1/" + lab.on("h1", "cat /etc/machine-id").strip()
    assert (facts.system, facts.architecture, facts.python) == ("Linux", os.uname().machine, None)
    assert facts.cpus == len(os.sched_getaffinity(0))
    assert 0 < facts.free_memory_bytes <= psutil.virtual_memory().total


def test_the_owners_programs_are_load_and_rotas_tasks_are_not(lab, logins):
    with busy(lab, "h1"), busy(lab, "h2", "ROTA_SLOT=1"):
        until(lambda: probe(logins, "h1").load > 0.1)
        assert probe(logins, "h2").load < 0.1


def test_the_load_average_serves_where_processes_are_hidden(lab, logins):
    lab.as_root(
        "h3",
        """mount -o remount,hidepid=2 /proc
        echo '7.25 1 1 1/1 1' > /run/average; mount --bind /run/average /proc/loadavg""",
    )
    try:
        assert probe(logins, "h3").load == 7.25
    finally:
        lab.as_root("h3", "umount /proc/loadavg; mount -o remount,hidepid=0 /proc")


def test_a_process_that_ends_counts_only_for_its_last_moments():
    before = {1: (0, 5), 2: (1, 9_000), 3: (1, 100), 4: (3, 700)}
    after = {1: (0, 5 + 9_010), 3: (1, 100 + 730), 5: (3, 20), 6: (1, 4)}
    assert ticks_of_others(before, after, ours={3}) == 10 + 4


def test_the_least_loaded_hosts_are_taken_and_the_rest_logged_out(lab, logins, sockets):
    with busy(lab, "h1"):
        until(
            lambda: list(choose_and_install(logins, lab.hosts, **ANY | {"max_hosts": 2})[1]) == ["h2", "h3"]
        )
        assert len(list(sockets.glob("*.ssh"))) == 2
        until(
            lambda: (
                "is above 0.05" in choose_and_install(logins, ["h1"], **ANY | {"max_load": 0.05})[0][0].why
            )
        )


def test_every_host_passed_over_has_a_reason(lab, logins):
    lab.on("h1", "chmod u-w .")
    choices, installed = choose_and_install(logins, ["stranger@h3", "h1", "h2"], **ANY | {"max_hosts": 1})
    assert list(installed) == ["h2"]
    assert [choice.used for choice in choices] == [False, False, True]
    assert "Permission denied" in choices[0].why
    assert "cannot copy the agent" in choices[1].why
    assert "free" in choices[2].why
    assert (
        "below 1P" in choose_and_install(logins, ["h2"], **ANY | {"min_free_memory_bytes": 2**50})[0][0].why
    )
    assert "a task needs 9,999" in choose_and_install(logins, ["h2"], **ANY, min_cpus=9_999)[0][0].why


def test_ctrl_c_does_not_wait_for_a_host_that_hangs(lab, logins, sockets):
    lab.on("h1", "echo 'cat gate' > .bashrc; mkfifo gate")
    code = f"""import pathlib, rota.ssh.logins as l, rota.ssh.host_selection as f
f.choose_and_install(l.Logins(pathlib.Path("{sockets}"), interactive=False), ["h1"], **{ANY})"""
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL) as client:
        until(lambda: "cat gate" in lab.processes("h1"))
        children = psutil.Process(client.pid).children()
        client.send_signal(signal.SIGINT)
        assert client.wait(30) == -signal.SIGINT
    assert children
    assert not any(child.is_running() for child in children)
    lab.on("h1", ": > gate; rm gate")
