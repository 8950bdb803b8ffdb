import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import msgspec
import pytest

import rota
from rota.client.transport import connection
from rota.host import locks, this_node
from rota.host.home import Home, private_directory

from support.clusters import ROTA, Cluster, alive, gate, lines, pids, until


def rewrite_holder(lock, **changes):
    lock.write_bytes(msgspec.json.encode(msgspec.structs.replace(locks.last_holder(lock), **changes)))


def test_ten_commands_at_once_start_one_cluster(fresh):
    runs = [fresh.spawn("run", "--", "printenv", "ROTA_JOB", stdout=subprocess.PIPE) for _ in range(10)]
    assert sorted(int(run.communicate()[0]) for run in runs) == list(range(1, 11))
    assert (fresh.home / "server.log").read_text().count("joined with") == 1


def test_the_default_home_is_for_this_host_and_only_its_owner_reaches_the_socket(tmp_path, monkeypatch):
    monkeypatch.delenv("ROTA_HOME")
    monkeypatch.setenv("XDG_STATE_HOME", str(state := tmp_path / ("long" * 40)))
    home = Home.locate()
    assert home.path == state / "rota" / socket.gethostname().split(".")[0]
    cluster = Cluster(home.path, tmp_path)
    try:
        assert rota.Client().run(["true"]).state == "succeeded"
        for path in (home.socket, home.socket.parent, home.path, home.path / "rota.db"):
            assert path.stat().st_mode & 0o077 == 0
    finally:
        cluster.close()


def test_a_socket_directory_that_others_could_use_is_refused(tmp_path):
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    (tmp_path / "link").symlink_to(private_directory(tmp_path / "real"))
    for name in ("open", "link"):
        with pytest.raises(rota.RefusedError, match="only you can open"):
            private_directory(tmp_path / name)


@pytest.mark.cold_start
def test_files_in_the_users_directory_do_not_shadow_the_daemons_modules(fresh):
    (fresh.cwd / "uvloop.py").write_text("raise SystemExit('shadowed')")
    assert fresh.python("import rota; print(rota.Client().run(['true']).state)").stdout == "succeeded\n"


@pytest.mark.parametrize("daemon", ["server", "agent"])
def test_a_waiting_client_sees_the_job_through_a_killed_daemon(fresh, daemon):
    code = f"echo $$ >> pids; echo one; {gate()}; echo two"
    run = fresh.spawn("run", "--", "sh", "-c", code, stdout=subprocess.PIPE)
    assert run.stdout.readline() == "one\n"
    fresh.kill(daemon)
    (fresh.cwd / "gate").touch()
    assert (run.stdout.read(), run.wait()) == ("two\n", 0)
    assert len(lines(fresh.cwd / "pids")) == 1


def test_it_leaves_when_idle_but_not_before(fresh):
    fresh.configure(idle_exit="1s")
    job = fresh.shell("sleep 2.5")
    daemons = fresh.pid("server"), fresh.pid("agent")
    until(lambda: not any(map(alive, daemons)))
    ended_before = fresh.lock("server").stat().st_mtime
    assert fresh.client.show(job).ended_at < ended_before


def test_an_executor_that_ends_after_down_does_not_start_the_cluster_again(fresh):
    executor = fresh.executor()
    assert executor.submit(abs, -1).result() == 1
    executor._session.at_end(fresh.client.down)
    executor.shutdown()
    assert fresh.pid("server") is None


def test_down_loses_nothing_and_down_cancel_leaves_nothing(fresh):
    assert "no cluster is running" in fresh.rota("down").stderr
    kept = fresh.shell(f"echo $$ >> pids; echo up; {gate()}; echo {{}}", array="1-2", max_running=1)
    waiting = fresh.spawn("logs", "-f", kept, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    waiting.stdout.readline()
    daemons = fresh.pid("server"), fresh.pid("agent")
    assert "1 unfinished job for its next start, with 1 task still running" in fresh.rota("down").stderr
    assert "the cluster was stopped" in waiting.communicate()[1]
    until(lambda: not any(map(alive, daemons)))
    (fresh.cwd / "gate").touch()
    assert fresh.rota("logs", "-f", kept).stdout == "up\n1\nup\n2\n"

    doomed = fresh.shell("echo $$ >> pids; sleep 600")
    task = pids(fresh.cwd / "pids", 3)[-1]
    fresh.rota("down")
    assert fresh.json("down", "--cancel")["cancelled_jobs"] == 1
    assert not alive(task)
    assert not list(fresh.home.glob("nodes/*/runners/*/"))
    assert fresh.client.show(doomed).state == "cancelled"


def test_a_newer_client_restarts_it_and_tasks_run_on(fresh):
    job = fresh.shell(f"echo $$ >> pids; {gate()}")
    pids(fresh.cwd / "pids")
    daemons = fresh.pid("server"), fresh.pid("agent")
    for daemon in ("server", "agent"):
        rewrite_holder(fresh.lock(daemon), version="0.0.9")
    fresh.rota("ls")
    assert not {*daemons} & {fresh.pid("server"), fresh.pid("agent")}
    (fresh.cwd / "gate").touch()
    fresh.rota("wait", job)
    assert fresh.causes(job) == ["success"]


def test_foreground_daemons_take_over_from_personal_ones(fresh):
    job = fresh.shell(f"echo $$ >> pids; {gate()}")
    pids(fresh.cwd / "pids")
    fresh.serve()
    (fresh.cwd / "gate").touch()
    fresh.rota("wait", job)
    assert fresh.causes(job) == ["success"]
    fresh.rota("down")
    assert (fresh.server.wait(), fresh.agent.wait()) == (0, 0)


def test_a_server_that_is_slow_to_start_is_waited_for_but_not_for_ever(fresh, monkeypatch):
    monkeypatch.setattr(connection, "_PATIENCE_S", 0)
    slow = fresh.script("""
        import os, time
        from rota.cli.main import main
        from rota.server.ops import databases
        def take(*arguments, take=databases.take, **options):
            open("starting", "w").close()
            while not os.path.exists("gate"):
                time.sleep(0.02)
            return take(*arguments, **options)
        databases.take = take
        main()
    """)
    fresh.spawn(slow, "server", program=[sys.executable], stderr=subprocess.DEVNULL)
    until((fresh.cwd / "starting").exists)
    os.utime(fresh.lock("server"), (0, 0))
    with pytest.raises(rota.UnreachableError, match="no server answers"):
        fresh.client.ls()
    os.utime(fresh.lock("server"))
    threading.Timer(0.5, (fresh.cwd / "gate").touch).start()
    assert fresh.client.ls() == []


def test_it_never_starts_inside_a_task(cluster):
    other = cluster.cwd / "other"
    said = cluster.rota("run", "--env", f"ROTA_HOME={other}", "--", *ROTA, "ls", status=1).stderr
    assert "none is started inside a task" in said
    assert not other.exists()


def test_it_never_starts_where_the_site_names_a_shared_cluster(fresh, monkeypatch):
    monkeypatch.setattr(this_node, "SITE_SETTINGS", site := fresh.cwd / "site.toml")
    site.write_text('server = "head:7682"')
    with pytest.raises(rota.UnreachableError, match="names the shared cluster head:7682"):
        fresh.client.ls()


def test_a_second_server_or_agent_on_one_home_is_refused(cluster):
    for daemon in ("server", "agent"):
        said = cluster.rota(daemon, status=1).stderr
        assert f"another {daemon} is already using" in said and f"process {cluster.pid(daemon)}" in said


def test_a_home_that_another_host_holds_is_refused_even_if_locks_do_not_cross_hosts(fresh):
    fresh.client.ls()
    fresh.client.down()
    rewrite_holder(fresh.lock("server"), host="elsewhere", ended=None)
    assert "in use by another server on elsewhere" in fresh.rota("ls", status=1).stderr
    fresh.lock("server").unlink()


def test_the_database_needs_no_shared_memory_so_it_can_live_on_nfs(cluster):
    assert sorted(path.name for path in cluster.home.glob("rota.db*")) == ["rota.db", "rota.db-wal"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ('keep_result = "1d"', "did you mean keep_results"),
        ("kill_grace = 5", "kill_grace .* no unit"),
        ("[", "cannot read"),
    ],
)
def test_bad_settings_reach_the_user(fresh, settings, cause):
    fresh.home.mkdir()
    (fresh.home / "rota.toml").write_text(settings)
    assert re.search(cause, fresh.rota("ls", status=2).stderr)


def test_an_unusable_home_or_database_reaches_the_user(fresh):
    assert (
        "cannot keep the cluster's state"
        in fresh.rota("ls", env={"ROTA_HOME": "/dev/null/x"}, status=1).stderr
    )
    fresh.home.mkdir()
    (fresh.home / "rota.db").write_text("rubbish" * 999)
    assert "not a database" in fresh.rota("ls", status=1).stderr
    assert fresh.pid("agent") is None


@pytest.mark.slow
def test_removing_the_home_ends_the_cluster_and_its_tasks(fresh):
    fresh.configure(kill_grace="1s")
    fresh.shell("echo $$ >> pids; sleep 600")
    processes = *pids(fresh.cwd / "pids"), fresh.pid("server"), fresh.pid("agent")
    until(lambda: shutil.rmtree(fresh.home, ignore_errors=True) or not fresh.home.exists())
    until(lambda: not any(map(alive, processes)))


def test_a_lost_reply_to_a_submit_makes_no_second_job(cluster, monkeypatch):
    real, relay, ids = Home.locate(cluster.home).socket, socket.socket(socket.AF_UNIX), []
    relay.bind(str(address := real.with_suffix(".relay")))
    relay.listen()

    def lose_the_first_reply():
        for passes in (False, True):
            with relay.accept()[0] as client, socket.socket(socket.AF_UNIX) as server:
                server.connect(str(real))
                while not (data := client.recv(1 << 20)).endswith(b"}"):
                    server.sendall(data)
                server.sendall(data)
                reply = b""
                while not reply.endswith(b"}"):
                    reply += server.recv(1 << 20)
                ids.append(int(re.search(rb'"id":(\d+)', reply)[1]))
                if passes:
                    client.sendall(reply)

    threading.Thread(target=lose_the_first_reply, daemon=True).start()
    with relay, monkeypatch.context() as patch:
        patch.setattr(Home, "socket", address)
        job = cluster.client.submit(["true"], name="once")
    address.unlink()
    assert ids == [job.id, job.id]
    assert len(cluster.client.ls(name="once")) == 1


@pytest.mark.slow
def test_two_environments_of_different_pythons_share_a_personal_cluster(fresh):
    other = os.environ.get("OTHER_PYTHON")
    if not other:
        pytest.skip("OTHER_PYTHON names no environment with rota on another version of Python")
    code = """
        import sys, rota
        with rota.Executor() as executor:
            seen = executor.submit(lambda: (sys.prefix, sys.version)).result()
        assert seen == (sys.prefix, sys.version)
        print(sys.version_info.minor)
    """
    first, server = fresh.python(code).stdout, fresh.pid("server")
    assert fresh.python(code, executable=other).stdout != first
    assert fresh.pid("server") == server


def test_importing_rota_or_its_command_loads_nothing_heavy(fresh):
    code = "import sys, rota, rota.cli.main; rota.Executor; print(*sys.modules)"
    loaded = set(fresh.python(code).stdout.split())
    assert not loaded & {"litestar", "sqlalchemy", "alembic", "uvicorn", "rich", "psutil"}
    assert (Path(rota.__file__).parent / "py.typed").exists()


def test_a_task_inherits_no_ignored_signal_from_the_daemons(fresh):
    ignored = int(fresh.rota("run", "--", "grep", "SigIgn", "/proc/self/status").stdout.split()[1], 16)
    assert not ignored & 1 << (signal.SIGHUP - 1)
