import io
import os
import select
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from rota.errors import RefusedError, UnreachableError
from rota.ssh.logins import Logins, TimedOutError
from rota.ssh.parallel import each

from support.clusters import alive, until

CONNECT = """python3 -c 'import socket; s = socket.socket(socket.AF_UNIX); s.connect("/tmp/a:b/link"); s.send(b"hi")'"""


def configure(lab, monkeypatch, path, text):
    """Settings that come before the lab's own."""
    path.write_text(f"{text}\nHost *\nInclude {lab.config}\n")
    monkeypatch.setenv("ROTA_SSH", f"{lab.ssh} -F {path}")


def logins_accepted(lab, host):
    return lab.as_root(host, "cat /run/sshd.log").count("Accepted publickey")


def processes_naming(path):
    return [p.pid for p in psutil.process_iter(["cmdline"]) if str(path) in " ".join(p.info["cmdline"] or [])]


def test_a_script_arrives_as_written_and_rc_files_add_nothing(lab, logins):
    lab.on("h1", "echo 'printf noise; printf noise >&2' > .bashrc")
    text = 'it\'s "$HOME" `id` !! 100%s \\n é'
    done = logins.run(
        "h1", f"cat - /dev/fd/3 3<<'END'\n{text}\nEND\nprintf oops >&2", stdin=io.BytesIO(b"\0\xff")
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"\0\xff" + text.encode() + b"\n", b"oops")


def test_exit_code_255_is_not_a_lost_connection(lab, logins):
    assert logins.run("h1", "exit 255").returncode == 255

    def close_when_running():
        until(lambda: "sleep 77" in lab.processes("h1"))
        logins.close("h1")

    lost, _ = each(lambda step: step(), [lambda: logins.run("h1", "sleep 77"), close_when_running])
    assert isinstance(lost, UnreachableError)
    assert "lost the connection to h1" in lost.message


def test_time_and_output_are_bounded(logins):
    with pytest.raises(TimedOutError):
        logins.run("h1", "sleep 60", timeout_s=0.2)
    with pytest.raises(RefusedError, match="more than 16M"):
        logins.run("h1", "yes")


def test_a_cut_link_ends_the_login_and_a_healed_one_takes_another(lab, logins):
    logins.open("h3")
    lab.cut("h3")
    try:
        with pytest.raises(UnreachableError, match="lost the connection"):
            logins.run("h3", "true", timeout_s=None)
    finally:
        lab.heal("h3")
    assert logins.run("h3", "uname -n").stdout == b"h3\n"


def test_a_login_outlives_its_process_and_is_shared(lab, logins, sockets):
    before = logins_accepted(lab, "h2")
    code = f"""import os, pathlib, rota.ssh.logins as l
l.Logins(pathlib.Path("{sockets}"), interactive=False).open("h2"); os.killpg(0, 9)"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, start_new_session=True)
    assert done.returncode == -signal.SIGKILL
    assert [done.returncode for done in each(lambda _: logins.run("h2", "true"), range(5))] == [0] * 5
    assert logins_accepted(lab, "h2") == before + 1
    logins.close_all()
    until(lambda: not any(map(alive, processes_naming(sockets))))


def test_an_unknown_host_key_is_refused(lab, sockets, tmp_path, monkeypatch):
    known = tmp_path / "known_hosts"
    configure(lab, monkeypatch, tmp_path / "config", f"StrictHostKeyChecking ask\nUserKnownHostsFile {known}")
    with pytest.raises(UnreachableError, match="Host key verification failed"):
        Logins(sockets, interactive=False).open("h1")
    assert not known.exists()


def test_a_person_is_asked_and_the_login_survives_their_terminal(lab, logins, sockets, tmp_path, monkeypatch):
    settings = f"Host h2\nProxyJump h1\nStrictHostKeyChecking ask\nUserKnownHostsFile {tmp_path}/known_hosts"
    configure(lab, monkeypatch, tmp_path / "config", settings)
    before = logins_accepted(lab, "h2")
    code = f"""import pathlib, rota.ssh.logins as l
l.Logins(pathlib.Path("{sockets}"), interactive=True).open("h2"); input("logged in")"""
    terminal, theirs = os.openpty()
    client = subprocess.Popen(
        ["setsid", "--ctty", sys.executable, "-c", code], stdin=theirs, stdout=theirs, stderr=theirs
    )
    shown = bytearray()

    def shows(text):
        if select.select([terminal], [], [], 0)[0]:
            shown.extend(os.read(terminal, 4096))
        return text in shown

    try:
        until(lambda: shows(b"continue connecting"))
        os.write(terminal, b"yes\n")
        until(lambda: shows(b"logged in"))
        os.write(terminal, b"\x03")
        assert client.wait(30) == -signal.SIGINT
    finally:
        os.close(terminal)
        os.close(theirs)
        client.kill()
    assert logins.run("h2", "uname -n").stdout == b"h2\n"
    assert logins_accepted(lab, "h2") == before + 1


def test_a_session_reaches_back_through_its_forwarding_each_time(logins, sockets, tmp_path):
    with socket.socket(socket.AF_UNIX) as listener, (tmp_path / "log").open("wb") as log:
        listener.bind(local := str(sockets / "server"))
        listener.listen()
        listener.settimeout(30)
        for _ in range(2):
            script = f"{CONNECT}; cat >&2; exit 7"
            session = logins.start("h1", script, forward=("/tmp/a:b/link", local), stderr=log)
            with listener.accept()[0] as link:
                assert link.recv(2) == b"hi"
            session.communicate(b"secret ")
            assert session.returncode == 7
    assert (tmp_path / "log").read_text().count("secret") == 2


def test_a_refused_forwarding_is_explained(lab, logins, tmp_path):
    lab.start_sshd("h2", "AllowStreamLocalForwarding=no")
    try:
        with (tmp_path / "log").open("wb") as log, pytest.raises(RefusedError, match="h2 refuses to forward"):
            logins.start("h2", "true", forward=("/tmp/link", "127.0.0.1:9"), stderr=log)
    finally:
        lab.start_sshd("h2")


@pytest.mark.parametrize("pending", [10, 3])
def test_forty_hosts_behind_one_jump_host_all_log_in(lab, logins, sockets, tmp_path, monkeypatch, pending):
    """Case 16. Ten pending logins are met by pacing, and three only by trying again."""
    lab.start_sshd("h1", f"MaxStartups={pending}")
    lab.start_sshd("h2", "MaxStartups=100")
    settings = f"Host ws*\nHostName {lab.addresses['h2']}\nProxyJump h1"
    configure(lab, monkeypatch, tmp_path / "config", settings)
    jumping, before = Logins(sockets, interactive=False), logins_accepted(lab, "h1")
    try:
        assert each(jumping.open, [f"ws{number}" for number in range(40)]) == [None] * 40
        assert logins_accepted(lab, "h1") == before + 40
        assert jumping.run("ws39", "uname -n").stdout == b"h2\n"
    finally:
        lab.start_sshd("h1")
        lab.start_sshd("h2")


def test_a_jump_host_that_refuses_the_user_is_quoted(lab, sockets, tmp_path, monkeypatch):
    configure(lab, monkeypatch, tmp_path / "config", "Host h2\nProxyJump stranger@h1")
    with pytest.raises(UnreachableError, match=r"stranger@.*Permission denied"):
        Logins(sockets, interactive=False).open("h2")
