import datetime
import zipfile

import openpyxl
import pytest

from rota import UsageError
from rota.client.sweeps import sweep_files

GRID = [["rate", "label"], [0.1, "a"], [3, "007"]]
TASKS = (["rate", "label"], [["0.1", "a"], ["3", "007"]])


def xlsx(tmp_path, change=lambda book: None, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(path := tmp_path / "grid.xlsx")
    return str(path)


def ods(tmp_path, *rows):
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    rest = '<table:table-row table:number-rows-repeated="1048000"><table:table-cell table:number-columns-repeated="1024"/></table:table-row>'  # noqa: E501
    with zipfile.ZipFile(path := tmp_path / "grid.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {spaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="one">{body}{rest}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    return str(path)


def cell(shown, kind="string", more=""):
    return f'<table:table-cell office:value-type="{kind}" {more}><text:p>{shown}</text:p></table:table-cell>'


def test_cells_arrive_as_they_were_typed(tmp_path):
    typed = {
        "3": 3.0,
        "0.3": 0.1 + 0.2,
        "1e-05": 0.00001,
        "123456789012345": 123456789012345,
        "TRUE": True,
        "2024-01-02": datetime.date(2024, 1, 2),
        "2024-01-02 03:04:05": datetime.datetime(2024, 1, 2, 3, 4, 5),
        "01:30:00": datetime.time(1, 30),
        "30:00:00": datetime.timedelta(hours=30),
        '007, "é";\nx': '007, "é";\nx',
        "#N/A": "#N/A",
        "": None,
    }
    path = xlsx(tmp_path, grid=[["id", "value"], *(["x", value] for value in typed.values())])
    assert [value for _, value in sweep_files.read_table(path, {"value"})[1]] == list(typed)


def test_titles_comments_and_totals_are_no_tasks(tmp_path):
    rows = [["March sweep"], [], *GRID[:2], ["# too slow, really", 5], GRID[2], ["Total", "=COUNT(A4:A6)"]]
    assert sweep_files.read_table(xlsx(tmp_path, grid=[[None, *row] for row in rows]), set()) == TASKS


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    rows = [["site", "n"], ["gut", 1], [None, 2]]
    path = xlsx(tmp_path, lambda book: book["grid"].merge_cells("A2:A3"), grid=rows)
    assert sweep_files.read_table(path, set())[1] == [["gut", "1"], ["gut", "2"]]


def test_the_sheet_is_the_one_that_is_named_or_has_the_columns(tmp_path, capsys):
    def hide(book):
        book["old"].sheet_state = "hidden"

    path = xlsx(tmp_path, hide, old=[["rate"], [9]], notes=[["by Ada"], ["in March"]], grid=GRID)
    assert sweep_files.read_table(path, {"rate"}) == TASKS
    assert "the tasks come from grid" in capsys.readouterr().err
    assert sweep_files.read_table(f"{path}:old", set()) == (["rate"], [["9"]])
    assert sweep_files.read_lines(f"{path}:Notes") == [["by Ada"], ["in March"]]
    assert sweep_files.read_table(path, set()) == TASKS
    with pytest.raises(UsageError, match="no sheet or section gird"):
        sweep_files.read_table(f"{path}:gird", set())
    with pytest.raises(UsageError, match="line 1: --each takes one column"):
        sweep_files.read_lines(f"{path}:grid")
    with pytest.raises(UsageError, match="several tables: march, april"):
        sweep_files.read_table(xlsx(tmp_path, march=GRID, april=GRID), {"rate"})


def test_a_sample_sheet_may_be_a_workbook(tmp_path):
    path = xlsx(tmp_path, run=[["[Header]"], ["rate", "high"], ["[Data]"], *GRID])
    assert sweep_files.read_table(path, {"rate"}) == TASKS


@pytest.mark.parametrize(
    ("value", "said"),
    [("#DIV/0!", "line 4: rate is #DIV/0!"), ("=A2*2", "line 4: a formula was saved without")],
)
def test_a_formula_without_a_value_is_refused(tmp_path, value, said):
    with pytest.raises(UsageError, match=said):
        sweep_files.read_table(xlsx(tmp_path, grid=[*GRID, [value, "c"]]), {"rate"})


def test_zeros_that_only_a_format_shows_are_pointed_out(tmp_path, capsys):
    def pad(book):
        book["grid"]["A3"].number_format = "000"

    assert sweep_files.read_table(xlsx(tmp_path, pad, grid=GRID), set()) == TASKS
    assert "zeros that only a cell's format" in capsys.readouterr().err


def test_an_open_document_gives_the_same_tasks(tmp_path):
    rows = [
        cell("rate") + cell("label"),
        cell("0,10", "float", 'office:value="0.1"') + cell("a"),
        cell("3", "float", 'office:value="3"') + cell("007"),
    ]
    assert sweep_files.read_table(ods(tmp_path, *rows), set()) == TASKS
    for kind, stored in (("string", 'office:string-value=""'), ("float", 'office:value="0"')):
        error = cell("#DIV/0!", kind, f'table:formula="of:=1/0" {stored} calcext:value-type="error"')
        with pytest.raises(UsageError, match="line 4: rate is #DIV/0!"):
            sweep_files.read_table(ods(tmp_path, *rows, error + cell("c")), {"rate"})


@pytest.mark.parametrize(
    ("far", "said"),
    [("XFD1048576", "cannot be read"), ("ALL99000", "reach too far"), ("XFD1", "too many columns")],
)
def test_a_stray_cell_far_away_is_refused_and_takes_no_memory(tmp_path, far, said):
    path = xlsx(tmp_path, lambda book: book["grid"].__setitem__(far, 1), grid=GRID)
    with pytest.raises(UsageError, match=said):
        sweep_files.read_table(path, set())


def test_a_damaged_or_empty_workbook_is_refused(tmp_path):
    with pytest.raises(UsageError, match="has no rows"):
        sweep_files.read_table(path := xlsx(tmp_path), set())
    with open(path, "r+b") as file:
        file.truncate(2_000)
    with pytest.raises(UsageError, match="cannot be read as a spreadsheet"):
        sweep_files.read_table(path, set())
