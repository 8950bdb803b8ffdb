import importlib.metadata
import os
import re
import subprocess
import zipfile

import pytest
from msgspec.structs import replace

from rota.errors import RefusedError
from rota.ssh import dependencies
from rota.ssh.artifacts import Artifact
from rota.ssh.installing import install
from rota.ssh.parallel import each
from rota.ssh.probing import PYTHON_VERSION, probe

from support.ssh_servers import OLDER_PYTHON, STANDALONE_PYTHON, offline_folder

needs_standalone = pytest.mark.skipif(not STANDALONE_PYTHON, reason="STANDALONE_PYTHON names no prefix")
needs_older = pytest.mark.skipif(not OLDER_PYTHON, reason="OLDER_PYTHON names no prefix")


@pytest.fixture
def bare(lab):
    lab.hide_python("h2")
    yield "h2"
    lab.restore_python("h2")


def version_running(logins, host, installed):
    """Load the agent and its libraries there."""
    code = f"import rota.agent.main, {', '.join(dependencies.LIBRARIES)}, ssl, sys\n"
    code += "def main(): print('%d.%d' % sys.version_info[:2])"
    assert logins.run(host, f"cat > {installed.library}/trial.py", stdin=code.encode()).returncode == 0
    done = logins.run(host, installed.script("trial"))
    assert done.returncode == 0, done.stderr
    return done.stdout.decode().strip()


def test_the_agent_is_copied_compiled_and_only_once(lab, logins):
    facts = probe(logins, "h1")
    installed = install(logins, facts, with_uv=True)
    assert installed.python.startswith("/usr/" if facts.python else facts.cache)
    assert lab.on("h1", f"{installed.uv} --version").startswith("uv ")
    bytecode = lab.on("h1", listing := "find .cache -name '*.pyc' ! -name 'trial.*' -printf '%p %i %C@\n'")
    assert "rota/agent/__pycache__/main." in bytecode
    assert version_running(logins, "h1", installed) == PYTHON_VERSION

    lab.on("h1", "chmod u-w .cache/rota")  # so that any copy would fail
    try:
        assert install(logins, facts, with_uv=True) == installed
    finally:
        lab.on("h1", "chmod u+w .cache/rota")
    assert lab.on("h1", listing) == bytecode


def test_hosts_that_share_a_home_install_at_once(lab, logins):
    facts = probe(logins, "h1")
    results = each(lambda _: install(logins, facts), range(4))
    assert len(set(results)) == 1
    assert lab.on("h1", "ls -d ~/.cache/rota/*").split() == [results[0].library]
    assert not lab.on("h1", f"find {results[0].library} -mindepth 1 -name 'library-*'")


def test_a_host_needs_no_gzip_and_may_have_an_odd_cache(lab, logins):
    lab.on("h1", """echo 'export XDG_CACHE_HOME="$HOME/.cache/my é $"' > .bashrc""")
    installed = install(logins, replace(probe(logins, "h1"), has_gzip=False))
    assert installed.library.startswith("/home/tester/.cache/my é $/rota/library-")


def test_a_bundle_is_named_by_its_content(tmp_path):
    (file := tmp_path / "a").write_text("one")
    first = Artifact.of("kind", {"a": file}).name
    os.utime(file, (1, 1))
    assert Artifact.of("kind", {"a": file}).name == first
    file.write_text("two")
    assert Artifact.of("kind", {"a": file}).name != first


@needs_standalone
def test_a_host_whose_python_is_hidden_gets_one(logins, bare, tmp_path, monkeypatch):
    monkeypatch.setenv("ROTA_OFFLINE", offline_folder(tmp_path))
    installed = install(logins, probe(logins, bare))
    assert installed.python.startswith("/home/tester/.cache/rota/python-")
    assert version_running(logins, bare, installed) == PYTHON_VERSION


@needs_standalone
@needs_older
def test_a_host_with_an_older_python_gets_one_from_an_archive(lab, logins, bare, tmp_path, monkeypatch):
    lab.only_python(bare, OLDER_PYTHON)
    facts = probe(logins, bare)
    assert (facts.python, len(facts.other_pythons)) == (None, 1)
    monkeypatch.setenv("ROTA_OFFLINE", str(tmp_path))
    with pytest.raises(RefusedError, match=re.escape(f"(only {facts.other_pythons[0]})")):
        install(logins, facts)

    archive = tmp_path / f"python-{PYTHON_VERSION}-{facts.architecture}.tar.gz"
    parent, name = os.path.split(os.path.realpath(STANDALONE_PYTHON))
    subprocess.run(["tar", "-I", "gzip -1", "-cf", archive, "-C", parent, name], check=True)
    assert version_running(logins, bare, install(logins, facts)) == PYTHON_VERSION


def test_a_failed_download_points_to_the_offline_folder(logins, bare):
    with pytest.raises(RefusedError, match="uv cannot download") as refusal:
        install(logins, probe(logins, bare))
    assert "ROTA_OFFLINE" in refusal.value.hint


def test_another_platform_gets_wheels_from_the_offline_folder(logins, tmp_path, monkeypatch):
    facts = replace(probe(logins, "h1"), libc="musl", glibc_version=())
    monkeypatch.setenv("ROTA_OFFLINE", str(tmp_path))
    (tmp_path / "wheels").mkdir()
    with pytest.raises(RefusedError, match=r"cannot get wheels for .*musl.*msgspec=="):
        install(logins, facts)

    # The host has glibc really, so these are this machine's libraries under the other platform's tag.
    tag = f"py3-none-musllinux_1_1_{facts.architecture}"
    for name in dependencies.LIBRARIES:
        found = importlib.metadata.distribution(name)
        with zipfile.ZipFile(tmp_path / f"wheels/{name}-{found.version}-{tag}.whl", "w") as wheel:
            for file in found.files:
                if file.parts[0] != ".." and file.suffix != ".pyc":
                    wheel.write(file.locate(), str(file))
            wheel.writestr(f"{name}/from_wheel.py", "")
    installed = install(logins, facts)
    assert logins.run("h1", f"test -e {installed.library}/psutil/from_wheel.py").returncode == 0
    assert version_running(logins, "h1", installed) == PYTHON_VERSION
