import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys

import psutil
import pytest

import rota

from support.clusters import ROTA, alive, gate, lines, pids, until


def test_run_passes_on_both_streams_and_the_exit_code(cluster):
    done = cluster.rota("run", "--", "sh", "-c", r"printf 'a\377'; echo b >&2; exit 3", status=3, text=False)
    assert done.stdout == b"a\xff"
    assert re.fullmatch(rb"b\nrota: job \d+ failed: exit code 3: b\n", done.stderr)


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        (["no-such-program"], 127, "no-such-program: command not found"),
        (["/etc/passwd"], 126, "Permission denied"),
        (["sh", "-c", "kill -SEGV $$"], 139, "signal 11 (SIGSEGV)"),
        (["sh", "-c", "kill 0"], 143, "signal 15 (SIGTERM)"),
    ],
)
def test_run_names_the_cause_of_a_failure(cluster, command, status, cause):
    assert cause in cluster.rota("run", "--", *command, status=status).stderr


def test_an_array_runs_each_number_once(cluster):
    done = cluster.rota("run", "--array", "0-300:3,1000", "--", "sh", "-c", "echo $(( {} + ROTA_TASK ))")
    assert sorted(map(int, done.stdout.split())) == [*range(0, 601, 6), 2000]
    assert done.stderr == ""


def test_values_reach_the_task_as_typed_and_never_through_a_shell(cluster):
    values = ["a b", "$(touch pwned); `x`", "{}", "'\"", "-n", "007", "é*"]
    done = cluster.rota(
        "run", "--each", "-", "--", "printf", "%s|%s|%s\n", "<{}>", "${x}", "{y}", input="\n".join(values)
    )
    assert sorted(done.stdout.splitlines()) == sorted(f"<{value}>|${{x}}|{{y}}" for value in values)


def test_params_fill_arguments_and_variables(cluster):
    (cluster.cwd / "grid.csv").write_text("\ufeff Rate ;my label\r\n0,10;{rate}\r\n;\r\n1e-3;x y\r\n")
    code = 'echo "$1|$ROTA_PARAM_my_label|{}"'
    done = cluster.rota("run", "--params", "grid.csv", "--", "sh", "-c", code, "sh", "{rate}|{my label}")
    assert sorted(done.stdout.splitlines()) == ["0,10|{rate}|{rate}|1", "1e-3|x y|x y|2"]


def test_lines_of_different_tasks_stay_apart(cluster):
    code = f"printf a{{}}; touch {{}}; {gate('1')}; {gate('2')}; sleep 0.1; printf 'b{{}}\\nc{{}}'"
    done = cluster.rota("run", "--tag", "--array", "1-2", "--", "sh", "-c", code)
    assert sorted(done.stdout.splitlines()) == ["1\ta1b1", "1\tc1", "2\ta2b2", "2\tc2"]


def test_failures_are_grouped_by_cause(cluster):
    code = "case {} in 3) kill -9 $$;; 1?) exit 4;; esac"
    said = cluster.rota("run", "--array", "1-20", "--", "sh", "-c", code, status=1).stderr
    assert "9 succeeded, 11 failed" in said
    assert re.search(r"10 failed +exit code 4\s+tasks 10, 11,", said)
    assert re.search(r"1 failed +signal 9 \(SIGKILL\)\s+task 3\n", said)


def test_a_task_gets_the_submitters_directory_and_environment_and_the_nodes_facts(cluster):
    code = "import json, os; print(json.dumps([os.getcwd(), os.nice(0), os.umask(0), dict(os.environ)]))"
    env = {"MINE": "1", "ROTA_PARAM_old": "x", "SLURM_JOB_ID": "5", "MKL_NUM_THREADS": "7", "TMPDIR": "/gone"}
    options = ["--cpus", "2", "--nice", "19", "--env", "EXTRA=a=b"]
    done = cluster.rota("run", *options, "--", sys.executable, "-c", code, env=env, umask=0o027)
    cwd, nice, umask, seen = json.loads(done.stdout)
    assert (cwd, nice, umask) == (str(cluster.cwd), 19, 0o027)
    wanted = {"MINE": "1", "EXTRA": "a=b", "ROTA_CPUS": "2", "ROTA_TASK": "1", "ROTA_ATTEMPT": "1"}
    wanted |= {
        "OMP_NUM_THREADS": "2",
        "OPENBLAS_NUM_THREADS": "2",
        "MKL_NUM_THREADS": "7",
        "CUDA_VISIBLE_DEVICES": "",
    }
    assert wanted.items() <= seen.items()
    assert seen["ROTA_NODE"] == cluster.client.nodes()[0].name
    assert not {"ROTA_PARAM_old", "SLURM_JOB_ID"} & seen.keys()
    assert seen["TMPDIR"] != "/gone"
    assert not os.path.exists(seen["TMPDIR"])


def test_a_variable_that_is_not_utf8_is_left_out_with_a_note(cluster):
    assert "'ODD' is not valid UTF-8" in cluster.rota("run", "--", "true", env={"ODD": "\udcff"}).stderr


def test_a_task_can_submit_to_its_own_cluster(cluster):
    assert (
        cluster.rota("run", "--", *ROTA, "run", "--array", "5", "--", "printenv", "ROTA_TASK").stdout == "5\n"
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("copied.sh", '#!/bin/sh\necho "old $1"\n'),  # names that no other job on the shared cluster has
        ("copied", 'echo "old $1"\n'),
        ("windows.sh", '\ufeff#!/bin/sh\r\necho "old $1"\r\n'),
        ("copied.py", "import sys, beside\nprint(beside.WORD, sys.argv[1])\n"),
    ],
)
def test_a_script_is_copied_at_submit(cluster, name, text):
    (cluster.cwd / "beside.py").write_text("WORD = 'old'")
    (cluster.cwd / name).write_text(text)
    job = cluster.rota("submit", "--hold", name, "--cpus").stdout
    assert re.fullmatch(r"\d+\n", job)
    (cluster.cwd / name).unlink()
    cluster.rota("release", name)
    cluster.rota("wait", job)
    assert cluster.rota("logs", job).stdout == "old --cpus\n"


def test_a_script_may_come_on_standard_input(cluster):
    job = cluster.rota("submit", input="echo piped").stdout
    assert cluster.rota("logs", "-f", job).stdout == "piped\n"


def test_stdin_feeds_every_task_and_is_otherwise_empty(cluster):
    (cluster.cwd / "input").write_bytes(bytes(3_000_000))
    assert (
        cluster.rota("run", "--array", "1-3", "--stdin", "input", "--", "wc", "-c").stdout == "3000000\n" * 3
    )
    assert cluster.rota("run", "--array", "1-2", "--", "wc", "-c", input="unseen").stdout == "0\n0\n"


def test_output_patterns(cluster):
    (cluster.cwd / "out").mkdir()
    (cluster.cwd / "out/1.txt").write_text("stale")
    options = ["--name", "p", "--array", "1-2", "--stdout", "out/{task}.txt", "--stderr", "new/{name}.err"]
    assert cluster.rota("run", *options, "--", "sh", "-c", "echo {}; echo e{} >&2").stdout == ""
    assert [(cluster.cwd / f"out/{n}.txt").read_text() for n in (1, 2)] == ["1\n", "2\n"]
    assert sorted(lines(cluster.cwd / "new/p.err")) == ["e1", "e2"]
    said = cluster.rota("run", "--stdout", "out/1.txt/x", "--", "true", status=1).stderr
    assert "could not start" in said and "out/1.txt" in said


def test_tasks_that_share_a_file_through_a_column_named_task_all_append(cluster):
    (cluster.cwd / "grid.csv").write_text("task,seed\nmnist,1\nname,2\nmnist,3\n")
    cluster.rota("run", "--params", "grid.csv", "--stdout", "{task}.txt", "--", "printenv", "ROTA_PARAM_seed")
    assert sorted(lines(cluster.cwd / "mnist.txt")) == ["1", "3"]


def test_odd_output_targets_neither_hang_nor_vanish(cluster):
    os.mkfifo(cluster.cwd / "fifo")
    assert "could not start" in cluster.rota("run", "--stdout", "fifo", "--", "echo", status=1).stderr
    assert cluster.rota("run", "--stdout", "/dev/stderr", "--", "echo", "x").stderr == "x\n"
    assert cluster.rota("-c", '"$@" >&- <&-', "sh", *ROTA, "run", "--", "echo", program=["sh"]).stderr == ""


def test_a_padded_array_counts_as_typed(fresh):
    assert fresh.rota("run", "--dry-run", "--array", "009-010", "--", "a{}").stdout == "a009\na010\n"


def test_dry_run_needs_no_cluster(fresh):
    options = [
        "--dry-run",
        "--array",
        "1-10000000",
        "--mem",
        "8G",
        "--time",
        "1h",
        "--after",
        "x",
        "--",
        "echo",
        "{} !",
    ]
    assert fresh.rota("run", *options).stdout.splitlines()[:2] == ["echo '1 !'", "echo '2 !'"]
    shown = fresh.json("submit", *options)
    assert (shown["name"], shown["tasks"]) == ("echo", {"total": 10_000_000})
    assert shown["request"] == {
        "cpus": 1,
        "memory_bytes": 8 << 30,
        "gpus": None,
        "time_s": 3600,
        "gpu_memory_bytes": None,
        "nodes": None,
        "preemptible": False,
        "disk_bytes": None,
    }
    assert not fresh.home.exists()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("run", "no command"),
        ("submit", "no script on standard input"),
        ("submit missing.sh", "no script missing.sh"),
        ("submit .", "Is a directory"),
        ("run --mem 4 -- true", "ambiguous"),
        ("run --time soon -- true", "not a duration"),
        ("run --cpus 0 -- true", "cpus must be"),
        ("run --retries -1 -- true", "retries must be"),
        ("run --nice -5 -- true", "nice must be"),
        ("run --max-running 0 -- true", "max-running must be"),
        ("run --name 12 -- true", "taken for a job id"),
        ("run --env NO_SUCH_VARIABLE -- true", "gives no value"),
        ("run --env =x -- true", "cannot be the name"),
        ("run --after 1:maybe -- true", "no way for a job to end"),
        ("run --array 1 --each grid.csv -- true", "neither --array"),
        ("run --each - -- echo {}", "no rows"),
        ("run --params grid.csv -- echo {sead}", "did you mean {seed}"),
        ("run --stdout {tsak}.out -- true", "did you mean {task}"),
        ("run --stdout logs/ -- true", "names no file"),
        ("run --max-load 1 -- true", "chooses among --hosts"),
        ("run --hosts ws[1- -- true", "ws[1-"),
        ("run --hosts h1 --label x -- true", "does not go with --hosts"),
        ("run --collect ../x -- true", "leads outside"),
        ("run --send missing -- true", "no missing to send"),
        ("run --label =x -- true", "not a label"),
        ("run --stdin missing -- true", "cannot read missing"),
        ("run -- echo \udcff", "not valid UTF-8"),
        ("submit --each -", "standard input cannot hold both"),
    ],
    ids=ascii,
)
def test_wrong_usage_names_its_cause_and_starts_nothing(fresh, args, cause):
    (fresh.cwd / "grid.csv").write_text("seed\n1\n")
    done = fresh.rota(*args.split(), status=2)
    assert cause in done.stderr
    assert done.stdout == ""
    assert not fresh.home.exists()


def test_a_request_that_no_node_can_meet_is_refused_even_on_a_cold_start(fresh):
    said = fresh.rota("submit", "--mem", "2PB", "--", "true", status=1).stderr
    assert re.search(r"no node has 2P of memory: the largest, \S+, has [\d.]+[MGT] of memory", said)
    assert fresh.client.ls() == []


def on_terminal(cluster, *args):
    leader, follower = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), follower)
    process = cluster.spawn(*args, program=["setsid", "--ctty", *ROTA], env={"TERM": "xterm"}, **streams)
    os.close(follower)
    return process, leader


def read_until(terminal, pattern):
    seen = b""
    with contextlib.suppress(OSError):
        while not re.search(pattern, seen):
            seen += os.read(terminal, 65536)
    assert re.search(pattern, seen), seen


def test_a_terminal_shows_progress_with_an_estimate_and_closing_it_leaves_the_job(cluster):
    code = f"if [ {{}} -lt 5 ]; then sleep 0.4; else {gate()}; fi"
    process, terminal = on_terminal(cluster, "run", "--name", "hup", "--array", "1-8", "--", "sh", "-c", code)
    read_until(terminal, rb"4/8, 2 running, about \d+s left")
    os.close(terminal)
    assert process.wait() != 0
    (cluster.cwd / "gate").touch()
    assert cluster.client.wait("hup").state == "succeeded"


def interrupt(process):
    os.killpg(process.pid, signal.SIGINT)
    said = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert "Traceback" not in said
    return said


def foreground(cluster, *args):
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    return cluster.spawn(*args, start_new_session=True, **pipes)


def test_ctrl_c_cancels_a_run_without_waiting_and_the_cluster_it_started_lives(fresh):
    fresh.configure(kill_grace="1h")
    process = foreground(fresh, "run", "--", "sh", "-c", f"trap '' TERM; echo $$ >> pids; {gate()}")
    [task], server = pids(fresh.cwd / "pids"), fresh.pid("server")
    assert "cancelled job 1 (0 of 1 task done, 1 being stopped)" in interrupt(process)
    assert alive(task)
    (fresh.cwd / "gate").touch()
    assert fresh.client.wait(1).state == "cancelled"
    assert fresh.pid("server") == server


@pytest.mark.parametrize("command", [["wait"], ["logs", "-f"]])
def test_ctrl_c_while_watching_cancels_nothing_and_says_so(cluster, command):
    job = cluster.shell(gate())
    process = foreground(cluster, *command, job)
    until(lambda: connected(process))
    assert f"job {job} still runs" in interrupt(process)
    assert not cluster.client.show(job).state.finished


def connected(process):
    """A client's socket has no name. One that the process still has from the fork server does."""
    return any(not each.laddr for each in psutil.Process(process.pid).net_connections("unix"))


def test_ctrl_c_during_a_submit_to_a_stuck_server_says_what_is_unknown(fresh):
    fresh.serve().server.send_signal(signal.SIGSTOP)
    process = foreground(fresh, "submit", "--", "true")
    until(lambda: connected(process))
    assert "`rota ls` shows whether the job was submitted" in interrupt(process)


def test_a_closed_pipe_ends_run_quietly(cluster):
    process = foreground(cluster, "run", "--", "sh", "-c", "while :; do echo y; sleep 0.01; done")
    process.stdout.readline()
    process.stdout.close()
    assert re.fullmatch(r"rota: the output was closed; job \d+ goes on.*\n", process.stderr.read())


def test_many_separate_jobs_are_submitted_together_or_not_at_all(cluster):
    commands = [["echo", str(number)] for number in range(250)]
    with pytest.raises(rota.UsageError, match="a list of arguments"):
        cluster.client.submit_many([*commands, "echo wrong"], hold=True)
    assert not cluster.client.ls(unfinished=True)
    jobs = cluster.client.submit_many([*commands, ["true"]], cwd=cluster.cwd, hold=True)
    assert ([job.id - jobs[0].id for job in jobs], jobs[-1].name) == (list(range(251)), "true")
    assert "only the newest 200" in cluster.rota("ls").stderr and len(cluster.json("ls")) >= 251
    assert cluster.client.output(cluster.client.wait(cluster.client.release(jobs[230]))) == "230\n"
