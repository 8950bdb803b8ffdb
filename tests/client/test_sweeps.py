import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rota import UsageError
from rota.client import sweeps

CLEAN = (["rate", "label"], [["0.10", "a b"], ["007", "é"]])


def read(tmp_path, content, used=()):
    path = tmp_path / "grid.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return sweeps.read_table(str(path), set(used))


@pytest.mark.parametrize("used", [(), ("rate",)])
@pytest.mark.parametrize(
    "text",
    [
        "rate,label\n0.10,a b\n007,é",
        "\ufeffrate,label\r\n0.10,a b\r\n007,é\r\n",
        "rate,label\r0.10,a b\r007,é\r",
        "rate;label\n0.10;a b\n007;é\n",
        "rate\tlabel\n0.10\ta b\n007\té\n",
        "\n,\nrate,label\n\n0.10,a b\n,\n  \n007,é\n,\n\n",
        " rate\xa0, label \n0.10,a b\n007,é\n",
        "rate, label\n0.10, a b\n007, é\n",
        '"rate","label"\n"0.10","a b"\n"007","é"\n',
        "rate,label,,\n0.10,a b,,\n007,é,,\n",
        ",rate,label\n,0.10,a b\n,007,é\n",
        "sep=;\r\nrate;label\r\n0.10;a b\r\n007;é\r\n",
        "March sweep\nrate,label\n0.10,a b\n007,é\n",
        "March sweep;\nby Ada, for the paper;\n;\nrate;label\n0.10;a b\n007;é\n",
    ],
)
def test_a_file_as_people_save_it_gives_the_tasks_of_a_clean_one(tmp_path, text, used):
    assert read(tmp_path, text, used) == CLEAN


@pytest.mark.parametrize("used", [(), ("rate",)])
@pytest.mark.parametrize(
    ("text", "rows"),
    [("rate;n\n0,5;1\n1,5;2\n", [["0,5", "1"], ["1,5", "2"]]), ("rate\n0,5\n1,5\n", [["0,5"], ["1,5"]])],
)
def test_a_decimal_comma_stays_as_typed(tmp_path, text, rows, used):
    assert read(tmp_path, text, used)[1] == rows


CELLS = st.text('ab1 ,;\t"\n{}$\\é', max_size=5)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_values_that_a_spreadsheet_writes_come_back_unchanged(tmp_path_factory, values, separator):
    rows = [["x", *row] for row in values]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([["id", "left", "right"], *rows])
    assert read(tmp_path_factory.getbasetemp(), text.getvalue()) == (["id", "left", "right"], rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "has no rows"),
        ("a,b\n1,2\n\n3\n", "line 4: .* 1 here, and 2 in the header"),
        ("a,b\n1,2,3\n", "line 2: .* 3 here, and 2 in the header"),
        ('a,b\n"x\ny",2\n1,"open\n3,4\n', "line 4: unexpected end"),
        ("a,A\n1,2\n", "line 1: the column 'A' has the name of an earlier one"),
        ("a,,c\n1,2,3\n", "line 2: column 2 has a value, but no name"),
        ("1,2\n3,4\n", "line 1: these are numbers"),
        ("a,b;c\n1,2;3\n", "line 1: both semicolons and commas"),
        ("name\nSmith, Jo\nDoe, Al\n", "line 1: this could be a title"),
        ("a,b\n1,é\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a\tb\n1\t2\n".encode("utf-16"), "line 1: this is not UTF-8"),
    ],
)
def test_an_unclear_file_gets_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, content)


def test_a_value_that_the_command_happens_to_name_does_not_become_the_header(tmp_path):
    with pytest.raises(UsageError, match="could be line 1, or line 3"):
        read(tmp_path, "metric,seed\nacc,1\nloss,2\nf1,3\n", ["loss"])


def test_each_takes_lines_as_typed_and_skips_empty_ones(tmp_path):
    (tmp_path / "list").write_bytes("\ufeff a b \r\n\r\n  \nx\x0cy,z".encode())
    assert sweeps.read_lines(str(tmp_path / "list")) == [[" a b "], ["x\x0cy,z"]]


def test_an_endless_file_is_refused():
    with pytest.raises(UsageError, match="larger than the limit of 64M"):
        sweeps.read_lines("/dev/zero")
