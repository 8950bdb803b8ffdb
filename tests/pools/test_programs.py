import pytest

from rota.errors import RefusedError, UnreachableError
from rota.pools.programs import complaint, run

from support.clusters import alive, until


def test_a_program_gets_only_the_input_and_the_environment_given():
    done = run(["/bin/sh", "-c", 'cat; echo "$A$HOME" >&2; exit 3'], input="in", env={"A": "a"})
    assert (done.returncode, done.stdout, done.stderr) == (3, "in", "a\n")


def test_a_program_that_cannot_start_is_refused_by_name(tmp_path):
    with pytest.raises(RefusedError, match="there is no program no-such-engine"):
        run(["no-such-engine"])
    with pytest.raises(RefusedError, match=f"cannot run {tmp_path}: Permission denied"):
        run([str(tmp_path)])
    with pytest.raises(RefusedError, match="cannot run true: embedded null"):
        run(["true", "\0"])


def test_a_slow_program_is_killed_with_its_children(tmp_path):
    with pytest.raises(UnreachableError, match="sh did not finish in 1 s"):
        run(["sh", "-c", f"sleep 100 & echo $! > {tmp_path}/pid; wait"], timeout_s=1)
    until(lambda: not alive(int((tmp_path / "pid").read_text())))


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (r"echo out; printf 'one\n\n two\n' >&2", "one; two"),
        ("echo out", "out"),
        (r"printf '\377'", "\ufffd"),
        ("exit 4", "sh ended with status 4"),
    ],
)
def test_a_complaint_is_one_line_and_never_empty(code, words):
    assert complaint(run(["sh", "-c", code])) == words
