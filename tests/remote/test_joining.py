import glob
import os
import re
import shlex
import shutil
import socket
import ssl
import subprocess
import time

import pytest
from msgspec.structs import replace

import rota
from rota.agent import main as agent_main
from rota.wire.addresses import decode_token, encode_token, split_endpoint

from support.clusters import Cluster, alive, gate, lines, pids, until


def test_a_token_enrols_a_node_that_needs_it_only_once_and_survives_restarts(fresh):
    agent = fresh.join("far", token := fresh.listen(), "--cpus", "3", "--label", "room=b12")
    job = fresh.shell(f"echo $$ >> pids; {gate()}; echo $ROTA_NODE", label="room")
    pids(fresh.cwd / "pids")
    agent.kill()
    fresh.kill("server")
    fresh.join("far", wait=False)  # before its server
    fresh.listen()
    (fresh.cwd / "gate").touch()
    assert fresh.client.wait(job).state == "succeeded"
    assert (fresh.client.output(job), len(lines(fresh.cwd / "pids"))) == ("far\n", 1)
    node = until(lambda: (node := fresh.node("far")).load is not None and node)
    assert node.free_disk_bytes > 0
    assert node.owner == (None if os.getuid() == 0 else fresh.client.show(job).owner)
    secret = decode_token("join", token).secret.encode()
    assert not any(secret in path.read_bytes() for path in fresh.home.glob("rota.db*"))


def test_joining_again_changes_whose_jobs_a_node_runs_unless_the_token_is_refused(fresh):
    fresh.listen()
    own = fresh.client.join_token()
    [user] = (user.name for user in fresh.client.users())
    agent = fresh.join("far", own)
    assert f"runs only {user}'s jobs" in agent.stderr.readline()
    job = fresh.shell(f"echo $$ >> pids; {gate()}")
    pids(fresh.cwd / "pids")
    again = {"env": {"ROTA_HOME": "home-of-far"}, "status": 1}

    expired = fresh.client.join_token(everyone=True, expires="1ms")
    said = fresh.rota("agent", "--name", "far", expired, **again).stderr
    assert "far stays as it joined before" in said and "has expired" in said

    said = fresh.rota("agent", "--name", "far", fresh.client.join_token(everyone=True), **again).stderr
    assert "far now runs everyone's jobs" in said
    until(
        lambda: (
            [(node.name, node.owner, node.state) for node in fresh.client.nodes()] == [("far", None, "up")]
        )
    )

    agent.terminate()
    agent.wait()
    fresh.join("far", own)
    until(lambda: fresh.node("far").owner == user)
    (fresh.cwd / "gate").touch()
    assert fresh.client.wait(job).state == "succeeded" and len(lines(fresh.cwd / "pids")) == 1


def test_a_token_that_fails_leaves_a_node_as_it_had_joined(fresh):
    token = fresh.listen()
    home = fresh.cwd / "home-of-far"
    joined = agent_main.join(home, "far", token)
    address = decode_token("join", token)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        elsewhere = replace(address, endpoints=(f"127.0.0.1:{deaf.getsockname()[1]}",))
        of_another_cluster = replace(address, pin=address.pin[::-1])
        for wrong in (elsewhere, of_another_cluster):
            with pytest.raises(rota.UnreachableError):
                agent_main.join(home, "far", encode_token("join", wrong), patience_s=0)
            assert agent_main.join(home, "far", None) == joined


def test_an_agent_with_a_token_waits_for_its_server(fresh):
    token = fresh.listen()
    fresh.rota("down")
    agent = fresh.join("early", token, wait=False)
    assert "waiting for the server" in agent.stderr.readline()
    fresh.listen()
    until(lambda: fresh.node_state("early") == "up")


def test_two_machines_of_one_name_become_two_nodes(fresh):
    fresh.join("twin", token := fresh.listen())
    fresh.join("twin", token, env={"ROTA_HOME": str(fresh.cwd / "second")}, wait=False)
    until(lambda: fresh.node_state("twin-2") == "up")


def test_removing_a_node_revokes_its_credential(fresh):
    agent = fresh.join("far", fresh.listen())
    shutil.copytree(fresh.cwd / "home-of-far", fresh.cwd / "copy", ignore=shutil.ignore_patterns("runners"))
    job = fresh.shell(gate())
    assert "far is running tasks" in fresh.rota("nodes", "rm", "far", status=1).stderr
    (fresh.cwd / "gate").touch()
    fresh.client.wait(job)
    fresh.rota("nodes", "rm", "far")
    assert (agent.wait(), fresh.client.nodes()) == (0, [])
    assert "revoked" in fresh.rota("agent", "--name", "far", env={"ROTA_HOME": "copy"}, status=1).stderr


def test_wrong_tokens_are_refused_with_the_reason(fresh):
    token, other = fresh.listen(), Cluster(fresh.cwd / "other", fresh.cwd)
    brief = fresh.rota("nodes", "token", "--expires", "1ms").stdout.strip()
    address = decode_token("join", token)
    try:
        elsewhere = decode_token("join", other.listen()).endpoints
        for wrong, status, cause in [
            (brief, 1, "has expired"),
            (token[:-9], 2, "cut short"),
            ("head:7682", 2, "not a token"),
            (fresh.client.login_token(), 2, "for `rota login`"),
            (encode_token("join", replace(address, secret="guess")), 1, "does not know"),
            (encode_token("join", replace(address, endpoints=elsewhere)), 1, "its certificate differs"),
            (encode_token("join", replace(address, pin=None)), 2, "nothing in clear text"),
        ]:
            assert cause in fresh.rota("agent", wrong, env={"ROTA_HOME": "far"}, status=status).stderr
        assert other.client.nodes() == fresh.client.nodes() == []
    finally:
        other.close()
    assert "for `rota agent`" in fresh.rota("login", token, status=2).stderr


def test_the_port_speaks_nothing_but_tls(fresh):
    fresh.listen()
    with socket.create_connection(split_endpoint(fresh.endpoint)) as plain:
        plain.sendall(b"GET /api/v1/nodes HTTP/1.1\r\nHost: x\r\n\r\n")
        assert b"HTTP" not in plain.recv(999)


def test_a_person_logs_in_and_runs_commands_and_calls_over_tls(fresh):
    fresh.join("far", fresh.listen())
    laptop = Cluster(fresh.cwd / "laptop", fresh.cwd)
    assert "logged in as" in laptop.rota("login", "-", input=fresh.rota("login", "--new-token").stdout).stderr
    assert laptop.rota("run", "--", "printenv", "ROTA_NODE").stdout == "far\n"
    code = """
        import os, rota
        with rota.Executor() as executor:
            assert list(executor.map(abs, range(20_000))) == list(range(20_000))
            assert executor.submit(lambda data: data * 2, blob := os.urandom(3_000_000)).result() == blob * 2
    """
    laptop.python(code)
    assert "on its own machine" in laptop.rota("down", status=1).stderr
    assert not laptop.lock("server").exists()
    laptop.rota("login", "--forget")
    assert not (laptop.home / "login").exists()


def test_a_task_on_another_machine_has_a_token_that_ends_with_it(fresh):
    fresh.join("far", fresh.listen(), "--cpus", "2")
    inner = shlex.join([*fresh.server.args[:3], "run", "--", "echo", "inner"])
    said, token = fresh.rota("run", "--", "sh", "-c", f"{inner}; echo $ROTA_TOKEN").stdout.split()
    assert said == "inner"
    assert "has ended" in fresh.rota("ls", env={"ROTA_TOKEN": token}, status=1).stderr


@pytest.mark.slow
def test_a_given_certificate_and_an_advertised_address_go_into_the_token(fresh):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=mine -keyout key.pem -out cert.pem"
    subprocess.run(make.split(), cwd=fresh.cwd, check=True, capture_output=True)
    assert (
        "cannot use the certificate"
        in fresh.rota("server", "--listen", "127.0.0.1:0", "--cert", "cert.pem", status=2).stderr
    )
    fresh.join("far", fresh.listen("--cert", "cert.pem", "--key", "key.pem"))
    assert ssl.get_server_certificate(split_endpoint(fresh.endpoint)) == (fresh.cwd / "cert.pem").read_text()
    fresh.rota("down")
    token = fresh.listen("--advertise", "gateway.invalid:99", "--advertise", "fd91::99")
    port = split_endpoint(fresh.endpoint)[1]
    assert decode_token("join", token).endpoints == ("gateway.invalid:99", f"[fd91::99]:{port}")


def test_the_printed_command_has_no_loopback_address_and_ipv6_works(fresh, lab):
    """The server listens on its own name, which /etc/hosts gives as 127.0.1.1."""
    (fresh.cwd / "hosts").write_text("127.0.1.1 head\n")
    script = 'hostname head; mount --bind hosts /etc/hosts; exec "$@"'
    token = fresh.listen(at="head:7682", prefix=[*lab.prefix, "unshare", "-um", "sh", "-ec", script, "sh"])
    address = decode_token("join", token)
    assert address.endpoints == (f"{lab.address}:7682", f"[{lab.address6}]:7682")
    fresh.join("four", token, prefix=lab.beside("h1"))
    fresh.join(
        "six",
        encode_token("join", replace(address, endpoints=address.endpoints[1:])),
        prefix=lab.beside("h2"),
    )
    assert sorted(
        fresh.rota("run", "--per-host", "1", "--array", "1-2", "--", "hostname").stdout.split()
    ) == ["h1", "h2"]


def test_an_announced_server_is_found_again_after_its_address_changes(fresh, lab):
    other = Cluster(fresh.cwd / "other", fresh.cwd)
    try:
        other.listen("--announce", at="0.0.0.0:7682", prefix=lab.beside("h2"))
        token = fresh.listen("--announce", at="0.0.0.0:7682", prefix=lab.beside("h3"))
        agent = fresh.join("seeker", token, prefix=lab.beside("h1"))
        lab.as_root(
            "h3", f"ip address del {lab.addresses['h3']}/24 dev eth0; ip address add 10.91.0.99/24 dev eth0"
        )
        agent.terminate()  # rather than wait for its pings to go unanswered
        agent.wait()
        job = fresh.shell("true")
        fresh.join("seeker", prefix=lab.beside("h1"), wait=False)
        assert fresh.client.wait(job, timeout=60).state == "succeeded"
        assert other.client.nodes() == []
    finally:
        lab.as_root("h3", f"ip -4 address flush dev eth0; ip address add {lab.addresses['h3']}/24 dev eth0")
        other.close()


@pytest.mark.slow
def test_a_wrong_clock_that_steps_mid_task_spoils_no_limit_or_time(fresh):
    if not (library := glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")):
        pytest.skip("libfaketime is not installed")
    (offset := fresh.cwd / "offset").write_text("+13h")
    env = {"LD_PRELOAD": library[0], "FAKETIME_TIMESTAMP_FILE": str(offset), "FAKETIME_NO_CACHE": "1"}
    fresh.join("skewed", fresh.listen(), env=env | {"FAKETIME_DONT_FAKE_MONOTONIC": "1"})
    until(lambda: "clock 13h ahead" in fresh.rota("nodes").stdout)
    before = time.time()
    job = fresh.shell(f"echo $$ >> pids; {gate()}", time="1h")
    [task] = pids(fresh.cwd / "pids")
    (fresh.cwd / "next").write_text("+20h")
    (fresh.cwd / "next").replace(offset)
    until(lambda: "clock 20h ahead" in fresh.rota("nodes").stdout)
    assert alive(task)
    (fresh.cwd / "gate").touch()
    fresh.client.wait(job)
    [attempt] = fresh.client.attempts(job)
    assert attempt.cause == "success"
    assert before - 2 < attempt.started_at < attempt.ended_at < time.time() + 2


def test_units_keep_the_options_and_leave_out_the_token(fresh):
    token = fresh.listen()
    options = ["--name", "far", "--cpus", "-1" if len(os.sched_getaffinity(0)) > 1 else "1", "--scratch", "."]
    unit = fresh.rota("agent", token, *options, "--print-unit", env={"ROTA_HOME": "50% far"}).stdout
    assert "KillMode=process" in unit and token not in unit and f"ROTA_HOME={fresh.cwd}/50%% far" in unit
    command = shlex.split(re.search("ExecStart=(.*)", unit)[1])
    assert f"--scratch={fresh.cwd}" in command
    fresh.spawn(program=command, env={"ROTA_HOME": "50% far"}, stderr=subprocess.DEVNULL)
    until(lambda: fresh.node_state("far") == "up")
    assert (
        '"--listen=:7682" "--announce"'
        in fresh.rota("server", "--listen", ":7682", "--announce", "--print-unit").stdout
    )
