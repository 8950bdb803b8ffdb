import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

import rota
from rota.client.files import size_limits, snapshots
from rota.errors import UsageError
from rota.host.files.archives import Staged
from rota.runner.files.workdir import Workdir


def write(top, files):
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)


def sparse(path, size_bytes):
    path.parent.mkdir(exist_ok=True)
    path.touch()
    os.truncate(path, size_bytes)


def files_in(top):
    return {str(path.relative_to(top)) for path in top.rglob("*") if path.is_file()}


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "project", {"main.py": ""})
    return tmp_path / "project"


@pytest.fixture
def arrive(project, tmp_path_factory):
    """Take a snapshot of the project, and unpack it as a node would."""

    def arrive(**options):
        node = tmp_path_factory.mktemp("node")
        with contextlib.closing(snapshots.take(str(project), snapshots.Contents(**options))) as taken:
            for digest in taken.snapshot.blobs:
                shutil.copyfile(taken.blobs[digest], node / digest)
        Workdir(node / "work", taken.snapshot, node).reset()
        return node / "work", taken

    return arrive


def test_ignore_rules_apply_at_every_level_and_the_submitter_is_told(project, arrive):
    rules = {
        ".gitignore": "*.log\n/top\n!\nout/\nraw/**\n!raw/keep\n*.dat",
        ".rotaignore": "!*.dat",
        "sub/.gitignore": "!keep.log\n/own",
    }
    kept = ["sub/keep.log", "sub/top", "own", "raw/keep", "a.dat", "sub/out"]
    left = ["a.log", "top", "sub/b.log", "sub/own", "out/a", "raw/a", ".git/HEAD", "sub/__pycache__/a.pyc"]
    left += ["env/pyvenv.cfg", "conda/conda-meta/history", "node_modules/a.js", "state/rota.db", "state/key"]
    write(project, rules | dict.fromkeys(kept + left, "x"))
    copy, taken = arrive()
    assert files_in(copy) == {"main.py", *rules, *kept}
    assert taken.notes == [
        "ignored, so only on nodes that have the directory: a.log, conda/, env/, node_modules/ and 6 more"
        " (--send PATH takes one along)"
    ]


KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\n"


def test_secrets_stay_unless_they_are_named(project, arrive):
    named = [".ssh/id_ed25519", "deep/.aws/credentials", ".netrc", ".env", ".env.local", "x509up_u1000"]
    by_content = {"deploy": KEY, "server.pem": KEY, "account.json": f'{{"private_key": "{KEY}"}}'}
    harmless = {
        ".env.example": "",
        "ca.pem": "-----BEGIN CERTIFICATE-----",
        "id_list.txt": "",
        "secret.py": "",
    }
    write(project, dict.fromkeys([*named, "my-token"], "x") | by_content | harmless)
    own = [str(project / "my-token")]
    copy, taken = arrive(secrets=own)
    assert files_in(copy) == {"main.py", *harmless}
    assert taken.notes[0].startswith(
        "may hold secrets, so only on nodes that have the directory: .env, .env.local, .netrc, .ssh/"
    )
    assert files_in(arrive(send=["."], secrets=own)[0]) == {"main.py", *harmless}
    sent = arrive(send=[".ssh", "deploy", "deep"], secrets=own)[0]
    assert files_in(sent) == {"main.py", ".ssh/id_ed25519", "deploy", *harmless}


def test_nothing_hidden_leaves_a_home_directory(project, arrive, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    write(project, {".config/gh/hosts.yml": "x", ".wandb-key": "x", "code/.flake8": ""})
    assert files_in(arrive()[0]) == {"main.py", "code/.flake8"}


def test_what_cannot_travel_is_left_out_and_reported(project, arrive):
    os.mkfifo(project / "pipe")
    (project / "away").symlink_to("..")
    (project / os.fsdecode(b"caf\xe9")).touch()
    copy, taken = arrive()
    assert os.listdir(copy) == ["main.py"]
    assert "away (link leads outside), caf? (name is not UTF-8), pipe (not a regular file)" in taken.notes[0]


def test_a_file_that_is_still_landing_is_not_taken(project, arrive):
    with Staged(project):
        assert files_in(arrive()[0]) == {"main.py"}


def test_an_unchanged_directory_gives_the_same_snapshot_and_closing_spares_originals(project, arrive):
    sparse(project / "large", 1 << 20)
    taken = arrive()[1]
    assert arrive()[1].snapshot.blobs == taken.snapshot.blobs
    assert [path for path in taken.blobs.values() if path.exists()] == [project / "large"]


def test_too_large_a_directory_is_refused_by_naming_the_largest(project):
    sparse(project / "data/huge.h5", 1 << 30)
    with pytest.raises(UsageError, match=r"limit is 256M; largest: data/huge.h5 \(1G\)"):
        snapshots.take(str(project))
    for number in range(50):
        sparse(project / f"frames/{number}", 100 << 20)
    with pytest.raises(UsageError, match=r"largest: frames/ \(4.9G\), data/"):
        snapshots.take(str(project))


def test_too_many_files_are_refused_by_naming_where(project, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_FILES", 20)
    write(project, {f"frames/{number}": "" for number in range(50)})
    with pytest.raises(UsageError, match=r"more than 20 files; most so far: frames/ \(19\)"):
        snapshots.take(str(project))


def test_what_is_sent_is_taken_whatever_the_rules_and_the_size(project, arrive, tmp_path, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_SNAPSHOT_BYTES", 100)
    write(project, {".gitignore": "data/", "data/a": "x" * 200, "data/b": "", "in/a": "x" * 200, "in/b": ""})
    write(tmp_path, {"outside/deep/c": "c", "linked/d": "d"})
    (project / "link").symlink_to(tmp_path / "linked")
    copy, _ = arrive(send=["data/a", str(project / "in/a"), "../outside/deep", "link", "link"])
    assert files_in(copy) == {"main.py", ".gitignore", "data/a", "in/a", "in/b", "deep/c", "link/d"}


@pytest.mark.parametrize(
    ("send", "cause"),
    [
        (["missing"], "no such file"),
        ([""], "cannot send ''"),
        (["../a/main.py"], "would both be main.py"),
        (["../a/x", "../b/x"], "would both be x"),
        (["pipe"], "not a regular file"),
        (["../huge"], "the limit for a file is 16G"),
    ],
)
def test_a_bad_send_is_refused(project, tmp_path, send, cause):
    write(tmp_path, {"a/main.py": "", "a/x": "", "b/x": ""})
    os.mkfifo(project / "pipe")
    sparse(tmp_path / "huge", 17 << 30)
    with pytest.raises(UsageError, match=cause):
        snapshots.take(str(project), snapshots.Contents(send))


def test_the_users_own_modules_go_along_and_nothing_else(project, arrive, tmp_path, monkeypatch):
    write(project, {"src/near.py": ""})
    library = {"far.py": "", "pack/__init__.py": "", "pack/table.csv": "", "pack/a.log": "", "films/a": ""}
    write(tmp_path / "library", library | {".gitignore": "*.log"})
    write(tmp_path / "checkout", {"lib/__init__.py": "", "other.py": ""})
    spec = importlib.util.spec_from_file_location("editable", tmp_path / "checkout/lib/__init__.py")
    monkeypatch.setitem(sys.modules, "editable", importlib.util.module_from_spec(spec))
    installed = [sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(tmp_path / "none.zip")]
    installed.append(os.path.dirname(rota.__path__[0]))
    copy, taken = arrive(module_path=["", str(tmp_path / "library"), *installed, str(project / "src")])
    assert taken.snapshot.python_path == (".", ".rota-modules/0", "src", ".rota-modules/1")
    assert files_in(copy / ".rota-modules/0") == {"far.py", "pack/__init__.py", "pack/table.csv"}
    assert not {"rota", "other.py", "pytest"} & set(os.listdir(copy / ".rota-modules/1"))
    env = {"PYTHONPATH": os.pathsep.join(taken.snapshot.python_path)}
    subprocess.run([sys.executable, "-c", "import near, far, pack, editable"], cwd=copy, env=env, check=True)
