"""What the user's login shell adds to a bare command's variables, whatever its profile does."""

import shutil
from types import SimpleNamespace

import pytest

from rota.ssh import profiles

from support.clusters import until

ADD = "export PATH=$HOME/tools:$PATH"


def first_on_path(logins):
    profile = profiles.read(logins, "h1")
    assert profile.trouble is None
    return profile.variables["PATH"].split(":")[0]


@pytest.mark.parametrize(
    "text",
    [
        f"echo Welcome; printf 'a\\0\\0b' >&2; {ADD}",
        f"read -p 'Your project? ' answer; read again; {ADD}",
        f"{ADD}; no-such-program; false",
        f"{ADD}; exec dash",
        f"case $- in *i*) {ADD} ;; esac",  # as Debian's .bashrc has it
        f"{ADD}; case $- in *i*) exec sh -c 'test -t 0' ;; esac",  # as tmux would
        f"{ADD}; set -o noclobber; cd /; sleep 600 &",
    ],
)
def test_the_path_is_found_whatever_else_the_profile_does(lab, logins, text):
    (lab.home("h1") / ".profile").write_text(text + "\n")
    assert first_on_path(logins) == "/home/tester/tools"
    assert not (lab.home("h1") / ".bash_history").exists()
    assert "rota-profile" not in lab.on("h1", "ls /tmp")


@pytest.mark.parametrize(
    ("shell", "file", "text"),
    [
        ("dash", ".profile", ADD),
        ("zsh", ".zprofile", ADD),
        ("zsh", ".zshrc", ADD),
        ("tcsh", ".login", "setenv PATH $HOME/tools:$PATH"),
        ("fish", ".config/fish/config.fish", "status is-login; and set -x PATH $HOME/tools $PATH"),
    ],
)
def test_other_shells_read_their_own_files(lab, logins, need, shell, file, text):
    program = shutil.which(shell)
    need(SimpleNamespace(unavailable=lambda: None if program else f"it needs {shell}"))
    lab.on("h1", f"mkdir -p $(dirname {file}); echo '{text}' > {file}")
    lab.as_root("h1", f"sed -i '/^tester:/s,/bin/bash,{program},' /etc/passwd")
    try:
        assert first_on_path(logins) == "/home/tester/tools"
    finally:
        lab.as_root("h1", f"sed -i '/^tester:/s,{program},/bin/bash,' /etc/passwd")


@pytest.mark.parametrize(
    ("text", "trouble"),
    [
        ("exit 0", "exits before it runs a command"),
        ("sleep 600", "does not start within 1 s"),
        ("until [ x$answer = xyes ]; do echo 'Well?'; read answer; done", "does not start within 1 s"),
    ],
)
def test_a_profile_that_never_lets_a_command_run_is_named_and_ended(lab, logins, monkeypatch, text, trouble):
    monkeypatch.setattr(profiles, "_TIMEOUT_S", 1)
    (lab.home("h1") / ".profile").write_text(text + "\n")
    profile = profiles.read(logins, "h1")
    assert not profile.variables
    assert trouble in profile.trouble
    until(lambda: all(line.startswith("sshd") for line in lab.processes("h1")))


def test_only_places_are_taken_and_the_bare_path_stays(lab, logins):
    settings = (
        "PATH=/opt/x JAVA_HOME='/opt/my jdk' TZ=Asia/Tokyo TOKEN=abc http_proxy=http://me:pw@proxy TMPDIR=/x"
    )
    (lab.home("h1") / ".profile").write_text(f"export {settings}\n")
    variables = profiles.read(logins, "h1").variables
    first, *rest = variables.pop("PATH").split(":")
    assert (first, "/usr/bin" in rest) == ("/opt/x", True)
    assert variables["JAVA_HOME"] == "/opt/my jdk"
    assert not variables.keys() & {"TZ", "TOKEN", "http_proxy", "TMPDIR", "PWD", "_"}
