import os
import select
import shutil
import signal
import termios

import psutil
import pytest

from support import unix_accounts
from support.clusters import commands_below, gate, lines, parent_runner, pids, until
from support.pseudo_terminal import Terminal

DETACH = "\x1d"


def latest(cluster):
    return cluster.client.ls(limit=1)[0]


def test_a_shell_has_the_windows_size_and_modes_and_gives_its_exit_code(cluster):
    def erase_with_ctrl_h(descriptor):
        modes = termios.tcgetattr(descriptor)
        modes[6][termios.VERASE] = b"\x08"
        termios.tcsetattr(descriptor, termios.TCSANOW, modes)

    with Terminal(cluster, "shell", size=(31, 97), before=erase_with_ctrl_h) as terminal:
        terminal.shows("ready>").type("stty size; stty -a | grep -o ' erase = ..'; echo job=$ROTA_JOB\n")
        terminal.shows("31 97").shows(" erase = ^H").shows(f"job={latest(cluster).id}")
        terminal.resize(40, 120)
        terminal.type("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.02; done; echo re$((1+1))sized\n")
        terminal.shows("re2sized").type("exit 7\n")
        assert terminal.exit_status() == 7
        assert terminal.modes == terminal.modes_before


def test_ctrl_c_and_job_control_reach_the_program_and_leave_the_job_running(cluster):
    with Terminal(cluster, "run", "--pty", "--", "bash", "--norc") as terminal:
        terminal.shows("ready>").type("sh -c 'echo $$ > pid; exec sleep 100'\n")
        [pid] = pids(cluster.cwd / "pid")
        terminal.type("\x1a").shows("Stopped").type("fg\n")
        until(lambda: psutil.Process(pid).status() != psutil.STATUS_STOPPED)
        terminal.type("\x03")
        until(lambda: not psutil.pid_exists(pid))
        terminal.type("echo status=$?; exit\n").shows("status=130")
        assert terminal.exit_status() == 0


def test_a_waiting_shell_says_why_and_ctrl_c_cancels_it(cluster):
    cluster.shell(gate(), cpus=2)
    with Terminal(cluster, "shell") as terminal:
        terminal.shows("has not started: needs 1 CPU").type("\x03")
        assert terminal.exit_status() == 130
        assert latest(cluster).state == "cancelled"


def test_a_detached_job_goes_on_and_attaching_replays_what_it_wrote(cluster):
    with Terminal(cluster, "shell", "--name", "kept") as terminal:
        terminal.shows("ready>").type(f"kept=41; {gate()}; echo while$((0+1))away; touch said\n")
        terminal.shows("touch said").type(DETACH).shows("rota attach")
        assert (terminal.exit_status(), terminal.modes) == (0, terminal.modes_before)
    (cluster.cwd / "gate").touch()
    until((cluster.cwd / "said").exists)
    with Terminal(cluster, "attach", "kept") as first:
        first.shows("while1away")
        with Terminal(cluster, "attach", "kept") as second:
            first.shows("another terminal has attached")
            second.shows("while1away").type("exit $((kept + 1))\n")
            assert (first.exit_status(), second.exit_status()) == (0, 42)
    assert "has finished" in cluster.rota("attach", "kept", status=1).stderr


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
def test_the_local_terminal_is_restored_however_the_client_ends(cluster, how):
    code = r"printf '\033[?1049h\033[?25l'; echo inside; sleep 100"
    with Terminal(cluster, "run", "--pty", "--", "sh", "-c", code) as terminal:
        terminal.shows("inside")
        assert terminal.modes != terminal.modes_before
        terminal.process.send_signal(how)
        until(lambda: terminal.modes == terminal.modes_before)
        until(lambda: terminal.read() or (b"\x1b[?1049l" in terminal.raw and b"\x1b[?25h" in terminal.raw))
    assert latest(cluster).state == "running"


@pytest.mark.skipif(not shutil.which("vi"), reason="needs vi")
@pytest.mark.slow
def test_an_editor_survives_a_killed_client_and_a_server_restart(fresh):
    fresh.serve()
    with Terminal(fresh, "shell") as terminal:
        terminal.shows("ready>").type("vi -n -u NONE notes.txt\n").shows("~\n~")
        terminal.type("ibefore the kill\n").shows("before the kill")
    with Terminal(fresh, "attach", "shell") as terminal:
        terminal.shows("before the kill\n\n~")
        fresh.kill("server")
        terminal.type("during the break\n")
        fresh.start_server()
        terminal.shows("during the break")
        fresh.kill("agent")
        fresh.start_agent()
        terminal.type("after\x1b:wq\n").shows("written").shows("ready>").type("exit\n")
        assert terminal.exit_status() == 0
    assert lines(fresh.cwd / "notes.txt") == ["before the kill", "during the break", "after"]
    assert fresh.causes("shell") == ["success"]


@pytest.mark.slow
def test_a_slow_reader_holds_the_program_back_and_loses_nothing(fresh):
    cluster = fresh.serve()  # whose server has memory of its own
    code = "echo $$ > pid; head -c 30000000 /dev/zero | tr '\\0' x; touch done"
    with Terminal(cluster, "run", "--pty", "--", "sh", "-c", f"read _; {code}") as terminal:
        terminal.shows("detaches").type("\n")
        [pid] = pids(cluster.cwd / "pid")
        processes = [terminal.process.pid, cluster.pid("server"), cluster.pid("agent"), parent_runner(pid)]
        writer = until(lambda: [p for p, argv in commands_below(pid).items() if argv[0] == "tr"])[0]
        before, written = [psutil.Process(each).memory_info().rss for each in processes], []
        until(lambda: written.append(writer.io_counters().write_chars) or written[-50:] == written[-1:] * 50)
        assert written[-1] < 2_000_000
        for each, was in zip(processes, before, strict=True):
            assert psutil.Process(each).memory_info().rss - was < 8 << 20
        count = 0
        while terminal.process.poll() is None or select.select([terminal.near], [], [], 0)[0]:
            if select.select([terminal.near], [], [], 0.05)[0]:
                count += os.read(terminal.near, 1 << 16).count(b"x")
        assert (count, terminal.process.returncode) == (30_000_000, 0)


def test_a_queue_may_limit_how_long_a_job_stays_detached(fresh):
    fresh.serve().rota("queues", "set", "default", "--max-detached", "1s")
    with Terminal(fresh, "shell") as terminal:
        terminal.shows("ready>").type("sleep 2; echo still$((1+1))here\n").shows("still2here").type(DETACH)
        assert terminal.exit_status() == 0
    job = fresh.client.wait("shell", timeout=60)
    assert (job.state, job.message) == ("cancelled", "it was detached for 1s, the most that its queue allows")


def test_a_job_without_a_terminal_or_a_wrong_key_is_refused(cluster):
    job = cluster.shell(gate())
    assert "has no terminal" in cluster.rota("attach", job, status=1).stderr
    assert "no key to detach with" in cluster.rota("shell", "--detach-key", "q", status=2).stderr
    assert "one task" in cluster.rota("run", "--pty", "--array", "1-2", "--", "sh", status=2).stderr
    assert latest(cluster).id == job


def test_a_pty_job_takes_piped_input(cluster):
    assert "isatty" in cluster.rota("run", "--pty", "--", "sh", input="[ -t 0 ] && echo is''atty\n").stdout


def test_a_shell_under_a_root_agent_is_its_owners_and_nobody_else_may_attach(need, fresh):
    need(unix_accounts)
    with unix_accounts.Accounts() as accounts:
        fresh.home, fresh.cwd = accounts.directory / "cluster", accounts.directory
        fresh.client = type(fresh.client)(fresh.home)
        fresh.spawn("server", program=accounts.rota())
        until(lambda: fresh.pid("server"))
        fresh.spawn("agent", "--name", "n", program=accounts.rota())
        until(lambda: fresh.node_state("n") == "up")
        for name in ("ada", "bob"):
            fresh.client.add_user(name)
        with Terminal(fresh, "shell", program=accounts.rota("ada")) as terminal:
            terminal.shows("ready>").type("echo $(id -un) has $(stat -c %U $(tty))\n").shows("ada has ada")
            for other in ("bob", "root"):
                assert (
                    "only its owner" in fresh.rota("attach", 1, program=accounts.rota(other), status=1).stderr
                )
            assert terminal.type("exit 3\n").exit_status() == 3
        fresh.client.down(cancel=True)
