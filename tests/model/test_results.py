import csv
import io

import pytest

from rota.errors import UsageError
from rota.model.jobs import notifying
from rota.model.jobs.job import Resources
from rota.model.jobs.tasks import Cause, Ending
from rota.model.results import signatures, sizing, table
from rota.model.results.sizing import Used


def raised(detail):
    return Ending(Cause.EXCEPTION, error_type="ValueError", detail=detail)


@pytest.mark.parametrize(
    ("details", "label"),
    [
        (["bad shape 3", "bad shape 12"], "bad shape <n>"),
        (["expected 3 axes, got 4", "expected 3 axes, got 5"], "expected 3 axes, got <n>"),
        (["rate -0.1 is negative", "rate -1e-05 is negative"], "rate <n> is negative"),
        (["no such file: '/data/a.csv'", "no such file: 'runs/b/x.npy'"], "no such file: '<path>'"),
        (["cannot read 'iris.csv'", "cannot read 'wine.csv'"], "cannot read '<path>'"),
        (["<Net at 0x7f3a>", "<Net at 0x55ee>"], "<Net at <n>>"),
        (["run 3fa85f64-5717-4562 died", "run c9bf9e57-1685-4c89 died"], "run <n> died"),
        (["it used 1.2G", "it used 900M"], "it used <n>"),
        (["bad shape 3", "bad shape 3"], "bad shape 3"),
    ],
)
def test_failures_that_differ_in_numbers_and_paths_are_one_group_with_a_label_true_of_all(details, label):
    endings = list(map(raised, details))
    [signature] = set(map(signatures.of, endings))
    assert signatures.label(signature, endings) == f"ValueError: {label}"


def test_other_words_and_other_exit_codes_are_other_groups():
    assert signatures.of(raised("bad shape 3")) != signatures.of(raised("negative learning rate"))
    assert len({signatures.of(Ending(Cause.EXIT_CODE, code, detail="no")) for code in (1, 2)}) == 2


def test_failures_that_were_stored_by_their_kind_alone_get_no_label_that_is_true_of_only_some():
    assert signatures.label("ValueError", [raised("bad shape 3"), raised("negative rate")]) == "ValueError"


COLUMNS = table.arranged({"lr": True, "task": False}, {"lr": True, "error": True}, has_functions=False)


def test_no_two_columns_share_a_name():
    names = [column.name for column in COLUMNS]
    assert names[2:6] == ["lr", "param.task", "result.lr", "result.error"] and len(set(names)) == len(names)


def in_order(asked, values):
    order = table.Order(asked, COLUMNS)
    return sorted(values, key=lambda value: order.key([0, 0, value]), reverse=order.is_descending)


def test_numbers_sort_as_numbers_and_what_is_missing_comes_last_in_both_directions():
    values = [None, "10", "NaN", 9, "img10", "1e-3", "-Infinity", "img2", "0,25", -1.5]
    numbers = ["-Infinity", -1.5, "1e-3", "0,25", 9, "10"]
    assert in_order("LR", values) == [*numbers, "img2", "img10", "NaN", None]
    assert in_order("-lr", values) == [*numbers[::-1], "img10", "img2", "NaN", None]
    with pytest.raises(UsageError, match="no column 'acc'"):
        in_order("-acc", values)


def test_a_cell_of_csv_stays_text_in_a_spreadsheet_and_a_number_stays_one():
    cells = ["=1+1", "+A1", "-x", "@SUM(A1)", " =1", "\tx", "-0.5", -2, 'a,"b"\nc', None]
    [read] = csv.reader(io.StringIO(table.as_csv([cells])))
    assert read == ["'=1+1", "'+A1", "'-x", "'@SUM(A1)", "' =1", "'\tx", "-0.5", "-2", 'a,"b"\nc', ""]


@pytest.mark.parametrize(
    ("used", "options"),
    [
        (Used(5, 600 << 20, 1_000), ["--mem 1G", "--time 25m"]),
        (Used(5, 5 << 30, 6_000), []),
        (Used(0, 1 << 20, 1), []),
        (Used(5, 8 << 30, 6_000, ran_out_of_memory=True), ["--mem 16G"]),
        (Used(5, 5 << 30, 7_200, ran_out_of_time=True), ["--time 4h"]),
    ],
)
def test_a_request_is_suggested_only_where_it_is_far_from_what_was_used(used, options):
    assert sizing.suggestions(used, Resources(memory_bytes=8 << 30, time_s=7_200)) == options


@pytest.mark.parametrize(
    ("url", "is_allowed"),
    [
        ("slack://a/b/c", True),
        ("NTFYS://user:word@ntfy.example/topic?priority=high", True),
        ("ntfys://ntfy.example.other/topic", False),
        ("ntfys://ntfy.example@other/topic", False),
        ("ntfys://ntfy.example:8080/topic", False),
        ("ntfys://other\\@ntfy.example/topic", False),
        ("json://ntfy.example/", False),
        ("slack://a/b/c?template=secret.json", False),
        ("slack://a/b/c?to=x;template=secret.json", False),
    ],
)
def test_only_the_services_and_hosts_that_an_admin_names_are_allowed(url, is_allowed):
    allowed = list(map(notifying.parse_allowed, ["Slack://", "ntfys://ntfy.example/"]))
    assert (notifying.why_not_allowed(url, allowed) is None) == is_allowed
