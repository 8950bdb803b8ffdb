import pytest

from rota.errors import UsageError
from rota.model.cluster.host_patterns import expand
from rota.ssh.hosts import fold, host_name, resolve


@pytest.mark.parametrize(
    ("pattern", "targets"),
    [
        ("ws[08-10]", ["ws08", "ws09", "ws10"]),
        ("z,me@a[1,3], b z", ["z", "me@a1", "me@a3", "b"]),
        ("r[1-2]n[1-3/2].lab", ["r1n1.lab", "r1n3.lab", "r2n1.lab", "r2n3.lab"]),
        ("10.0.0.[1-2],me@fd00::1", ["10.0.0.1", "10.0.0.2", "me@fd00::1"]),
        ("me@corp.example@ws1", ["me@corp.example@ws1"]),
    ],
)
def test_patterns_expand_in_the_order_written(pattern, targets):
    assert expand(pattern) == targets


@pytest.mark.parametrize(
    "pattern",
    [
        "",
        ",",
        "-v",
        "me@-v",
        "-l@ws",
        "a;b",
        "$(a)",
        "ws[1-",
        "ws[]",
        "ws[9-1]",
        "ws[a-c]",
        "ws*",
        "@group",
        "ws:22",
    ],
)
def test_what_is_not_a_host_is_refused_with_a_hint(pattern):
    with pytest.raises(UsageError) as refusal:
        expand(pattern)
    assert refusal.value.hint


@pytest.mark.parametrize(
    "pattern", ["ws[1-99999999999999]", "a[1-999]b[1-999]c[1-999]", "a[1-6000],b[1-6000]"]
)
def test_too_many_hosts_are_refused(pattern):
    with pytest.raises(UsageError, match=r"too many hosts.*10,000"):
        expand(pattern)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
def test_a_host_file_is_read_as_people_save_it(tmp_path, encoding):
    (file := tmp_path / "lab hosts").write_bytes(
        "# lab\r\nb, a  c # café\r\n\r\nme@ws[1-2],\r\n".encode(encoding)
    )
    assert resolve([f"@{file}"]) == resolve([str(file)]) == ["b", "a", "c", "me@ws1", "me@ws2"]


def test_a_bad_source_is_named(tmp_path):
    (file := tmp_path / "hosts").write_text("a\nb|c\n")
    (wide := tmp_path / "wide").write_text("a\nb\n", "utf-16")
    for source, message in [
        (str(wide), "wide is not UTF-8 text"),
        (str(file), "hosts, line 2"),
        (str(tmp_path / "missing"), "cannot read the host file"),
        ("!echo a; exit 3", "exited with 3"),
        ("!true", "empty"),
        ("!echo ws01 4", "line 1: 4 is a number"),
        ("!yes", "too long"),
    ]:
        with pytest.raises(UsageError, match=message):
            resolve([source])


def test_exclusion_ignores_the_user():
    assert resolve(["me@ws[1-3]", "!echo a b"], ["ws2", "you@a", "!echo ws3", "!true"]) == ["me@ws1", "b"]
    with pytest.raises(UsageError, match="every host is excluded"):
        resolve(["a"], ["a"])


def test_names_fold_back():
    assert fold(map(host_name, expand("me@ws[01-03],ws05"))) == "ws[01-03,05]"
    assert sorted(expand(fold(["me@a1", "me@a2", "fd00::1"]))) == ["fd00::1", "me@a1", "me@a2"]
