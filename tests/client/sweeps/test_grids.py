"""Grids, products and tables in JSON. None of this needs a cluster."""

import pytest

from rota.client.submit import drafts, script_directives, scripts
from rota.errors import UsageError
from rota.model.jobs.sweeps import Sweep


def commands(words, **options):
    return [" ".join(argv) for argv in drafts.of_command(words.split(), options).first_commands(100)]


def test_rows_vary_slowest_and_the_array_fastest():
    found = commands(
        "{data} {LR} {}", params=[{"data": "a"}, {"data": "b"}], grid="lr=1, 1e-3", array="08-09"
    )
    assert found == [f"{data} {lr} {seed}" for data in "ab" for lr in ("1", "1e-3") for seed in ("08", "09")]
    assert commands("{} {n}", each=["x", "y"], grid={"n": range(2)}) == ["x 0", "x 1", "y 0", "y 1"]


def test_a_value_may_be_a_range_or_stand_in_quotes():
    assert commands("{n}", grid="n=1..5:2,10") == ["1", "3", "5", "10"]
    assert commands("x{n}", grid='n="1,2","","1-5"') == ["x1,2", "x", "x1-5"]
    assert commands("{path}", grid="path=../a,b") == ["../a", "b"]


def test_a_huge_grid_stays_a_range():
    draft = drafts.of_command(["x"], {"grid": ["a=1..10000", "b=1..5000", "c=u,v"]})
    assert (draft.submission.total, draft.submission.rows) == (100_000_000, [])
    assert Sweep(draft.command).parameters(99_999_998, []) == {"a": "10000", "b": "5000", "c": "u"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"grid": "lr"}, "gives no values"),
        ({"grid": "lr=0.1,,1"}, "empty value"),
        ({"grid": "seed=1-5"}, "could be a range"),
        ({"grid": "lr=0.1..0.5"}, "is no range"),
        ({"grid": "lr=[1,2]"}, "in brackets"),
        ({"grid": "lr=1,2 depth=3,4"}, "another name"),
        ({"grid": "lr=1,2,depth=3,4"}, "another name"),
        ({"grid": ["lr=1", "LR=2"]}, "LR twice"),
        ({"grid": "a=1,2", "params": [{"a": 3}]}, "a twice"),
        ({"grid": {"lr": []}}, "no values"),
        ({"grid": {"lr": "abc"}}, "no list"),
        ({"grid": "=1"}, "cannot be a name"),
        ({"grid": ["a=1..100000", "b=1..100000"]}, "more tasks than the limit"),
        ({"grid": "depth=1,2", "stdout": "{depht}.out"}, "names no column"),
    ],
)
def test_a_slip_in_a_grid_is_refused(options, words):
    with pytest.raises(UsageError, match=words):
        drafts.of_command(["x"], options)


def script(text, **options):
    return script_directives.draft(
        [], options, read=scripts.of_data(f"#!/bin/sh\n{text}\ntrue\n".encode(), "job")
    )


def test_a_grid_on_the_command_line_joins_the_scripts_sweep():
    assert script("#ROTA --grid a=1,2 --grid b=1,2 --array 1-5", grid="b=1,2,3").submission.total == 30
    assert script("#SBATCH -c 1", grid="b=1,2,3").command.batch_compat.array
    with pytest.raises(UsageError, match="knows its tasks by the array"):
        script("#SBATCH --array=1-5", grid="b=1,2,3")


def table(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    return commands("{lr}|{net}", params=tmp_path / name)


@pytest.mark.parametrize("name", ["grid.json", "grid.txt"])
@pytest.mark.parametrize(
    "text",
    [
        '[{"lr": 1e-3, "net": [8, 0.50]}, {"net": null, "lr": true}]',
        '\ufeff\r\n[\r\n  {"lr": 1e-3, "net": [8,0.50]},\r\n  {"lr": true, "net": ""}\r\n]\r\n',
        '{"lr": 1e-3, "net": [8, 0.50]}\n\n{"lr": true, "net": null}\n',
    ],
)
def test_values_in_json_arrive_as_they_were_typed(tmp_path, name, text):
    assert table(tmp_path, name, text) == ["1e-3|[8, 0.50]", "true|"]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.json", '[{"lr": 1},\n{"lr": 2},]', "line 2: this is not JSON"),
        ("a.json", '[{"lr": 1}, {"rate": 2}]', "item 2: it lacks 'lr'"),
        ("a.json", '[{"lr": 1, "lr": 2}]', "'lr' twice"),
        ("a.json", '{"lr": [1, 2]}', "one object with lists"),
        ("a.json", "[1, 2]", "item 1: this is no object"),
        ("a.json", "[]", "no rows"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.txt", "[{'lr': 1}, {'lr': 2}]", "this is not JSON"),
        ("a.YML", "lr\n1\n", "is YAML"),
        ("a.txt", "# runs\n- lr: 1\n  net: a\n- lr: 2\n  net: b\n", "is YAML"),
        ("a.txt", "lr:\n  - 1\n  - 2\n", "is YAML"),
        ("a.txt", "lr: 1\nnet: a\n", "is YAML"),
        ("a.csv", "lr: [1, 2]\nnet: [a, b]\n", "is YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_json_that_is_no_table_and_yaml_are_refused_by_name(tmp_path, name, text, words):
    with pytest.raises(UsageError, match=words):
        table(tmp_path, name, text)
