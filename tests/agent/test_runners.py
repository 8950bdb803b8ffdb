import asyncio
import os
import signal
import socket
from types import SimpleNamespace

import uvloop

from rota.agent.slots.forks import ForkServer
from rota.agent.slots.runners import Runner
from rota.model.jobs.task_spec import Command, TaskSpec
from rota.runner.slot_directory import Directory
from rota.wire.slots import Close

from support.clusters import alive, gate, pids, until


def test_a_runner_that_rings_and_exits_with_an_order_unread_is_seen_to_be_gone(tmp_path, monkeypatch):
    directory = Directory(tmp_path)
    monkeypatch.chdir(tmp_path)
    notices = []

    async def watch():
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(directory.socket.name)
            listener.listen()
            runner = Runner(directory)
            runner.on_notice = lambda: notices.append(1)
            with listener.accept()[0] as far_end:
                runner.tell(Close(1))
                far_end.send(b"!")
        await asyncio.wait_for(runner.gone.wait(), 5)

    uvloop.run(watch())
    assert notices


_PARENT_OF_RUNNER = "cut -d' ' -f4 /proc/$PPID/stat"


def fork_server_of(cluster):
    return int(cluster.rota("run", "--", "sh", "-c", _PARENT_OF_RUNNER).stdout)


def test_runners_have_one_parent_and_take_nothing_over_from_each_other(cluster):
    code = f"""{_PARENT_OF_RUNNER}; echo $(nice) $(ls /proc/self/fd) ${{SECRET:-none}}; ls /proc/$PPID/fd | wc -l
        grep -zxc ROTA_SLOT=$ROTA_SLOT /proc/$PPID/environ"""
    before = cluster.rota("run", "--", "sh", "-c", code).stdout
    cluster.rota("run", "--nice", "5", "--env", "SECRET=1", "--", "sh", "-c", "kill -0 $PPID")
    assert cluster.rota("run", "--", "sh", "-c", code).stdout == before
    _, inherited, _, is_marked = before.splitlines()
    assert inherited.endswith(" 0 1 2 3 none") and is_marked == "1"


def test_a_task_outlives_the_fork_server_and_the_next_job_gets_a_new_one(fresh):
    first = fork_server_of(fresh)
    job = fresh.shell(f"echo $$ > pids; {gate()}")
    pids(fresh.cwd / "pids")
    os.kill(first, signal.SIGKILL)
    until(lambda: not alive(first))
    (fresh.cwd / "gate").touch()
    fresh.client.wait(job)
    assert fresh.causes(job) == ["success"]
    assert fork_server_of(fresh) != first


def test_a_stopped_fork_server_holds_no_job_up(cluster):
    stopped = fork_server_of(cluster)
    os.kill(stopped, signal.SIGSTOP)
    assert fork_server_of(cluster) == stopped


def test_more_runners_are_started_at_once_than_the_socket_holds_requests(tmp_path):
    opened = SimpleNamespace(spec=TaskSpec(Command(("true",)), "/"))

    async def start_and_end():
        fork_server = ForkServer(tmp_path, for_users=False)
        fork_server._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        runners = []
        for number in range(1, 21):
            directory = Directory(tmp_path / f"{number:016x}")
            directory.path.mkdir()
            runners.append(Runner.start(directory, opened, fork_server))
        for runner in runners:
            await runner.until_started()
            runner.tell(Close(1))  # which no runner expects first
        for runner in runners:
            await runner.until_ended()
            await runner.gone.wait()
        await fork_server.close()
        return {runner.describe_ending() for runner in runners}

    assert uvloop.run(asyncio.wait_for(start_and_end(), 60)) == {"its runner failed: AssertionError"}
