"""What a runner makes of a command's last words, and of its $ROTA_RESULT."""

import json
import os

import pytest

from rota.runner.reports import error_lines, result_file

TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1\n    f()\n'


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (TRACEBACK + "ValueError: bad shape 3\n", "ValueError: bad shape 3"),
        (TRACEBACK + "lib.Diverged: at step 4\nsrun: error: task 0: Exited\n", "lib.Diverged: at step 4"),
        (TRACEBACK + "KeyError: 1\n\nDuring handling:\n\n" + TRACEBACK + "OSError: no\n", "OSError: no"),
        ("Error in f(x) : \n  no such column\nExecution halted\n", "Error in f(x) : no such column"),
        ('Exception in thread "main" a.B: no\n\tat A.main(A.java:3)\n', 'Exception in thread "main" a.B: no'),
        ("cat: x: No such file or directory\ncleaning up\n", "cat: x: No such file or directory"),
        (" 10%\r 20%\r\x1b[31mout of range\x1b[0m\n\n", "out of range"),
        ("", None),
    ],
)
def test_the_line_that_says_why_is_found(text, line):
    assert error_lines.find(text.encode(), is_mixed=False) == line


def test_open_mpis_notice_that_it_aborts_is_no_cause():
    dashes = b"-" * 74 + b"\n"
    notice = (
        dashes
        + b"Primary job  terminated normally, but 1 process returned\n"
        + b"a non-zero exit code. Per user-direction, the job has been aborted.\n"
        + dashes
    )
    assert error_lines.find(notice, is_mixed=False) is None
    assert error_lines.find(b"cannot open a.dat\n" + notice, is_mixed=False) == "cannot open a.dat"
    assert error_lines.find(notice + dashes + b"rank 1\ndied\n" + dashes, is_mixed=False) == "rank 1 died"


def test_among_ordinary_output_only_a_plain_error_counts():
    assert error_lines.find(b"validation error: 0.3\nepoch 4\n", is_mixed=True) is None
    assert error_lines.find(b"epoch 4\nRuntimeError: no\nbye\n", is_mixed=True) == "RuntimeError: no"


def taken(tmp_path, data):
    (path := tmp_path / "result.json").write_bytes(data)
    report = result_file.take(str(path))
    assert not path.exists()
    return json.loads(report.encoded)


@pytest.mark.parametrize(
    ("data", "values"),
    [
        (b'\xef\xbb\xbf{"a": 1,\r\n "b": "x"}\r\n', {"a": 1, "b": "x"}),
        ('{"größe": 2}'.encode("utf-16"), {"größe": 2}),
        (
            b'{"val": {"loss": NaN, "f": [1, 2]}, "c": -Infinity}',
            {"val.loss": "NaN", "val.f": "[1, 2]", "c": "-Infinity"},
        ),
        (b"0.5\n", {"result": 0.5}),
    ],
)
def test_a_result_is_read_as_programs_write_it(tmp_path, data, values):
    assert taken(tmp_path, data) == values


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"{'a': 1}", "is not JSON"),
        (b'{"a": 1}\n{"a": 2}\n', "more than one value"),
        (b"[1]", "no JSON object"),
        (b"", "is empty"),
        (b'{"a": "\\ud800"}', "not valid Unicode"),
        (b"[" * 50_000, "nested too deeply"),
        (b" " * 70_000 + b"1", "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_result_says_what_is_wrong(tmp_path, data, words):
    [trouble] = taken(tmp_path, data)
    assert words in trouble


def test_a_pipe_in_its_place_does_not_stop_the_runner(tmp_path):
    os.mkfifo(path := tmp_path / "result.json")
    assert "not a regular file" in result_file.take(str(path)).note
    assert result_file.take(str(path)) is None
