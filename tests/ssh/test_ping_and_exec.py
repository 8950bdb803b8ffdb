import json

from click.testing import CliRunner

from rota.cli.cluster.ssh_hosts import exec_, ping

from support.clusters import until


def invoke(command, *args, status=0):
    result = CliRunner().invoke(command, args, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def test_ping_groups_hosts_and_leaves_no_login(lab):
    assert invoke(ping, "h[1-3]") == "h[1-3] (3): ok\n"
    ok, failed = invoke(ping, "--hosts", "h[1-3],stranger@h1", "--exclude", "h2", status=1).splitlines()
    assert ok == "h[1,3] (2): ok"
    assert failed.startswith("stranger@h1: unreachable: ")
    assert "Permission denied" in failed
    until(lambda: not any(map(lab.processes, lab.hosts)))


def test_exec_groups_identical_output(lab):
    output = invoke(exec_, "--hosts", "h[1-3]", "--", "echo same; test $(uname -n) != h2", status=1)
    assert output == "h[1,3] (2): ok\n  same\nh2: exit code 1\n  same\n"


def test_exit_code_255_is_told_from_an_unreachable_host(lab):
    groups = json.loads(invoke(exec_, "--hosts", "h1,stranger@h2", "--json", "--", "exit 255", status=1))
    assert [(group["hosts"], group["state"], group["exit_code"]) for group in groups] == [
        (["h1"], "failed", 255),
        (["stranger@h2"], "unreachable", None),
    ]


def test_arguments_stay_text_and_output_cannot_drive_the_terminal(lab):
    output = invoke(exec_, "--hosts", "h1", "--", "printf", r"%s\033[2J", "$HOME; a b")
    assert output == "h1: ok\n  $HOME; a b\\x1b[2J\n"


def test_a_command_that_overruns_is_stopped(lab):
    output = invoke(exec_, "--hosts", "h1", "--timeout", "500ms", "--", "sleep", "600", status=1)
    assert output == "h1: timed out: still running after 500ms\n"
    until(lambda: not lab.processes("h1"))


def test_a_host_keeps_no_process_of_an_earlier_test(lab):
    lab.on("h1", "setsid sleep 600 < /dev/null > /dev/null 2>&1 &")
    until(lambda: "sleep 600" in lab.processes("h1"))
    lab.clean()
    until(lambda: not lab.processes("h1"))
