import os
import sys
import venv

import pytest
from msgspec.structs import replace

from rota.client.environments.contents import Environment
from rota.errors import RefusedError
from rota.host.environments.relocation import relocate
from rota.model.files.sites import Site
from rota.ssh.probing import Facts

from support import projects

OTHER = "x86_64" if os.uname().machine == "aarch64" else "aarch64"
HOST = Facts("h", 1, 0, 0, "Linux", OTHER, Site(), glibc_version=(2, 36))


def tag_for(architecture):
    return f"cp3{sys.version_info.minor}-abi3-manylinux_2_17_{architecture}"


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    (folder := tmp_path / "wheels").mkdir()
    monkeypatch.setenv("ROTA_OFFLINE", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    projects.write_wheel(folder, "pure")
    projects.write_wheel(folder, "fast", tag=tag_for(os.uname().machine))
    projects.write_wheel(folder, "fast", "2.0", tag_for(OTHER))
    return projects.use_only(folder, monkeypatch)


@pytest.mark.slow
def test_another_architecture_gets_the_same_versions_or_a_refusal(wheels, tmp_path):
    environment = Environment(str(projects.make_environment(tmp_path / "env", "pure", "fast")))
    assert not environment.runs_on(HOST)
    with pytest.raises(RefusedError, match=r"cannot get wheels.*fast==1\.0"):
        environment.files_for(HOST)
    projects.write_wheel(wheels, "fast", tag=tag_for(OTHER))
    files = {os.path.basename(name): file.source for name, file in environment.files_for(HOST).items()}
    with open(files["fast.py"]) as module:
        assert module.read() == f"VERSION, TAG = '1.0', '{tag_for(OTHER)}'"
    assert files["pure.py"].startswith(f"{tmp_path}/env/")


@pytest.mark.slow
def test_a_compiled_package_from_no_index_is_not_taken_from_one(wheels, tmp_path):
    projects.write_wheel(wheels, "fast", tag=tag_for(OTHER))
    own = wheels / f"fast-1.0-{tag_for(os.uname().machine)}.whl"
    with pytest.raises(RefusedError, match=f"fast was compiled for this machine.*{OTHER} with glibc 2.36"):
        Environment(str(projects.make_environment(tmp_path / "env", own))).files_for(HOST)


@pytest.mark.parametrize(
    ("new", "before", "after"),
    [
        ("/new", b"#!/env/bin/python\n/environment /env", b"#!/new/bin/python\n/environment /new"),
        ("/my home", b"#!/env/bin/python\n", b"#!/usr/bin/env python\n"),
        ("/longer", b"\0/env/ssl" + bytes(252) + b"x", b"\0/longer/ssl" + bytes(249) + b"x"),
        ("/longer", b"\0/env/ssl" + bytes(8) + b"x", b"\0/env/ssl" + bytes(8) + b"x"),
    ],
)
def test_a_copy_names_itself_wherever_there_is_room(tmp_path, new, before, after):
    (file := tmp_path / "file").write_bytes(before)
    file.chmod(0o555)
    assert relocate(file, "/env", new)
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (after, 0o555)


def test_beside_the_packages_only_what_they_installed_is_taken(tmp_path):
    venv.create(tmp_path, symlinks=True)
    [site] = tmp_path.glob("lib/*/site-packages")
    files = {site / "a-1.dist-info/RECORD": "../../../share/a/data,,\n", tmp_path / "share/a/data": ""}
    for path, text in (files | {tmp_path / "share/keyring": "secret"}).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    listed = Environment(str(tmp_path)).files_for(
        replace(HOST, architecture=os.uname().machine, glibc_version=(9, 0))
    )
    assert [name for name in listed if name.startswith("share/")] == ["share/a/data"]


def test_condas_packages_are_not_taken_without_their_libraries(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (tmp_path / "conda/conda-meta").mkdir(parents=True)
    (condas := tmp_path / "conda/lib/python3/site-packages").mkdir(parents=True)
    (next(tmp_path.glob("env/lib/*/site-packages")) / "conda.pth").write_text(str(condas))
    with pytest.raises(RefusedError, match="conda's need the rest"):
        Environment(str(tmp_path / "env")).files_for(HOST)
