import asyncio
import signal

import pytest

from rota.agent.hardware.health_check import HealthCheck

from support.clusters import alive, gate, pids, until

LEAVES_A_DAEMON = "setsid sh -c 'echo $$ > daemon; exec sleep 600' & until [ -s daemon ]; do sleep 0.01; done"


def trouble_of(command, **options):
    async def run_once():
        check = HealthCheck(command, "n1", **options)
        await check.run()
        return await check.trouble()

    return asyncio.run(run_once())


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (r"printf '$ROTA_NODE\n\033[2J\377' >&2; echo $ROTA_NODE; exit 3", r"3: $ROTA_NODE \x1b[2J�n1"),
        ("seq 200000; kill 0", "143: ..." + " ".join(map(str, range(199_900, 200_001)))[-200:]),
    ],
    ids=["odd output", "long output"],
)
def test_a_failure_has_the_end_of_the_output_on_one_harmless_line(command, said):
    assert trouble_of(command) == f"its health check failed with status {said}"


def test_a_check_that_is_missing_has_failed():
    trouble = trouble_of("/no/such/check")
    assert "status 127" in trouble and "/no/such/check" in trouble


def test_a_check_that_passes_leaves_no_process(tmp_path):
    assert trouble_of(f"cd {tmp_path}; {LEAVES_A_DAEMON}") is None
    assert not alive(*pids(tmp_path / "daemon"))


@pytest.mark.slow
def test_a_check_that_hangs_has_failed_and_leaves_no_process(tmp_path):
    trouble = trouble_of(f"cd {tmp_path}; trap '' TERM; {LEAVES_A_DAEMON}; echo mounting; wait", limit_s=5)
    assert trouble.startswith("its health check did not end within") and trouble.endswith(": mounting")
    assert not alive(*pids(tmp_path / "daemon"))


@pytest.mark.slow
def test_a_node_gets_tasks_only_while_its_check_passes_and_loses_none(fresh):
    cwd = fresh.cwd
    hang = "[ -e hang ] && echo $$ > hanging && sleep 600"
    check = f"cd {cwd}; {gate('answer')}; {hang}; ! cat broken 2>/dev/null"
    fresh.start_server()
    agent = fresh.spawn(
        "agent", "--name", "n1", "--cpus", "2", "--health-check", check, env={"ROTA_TIME_SCALE": "0.01"}
    )
    until(lambda: fresh.client.nodes())
    long = fresh.shell(f"echo $$ > long; {gate()}")
    assert "has yet to pass its health check" in fresh.rota("why", long).stdout
    (cwd / "answer").touch()
    [running] = pids(cwd / "long")

    (cwd / "broken").write_text("/data is not mounted\n")
    until(lambda: "not mounted" in (fresh.node("n1").message or ""))
    short = fresh.shell("true")
    assert "n1: still quarantined" in fresh.rota("nodes", "resume", "n1").stderr
    fresh.kill("server")
    fresh.start_server()
    said = "n1 is quarantined: its health check failed with status 1: /data is not mounted"
    until(lambda: said in fresh.rota("why", short).stdout)
    assert fresh.node_state("n1") == "benched" and alive(running) and not fresh.causes(short)

    (cwd / "broken").unlink()
    (cwd / "gate").touch()
    fresh.rota("wait", long, short)

    (cwd / "hang").touch()
    [hanging] = pids(cwd / "hanging")
    agent.send_signal(signal.SIGKILL)
    agent.wait()
    until(lambda: not alive(hanging))
