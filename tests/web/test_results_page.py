"""A sweep's table and plot, a graph's waiting calls, and files that await delivery."""

import csv
import re

import pytest

from support.clusters import until

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("browser")

TRAIN = r"""
[ $ROTA_PARAM_lr = 10 ] && { echo "FloatingPointError: at step $ROTA_TASK" >&2; exit 1; }
echo "{\"loss\": $ROTA_TASK.5, \"note\": \"=<b>$ROTA_PARAM_net\"}" > $ROTA_RESULT
"""


def test_the_table_sorts_filters_downloads_and_plots(cluster, visit):
    job = cluster.client.wait(cluster.shell(TRAIN, grid=["lr=10,1e-3,0.1,2", "net=a,b,c"])).id
    page = visit(cluster.client, f"#/jobs/{job}")
    expect(page.get_by_role("region", name="Failures by cause")).to_contain_text(
        "at step <n>all 3 have lr=10"
    )
    results = page.get_by_role("region", name="Results")
    tasks = results.locator("td:first-child")
    results.get_by_role("link", name="loss").click()
    expect(tasks).to_have_text([str(task) for task in (*range(4, 13), 1, 2, 3)])
    results.get_by_role("link", name="loss").click()
    expect(tasks).to_have_text([str(task) for task in (*range(12, 3, -1), 1, 2, 3)])
    results.get_by_role("link", name="lr").click()
    expect(tasks).to_have_text([str(task) for task in (*range(4, 13), 1, 2, 3)])
    plot = page.get_by_role("region", name="Plot")
    expect(plot.get_by_role("img", name="loss against lr").locator("circle")).to_have_count(9)
    results.get_by_role("searchbox").fill("los<9")
    expect(results).to_contain_text("There is no column los, only task, state, lr, net")
    results.get_by_role("searchbox").fill("lr=0.001,2 net!=a,c")
    expect(tasks).to_have_text(["5", "11"])
    results.get_by_role("searchbox").fill("net=B loss < 9")
    expect(tasks).to_have_text(["5", "8"])
    expect(results).to_contain_text("=<b>b")
    plot.get_by_label("Parameter").select_option("net")
    page.reload()  # the address holds it all
    dots = plot.get_by_role("img", name="loss against net").locator("circle")
    expect(dots).to_have_count(2)
    dots.last.click()
    expect(page.get_by_role("region", name=f"Task {job}.8")).to_contain_text("lr=0.1 net=b")
    results.get_by_role("searchbox").fill("")
    results.get_by_role("link", name="Failed").click()
    expect(tasks).to_have_text(["1", "2", "3"])
    with page.expect_download() as download:
        results.get_by_role("link", name="Download CSV").click()
    rows = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
    assert len(rows) == 12 and [rows[4][name] for name in ("lr", "loss", "note")] == ["1e-3", "5.5", "'=<b>b"]


def test_a_huge_sweep_says_how_much_of_it_is_in_the_table(cluster, visit):
    job = cluster.shell("true", grid=["a=1..1000", "b=1..1000"], hold=True)
    page = visit(cluster.client, f"#/jobs/{job}")
    expect(page.get_by_role("region", name="Results")).to_contain_text(
        "first 20,000 of 1,000,000", timeout=30_000
    )


def test_a_graphs_waiting_calls_are_shown_while_others_run(cluster, visit):
    def slow(path):
        import os
        import time

        while not os.path.exists(path):
            time.sleep(0.05)

    with cluster.executor() as executor:
        try:
            first = executor.submit(slow, "gate")
            second = executor.submit(repr, first)
            until(first.running)
            page = visit(cluster.client, f"#/jobs/{executor.job}")
            waiting = page.get_by_role("region", name="Waiting for other tasks")
            expect(waiting).to_contain_text(f"call {second.task} waits for its input {first.task}")
            waiting.get_by_role("link", name="2").click()
            expect(page.get_by_role("region", name=f"Task {second.task}")).to_contain_text(
                f"<result of {first.task}>"
            )
        finally:
            (cluster.cwd / "gate").touch()


def test_files_that_await_delivery_are_named(fresh, visit):
    (work := fresh.cwd / "work").mkdir()
    fresh.start_server()
    job = fresh.client.submit(["sh", "-c", "echo 1 > model.bin"], cwd=work, snapshot=True).id
    work.rename(work.with_name("moved"))
    fresh.start_agent()
    page = visit(fresh.client, f"#/jobs/{job}")
    expect(page.get_by_role("note")).to_contain_text(
        re.compile("1 file not yet delivered.*model.bin"), timeout=30_000
    )
