import fcntl
import os
import platform
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from rota.errors import RefusedError
from rota.host.environments import store
from rota.host.environments.building import build
from rota.host.environments.store import hold, sweep

VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


@pytest.fixture
def env(tmp_path):
    """A job's variables, under which uv sees one wheel and no network."""
    (wheels := tmp_path / "wheels").mkdir()
    with zipfile.ZipFile(wheels / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "ANSWER = 42")
        wheel.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    return {
        "PIP_FIND_LINKS": f"{tmp_path} {wheels}",
        "UV_NO_INDEX": "1",
        "UV_OFFLINE": "1",
        "UV_PYTHON_DOWNLOADS": "never",
        "UV_CACHE_DIR": str(tmp_path / "cache"),
    }


@pytest.fixture
def root(tmp_path):
    return tmp_path / "environments"


def evaluate(environment, expression):
    code = f"import sys, tiny; print({expression})"
    return subprocess.check_output([environment / "bin/python", "-c", code], text=True).strip()


@pytest.mark.parametrize("version", [VERSION, ">=3.9, <4"])
def test_packages_are_installed_for_this_interpreter_if_it_fits(root, env, version):
    environment = build(root, version, ["tiny>=1"], env)
    assert evaluate(environment, "tiny.ANSWER, sys.version") == f"42 {sys.version}"


def test_concurrent_builds_share_one_environment_and_later_ones_need_no_uv(root, env, monkeypatch):
    with ThreadPoolExecutor() as pool:
        (environment,) = set(pool.map(lambda _: build(root, VERSION, ["tiny"], env), range(4)))
    monkeypatch.setenv("ROTA_UV", str(root / "missing"))
    assert evaluate(build(root, VERSION, ["tiny", "tiny"], env), "sys.prefix") == str(environment)
    with pytest.raises(RefusedError, match="ROTA_UV"):
        build(root, VERSION, [], env)


def test_an_interrupted_build_is_done_again(root, env):
    environment = build(root, VERSION, ["tiny"], env)
    (environment / ".rota-ready").unlink()
    next(environment.rglob("tiny.py")).unlink()
    assert evaluate(build(root, VERSION, ["tiny"], env), "tiny.ANSWER") == "42"


@pytest.mark.parametrize(
    ("version", "package", "cause"),
    [
        (VERSION, "tiny>=2", "cannot install tiny>=2: .*No solution"),
        (VERSION, " --upgrade", "not a package"),
        (">=3.99", "tiny", "cannot get Python >=3.99: .*3.99"),
        ("/bin/python", "tiny", "not a Python version"),
    ],
)
def test_a_failure_says_why_and_leaves_no_environment(root, env, version, package, cause):
    with pytest.raises(RefusedError, match=cause):
        build(root, version, [package], env)
    sweep(root, 3_600)
    assert list(root.glob("*")) == []


def age(*environments):
    for path in environments:
        os.utime(path / ".rota-ready", (0, 0))


def test_a_sweep_spares_what_is_in_use_or_was_used_lately(root, env):
    stale, busy, used = (build(root, VERSION, [name], env) for name in ("tiny", "tiny>0", "tiny<2"))
    age(stale, busy, used)
    build(root, VERSION, ["tiny<2"], env)
    hold(busy)
    sweep(root, 3_600)
    assert set(root.glob("*/")) == {busy, used}


def test_a_host_that_sees_no_locks_removes_nothing_that_another_uses_or_builds(root, env, monkeypatch):
    busy = build(root, VERSION, ["tiny"], env)
    building = store.new(root, store.name_for("more"))
    age(busy)
    hold(busy)
    sweep(root, 3_600)  # by the host that holds it
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    sweep(root, 3_600)
    assert set(root.glob("*/")) == {busy, building}
    os.utime(building, (0, 0))
    sweep(root, 3_600)
    assert set(root.glob("*/")) == {busy}


@pytest.mark.slow
def test_hosts_that_differ_keep_their_environments_apart_in_one_home(root, env, monkeypatch):
    first = build(root, VERSION, ["tiny"], env)
    with monkeypatch.context() as other_host:
        other_host.setattr(platform, "machine", lambda: "riscv64")
        assert build(root, VERSION, ["tiny"], env) != first
    (first / "bin/python").unlink()
    (first / "bin/python").symlink_to("/only/on/the/first/host")
    assert evaluate(build(root, VERSION, ["tiny"], env), "tiny.ANSWER") == "42"
    assert (first / ".rota-ready").exists() and any(first.rglob("tiny.py"))
