"""A Python project on real SSH hosts that have no Python and reach no index."""

import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

import rota

from support import projects, ssh_servers
from support.clusters import until

pytestmark = pytest.mark.skipif(not ssh_servers.STANDALONE_PYTHON, reason="STANDALONE_PYTHON names no prefix")


@pytest.fixture
def user(fresh, lab, tmp_path_factory, monkeypatch):
    """In the project's directory. Only h1 has a Python."""
    wheels = projects.use_only(tmp_path_factory.mktemp("wheels"), monkeypatch)
    projects.write_compiled_wheel(wheels)
    projects.write_wheel(wheels, "extra")
    monkeypatch.delenv("ROTA_HOST_PYTHON")
    monkeypatch.setenv("ROTA_OFFLINE", ssh_servers.offline_folder(fresh.cwd / "offline"))
    monkeypatch.setenv("PATH", os.defpath)
    fresh.cwd = projects.write_project(fresh.cwd / "project")
    for host in ("h2", "h3"):
        lab.hide_python(host)
    yield fresh
    fresh.client.down(cancel=True)
    until(lambda: not any(".cache/rota" in line for host in lab.hosts for line in lab.processes(host)))
    for host in ("h2", "h3"):
        lab.restore_python(host)


@pytest.fixture
def venv(user, monkeypatch):
    """Activated, with the project installed as editable."""
    prefix = projects.make_environment(user.cwd / ".venv", "-e", user.cwd)
    monkeypatch.setenv("VIRTUAL_ENV", str(prefix))
    monkeypatch.setenv("PATH", f"{prefix}/bin:{os.defpath}")
    return prefix


def here(user, *command):
    return subprocess.check_output(command, cwd=user.cwd, text=True)


def run(user, hosts, *words, **options):
    return user.rota("run", "--hosts", hosts, "--send", "data", *words, **options)


def copies(lab, host):
    return list(lab.home(host).glob(".cache/rota/environments/*/.rota-copy"))


def test_a_project_with_ignored_data_runs_on_bare_hosts_with_one_command_and_one_send(user, venv, lab):
    expected = here(user, "python", "train.py")
    first = run(user, "h[2-3]", "--", "python", "train.py")
    assert first.stdout == expected
    assert first.stderr.count("copying") == 1 and "ignored, so" not in first.stderr
    again = run(user, "h[2-3]", "--", "python", "train.py")
    assert again.stdout == expected and "copying" not in again.stderr

    projects.install(venv, "extra")
    assert run(user, "h2", "--", "python", "-c", "import extra; print(extra.VERSION)").stdout == "1.0\n"
    older, newer = (next(copy.parent.rglob("_xxhash*.so")) for copy in copies(lab, "h2"))
    assert older.samefile(newer)


def test_every_way_to_start_the_project_gives_what_it_gives_here(user, venv, lab, monkeypatch):
    expected = here(user, "fit")
    user.script("set -e\nfit\npython -m train\n$VIRTUAL_ENV/bin/python train.py", "all.sh")
    assert run(user, "h1", "all.sh").stdout == 3 * expected
    assert run(user, "h1", "train.py").stdout == expected
    libraries = [str(Path(rota.__file__).parents[1]), sysconfig.get_path("purelib")]
    code = f"""
        import sys, fitlib
        sys.path += {libraries}
        import rota
        with rota.Executor(hosts="h1", send="data") as executor:
            print(executor.submit(fitlib.fit).result())
    """
    assert user.python(code, venv / "bin/python").stdout == expected
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.delenv("VIRTUAL_ENV")
    assert run(user, "h1", "--", "bash", "-c", "source .venv/bin/activate && fit").stdout == expected
    assert run(user, "h1", "--with", ".venv", "--", "fit").stdout == expected
    assert len(copies(lab, "h1")) == 1


def test_a_job_without_python_brings_none_and_a_shared_home_gets_one_copy(user, venv, lab):
    assert run(user, "h1", "--", "sh", "-c", "cat data/x.csv # no python").stdout == "1,2,3\n"
    assert not (lab.home("h1") / ".cache/rota/environments").exists()
    assert run(user, "h1,tester@h1", "--", "fit").stderr.count(" used ") == 2
    assert len(list(lab.home("h1").glob(".cache/rota/environments/*/"))) == 1


def test_a_retry_brings_what_was_installed_since_and_code_from_outside_the_environment(user, venv, lab):
    (library := user.cwd.with_name("library")).mkdir()
    (library / "outside.py").write_text("WORD = 'outside'")
    (shared := library.with_name("site-packages")).mkdir()  # as with --system-site-packages
    (shared / "base.py").touch()
    (next(venv.glob("lib/*/site-packages")) / "outside.pth").write_text(f"{library}\n{shared}")
    code = "import base, outside, extra; print(outside.WORD, extra.VERSION)"
    job = user.client.submit(["python", "-c", code], hosts="h1", cwd=user.cwd)
    assert user.client.wait(job).state == "failed"
    until(lambda: not any(".cache/rota" in line for line in lab.processes("h1")))
    projects.install(venv, "extra")
    user.rota("retry", "1")
    assert user.client.output(user.client.wait(1)) == "outside 1.0\n"


def test_a_host_that_shares_the_environments_disk_uses_it_as_it_is(user, lab):
    prefix = projects.make_environment(lab.home("h1") / "shared", "extra", python="/usr/bin/python3")
    lab.as_root(
        "h1", f"chown -R tester ~tester/shared; mkdir -p {prefix}; mount --bind ~tester/shared {prefix}"
    )
    try:
        said = run(
            user, "h1", "--", prefix / "bin/python", "-c", "import extra, sys; print(sys.prefix)"
        ).stdout
    finally:
        lab.as_root("h1", f"umount -l {prefix}; rm -r /tmp/{prefix.parts[2]}")
    assert (said, copies(lab, "h1")) == (f"{prefix}\n", [])


def test_with_builds_a_project_here_for_a_host_that_reaches_no_index(user):
    projects.make_environment(prefix := user.cwd.with_name("reference"), user.cwd)
    assert run(user, "h1", "--with", ".", "--", "fit").stdout == here(user, prefix / "bin/fit")
    assert "copying" not in run(user, "h1", "--with", ".", "--", "fit").stderr


def test_a_conda_environment_travels_with_its_own_python(user, monkeypatch):
    prefix = os.path.realpath(ssh_servers.STANDALONE_PYTHON)
    if not os.path.isdir(f"{prefix}/conda-meta"):
        pytest.skip("STANDALONE_PYTHON is not conda's")
    monkeypatch.setenv("CONDA_PREFIX", prefix)
    monkeypatch.setenv("PATH", f"{prefix}/bin:{os.defpath}")
    code = "import os, ssl, sys; print(sys.version, sys.prefix == os.environ['CONDA_PREFIX'], end=' ')"
    code += "; print(ssl.get_default_verify_paths().openssl_cafile.removeprefix(sys.prefix))"
    assert run(user, "h1", "--", "python", "-c", code).stdout == here(user, "python", "-c", code)


def test_a_host_that_cannot_get_the_environments_python_is_passed_over_with_the_cause(user):
    if not ssh_servers.OLDER_PYTHON:
        pytest.skip("OLDER_PYTHON names no prefix")
    prefix = projects.make_environment(user.cwd / ".venv", python=f"{ssh_servers.OLDER_PYTHON}/bin/python")
    said = run(user, "h1", "--", prefix / "bin/python", "-V", status=1).stderr
    assert f"passed over  it cannot get the environment {prefix}: the host has no Python 3.8" in said
    offline = Path(os.environ["ROTA_OFFLINE"])
    (offline / f"python-3.8-{os.uname().machine}").symlink_to(ssh_servers.OLDER_PYTHON)
    assert run(user, "h1", "--", prefix / "bin/python", "-V").stdout == here(
        user, prefix / "bin/python", "-V"
    )
