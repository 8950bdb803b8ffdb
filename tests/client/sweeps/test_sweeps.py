import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rota import UsageError
from rota.client.sweeps import sweep_files

CLEAN = (["rate", "label"], [["0.10", "a b"], ["007", "é"]])


def read(tmp_path, content, used=()):
    path = tmp_path / "grid.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return sweep_files.read_table(str(path), set(used))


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


@pytest.mark.parametrize("used", [(), ("rate",)])
@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("# rate, in Hz\nrate,label\n0.10,a b\n007,é\n", "1 comment row (line 1)"),
        ("#rate,old\nrate,label\n0.10,a b\n007,é\n", "1 comment row (line 1)"),
        ("# x\n" * 80 + "rate,label\n0.10,a b\n007,é\n", "80 comment rows"),
        (
            'rate,label\n0.10,a b\n# too slow,"see; notes\n#5,c\n007,é\n#end\n',
            "3 comment rows (lines 3, 4, 6)",
        ),
        ("rate, label\n#5,c\n0.10, a b\n007, é\n", "1 comment row"),
        (',rate,label\n,0.10,a b\n"# a, b",,\n,#5,c\n,007,é\n', "2 comment rows"),
        ("rate,label\n(1/s),\n0.10,a b\n007,é\n", "1 units row (line 2)"),
        ("rate,label\n0.10,a b\nrate,label\n007,é\n", "1 repeated header row (line 3)"),
        ("rate,label\n0.10,a b\n007,é\n\nTotal,\n", "line 5: skipped the last row, Total"),
        ("rate,label\n0.10,a b\n007,é\nGrand total,2\n", "skipped the last row"),
    ],
)
def test_rows_that_are_no_tasks_are_skipped_and_counted(tmp_path, capsys, text, said, used):
    assert read(tmp_path, text, used) == CLEAN
    assert said in capsys.readouterr().err


@pytest.mark.parametrize("used", [(), ("sampleid",), ("#sampleid",), ("site",)])
def test_a_header_may_start_with_a_hash(tmp_path, capsys, used):
    text = "# study 7\n#SampleID\tsite\n#q2:types\tcategorical\nS01\tgut\n#S02\tgut\nS03\tskin\n"
    assert read(tmp_path, text, used) == (["#SampleID", "site"], [["S01", "gut"], ["S03", "skin"]])
    assert "skipped 3 comment rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "firsts"),
    [
        ("c,n\n#ff0000,1\n#00ff00,2\n", ["#ff0000", "#00ff00"]),
        ("c,n\nred,1\n# pale ones,\n#00FF00,2\n#fff,3\n#blue,4\n", ["red", "#00FF00", "#fff"]),
        ("colour\n#f00\nteal\n", ["#f00", "teal"]),
        ("tag,n\n#rust,1\n# old\n#go,2\n", ["#rust", "#go"]),
        ("id,n\n123455,1\n#123456,2\n", ["123455"]),
        ("well,n\n#A01,1\nG01,2\n", ["G01"]),
        ("id,n\n#N/A,1\nS2,#2\n", ["#N/A", "S2"]),
        ("#,n\n1,a\n2,b\n", ["1", "2"]),
        ("# x,y\n1.5,2\n3,4\n", ["1.5", "3"]),
    ],
)
def test_a_hash_starts_a_value_in_a_column_of_such_values(tmp_path, text, firsts):
    assert [row[0] for row in read(tmp_path, text)[1]] == firsts


def test_a_last_row_named_total_is_a_task_only_if_it_looks_like_one(tmp_path, capsys):
    assert len(read(tmp_path, 'id,reads\na,"1,200"\nb,30\nTotal,"1,230"\n')[1]) == 2
    assert len(read(tmp_path, "rna,depth\npolyA,5\nsmall,5\ntotal,5\n")[1]) == 3
    assert "line 4: the last row, total, becomes a task" in capsys.readouterr().err


def test_a_row_of_units_is_skipped_but_not_a_task_that_has_words_for_numbers(tmp_path):
    assert len(read(tmp_path, "id,dose,time\n,mg,h\na,1,2\nb,3,4\n")[1]) == 2
    assert len(read(tmp_path, "id,dose,time\nbase,none,auto\na,1,2\nb,3,4\n")[1]) == 3


def test_a_last_row_that_may_be_a_footnote_is_pointed_out(tmp_path, capsys):
    assert len(read(tmp_path, "id,dose\na,1\nSource: lab book,\n")[1]) == 2
    assert "line 3: the last row, Source: lab book, becomes a task" in capsys.readouterr().err


def test_a_used_column_is_checked_for_errors_and_stray_spaces(tmp_path, capsys):
    text = "id,ratio\nS1 ,#DIV/0!\n"
    assert read(tmp_path, text, ["id"])[1] == [["S1 ", "#DIV/0!"]]
    assert "line 2: id is 'S1 '" in capsys.readouterr().err
    with pytest.raises(UsageError, match="line 2: ratio is #DIV/0!"):
        read(tmp_path, text, ["ratio"])


SAMPLE_SHEET = """[Header],,
FileFormatVersion,2,
Description,first run,
,,
[Reads],,
Read1Cycles,151,
[BCLConvert_Data],,
Sample_ID,Index,Description
S1,ACGT,gut
S2,TTGA,skin
,,
[Cloud_Settings],,
GeneratedVersion,1.9,
[Cloud_Data],,
Sample_ID,ProjectName,
S1,p,
S2,q,
"""


@pytest.mark.parametrize("used", [(), ("sample_id",), ("description",), ("sample_id", "index")])
@pytest.mark.parametrize(
    "text",
    [
        SAMPLE_SHEET,
        "\ufeff" + SAMPLE_SHEET.replace(",", ";").replace("\n", "\r\n"),
        SAMPLE_SHEET.replace(",,\n", "\n").replace(",\n", "\r"),
        SAMPLE_SHEET.replace("BCLConvert_", "").partition("[Cloud_")[0],
    ],
)
def test_a_sample_sheet_gives_its_samples(tmp_path, text, used):
    rows = [["S1", "ACGT", "gut"], ["S2", "TTGA", "skin"]]
    assert read(tmp_path, text, used) == (["Sample_ID", "Index", "Description"], rows)


def test_another_section_is_chosen_by_its_columns_or_its_name(tmp_path):
    cloud = (["Sample_ID", "ProjectName"], [["S1", "p"], ["S2", "q"]])
    assert read(tmp_path, SAMPLE_SHEET, ["sample_id", "projectname"]) == cloud
    assert sweep_files.read_table(f"{tmp_path}/grid.csv:Cloud_Data", set()) == cloud
    with pytest.raises(UsageError, match="several tables: Other_Data, Cloud_Data"):
        read(tmp_path, SAMPLE_SHEET.replace("BCLConvert", "Other"))
    with pytest.raises(UsageError, match="line 10: the number of values differs"):
        read(tmp_path, SAMPLE_SHEET.replace("skin", "skin,arm"))


def test_each_takes_lines_without_the_spaces_around_them_or_comments(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("#draft#", "spaced "):
        (tmp_path / name).touch()
    (tmp_path / "list").write_bytes("\ufeff a b \t\r\n\r\n  \n#S02\n#draft#\nspaced \nx\x0cy,z".encode())
    assert sweep_files.read_lines("list") == [["a b"], ["#draft#"], ["spaced "], ["x\x0cy,z"]]
    assert "skipped 1 comment row (line 4)" in capsys.readouterr().err
    (tmp_path / "list").write_text("# reds\n#ff0000\n#800\n")
    assert sweep_files.read_lines("list") == [["#ff0000"], ["#800"]]


def test_placeholders_work_in_variables(cluster, monkeypatch):
    monkeypatch.setenv("PASSED", "{lr} {}")
    (cluster.cwd / "grid.tsv").write_text("#id\tlr\na\t0.1\nb\t{id}\n")
    code = 'echo "$1 $ROTA_PARAM_id $RUN $PASSED"'
    options = ["--params", "grid.tsv", "--env", "RUN=lr{lr}-{}-${lr}", "--env", "PASSED"]
    said = cluster.rota("run", *options, "--", "sh", "-c", code, "-", "{id}").stdout
    assert sorted(said.splitlines()) == ["a a lr0.1-1-${lr} {lr} {}", "b b lr{id}-2-${lr} {lr} {}"]
    with pytest.raises(UsageError, match="names no column"):
        cluster.shell("true", params=[{"rate": 1}], env={"RUN": "{rates}"})


def test_an_endless_file_is_refused():
    with pytest.raises(UsageError, match="larger than the limit of 64M"):
        sweep_files.read_lines("/dev/zero")
