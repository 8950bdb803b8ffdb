import os
import pwd
from types import SimpleNamespace

import pytest

from rota.agent.options import Options
from rota.agent.slots import accounts, user_directories
from rota.errors import RefusedError
from rota.runner.slot_directory import Account

UIDS = {"root": 0, "toor": 0, "daemon": 1, "early": 600, "ada": 1_000, "nobody": 65_534}
OWN = Account(os.getuid(), os.getgid())
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="this needs root")


@pytest.fixture
def choose(monkeypatch, tmp_path):
    def find(name):
        return pwd.struct_passwd((name.lower(), "", UIDS[name.lower()], 0, "", "/", ""))

    monkeypatch.setattr(pwd, "getpwnam", find)
    monkeypatch.setattr(accounts, "_LOGIN_DEFS", tmp_path / "login.defs")
    return lambda owner, *allowed, own_node=False: accounts.choose(
        SimpleNamespace(owner=owner, own_node=own_node), Options(allowed_accounts=allowed)
    )


@pytest.mark.parametrize("owner", ["root", "toor", "daemon", "early", "nobody"])
def test_root_and_system_accounts_are_refused_with_a_way_out(choose, owner):
    with pytest.raises(RefusedError, match=f"--allow-account {owner}"):
        choose(owner, "ada")


@pytest.mark.parametrize("owner", ["eve", "Ada"])
def test_an_unknown_account_is_refused_even_on_its_own_node(choose, owner):
    with pytest.raises(RefusedError, match=f"^has no Unix account {owner}"):
        choose(owner, own_node=True)


def test_only_root_stays_root_on_its_own_node(choose):
    assert choose("root", own_node=True) is None and choose("root", "root") is None
    assert choose("ada", own_node=True).pw_uid == 1_000 and choose("daemon", "daemon").pw_uid == 1
    with pytest.raises(RefusedError):
        choose("daemon", own_node=True)


def test_login_defs_says_where_users_begin_and_what_their_path_is(choose, tmp_path):
    (tmp_path / "login.defs").write_text(
        "#UID_MIN 9\nSYS_UID_MIN 100\nUID_MIN\t500\nENV_PATH PATH=/opt/bin\n"
    )
    assert (choose("early").pw_uid, accounts.login_path()) == (600, "/opt/bin")


@pytest.fixture
def results(tmp_path):
    (results := tmp_path / "results").mkdir()
    return results


def test_a_result_is_moved_out_of_its_users_reach_once(results, tmp_path):
    (results / "a").write_text("value")
    with (results / "a").open("w") as kept_open:
        kept_open.write("value")
        kept_open.flush()
        for _ in range(2):
            user_directories.take_result(OWN, results / "a", tmp_path / "taken/a")
        kept_open.write(" and more")
    assert (tmp_path / "taken/a").read_text() == "value" and not list(results.iterdir())


@pytest.mark.parametrize(
    "swap",
    [
        lambda result, other: result.symlink_to(other),
        lambda result, other: os.mkfifo(result),
        lambda result, other: result.mkdir(),
        lambda result, other: (result.parent.rmdir(), result.parent.symlink_to(other.parent)),
        pytest.param(lambda result, other: (os.chown(other, 1, 1), os.link(other, result)), marks=needs_root),
    ],
    ids=["link", "fifo", "directory", "linked parent", "hard link"],
)
def test_nothing_but_a_plain_file_of_the_users_is_taken(results, tmp_path, swap):
    (other := tmp_path / "a").write_text("secret")
    swap(results / "a", other)
    with pytest.raises(RefusedError, match="something else in its place"):
        user_directories.take_result(OWN, results / "a", tmp_path / "taken/a")
    assert other.read_text() == "secret" and not (tmp_path / "taken").exists()


@needs_root
def test_a_scratch_directory_must_be_open_to_users_and_not_theirs_to_rearrange(tmp_path):
    assert user_directories.flaw("/tmp") is None and "cannot enter" in user_directories.flaw(str(tmp_path))
    tmp_path.chmod(0o777)
    assert "can replace" in user_directories.flaw(str(tmp_path))


@needs_root
def test_user_directories_whose_name_a_user_has_taken_are_not_used_again(tmp_path):
    first = user_directories.UserDirectories(tmp_path / "record").directory("/tmp")
    try:
        assert user_directories.UserDirectories(tmp_path / "record").directory("/tmp") == first
        os.chown(first, 1, 1)
        later = user_directories.UserDirectories(tmp_path / "record")
        assert (second := later.directory("/tmp", "blobs", "1")) and not list(first.iterdir())
        later.remove()
        assert not second.parents[1].exists()
    finally:
        first.rmdir()
