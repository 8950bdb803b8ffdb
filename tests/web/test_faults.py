"""Ways in which pages have misled their readers."""

import re

import pytest

from support.clusters import gate, until

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("browser")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def go(page, address):
    page.evaluate("address => location.hash = address", address)


def test_a_job_that_no_node_is_large_enough_for_says_so_and_another_names_who_holds_the_cpus(fresh, visit):
    fresh.serve("--cpus", "8")
    [node] = fresh.client.nodes()
    holder = fresh.shell(gate(), cpus=3)
    wide = fresh.shell("true", cpus=6)
    fresh.client.set_nodes(node.name, cpus=3)
    page = visit(fresh.client, f"#/jobs/{wide}")
    why = page.get_by_role("region", name="Why it waits")
    expect(why).to_contain_text(f"no node is large enough: {node.name} comes closest, with 3 CPUs")
    expect(why).to_contain_text(f"rota alter {wide} --cpus 3")
    expect(why).not_to_contain_text("priority")
    go(page, f"#/jobs/{fresh.shell('true')}")
    expect(why).to_contain_text(f"job {holder} holds the rest")


def test_long_output_is_followed_at_its_end_and_can_be_read_back_and_downloaded(cluster, visit):
    job = cluster.shell(f"echo first; {gate()}; seq 1 2000000; echo last; {gate('never')}")
    page = visit(cluster.client, f"#/jobs/{job}")
    log = page.get_by_role("log")
    expect(log).to_have_text("first")
    (cluster.cwd / "gate").touch()
    until(lambda: b"last" in b"".join(piece.data for piece in cluster.client.logs(job, tail=1)))
    asked = []
    page.on("request", lambda request: "/output" in request.url and asked.append(request))
    expect(log).to_contain_text("2000000\nlast")
    assert len(asked) <= 3
    expect(page.get_by_text("Earlier output is not shown")).to_be_visible()
    oldest = int(log.inner_text().split()[0])
    button(page, "Show earlier").click()
    until(lambda: int(log.inner_text().split()[0]) < oldest)
    numbers = list(map(int, log.inner_text().split()[:-1]))
    assert numbers == list(range(numbers[0], 2_000_001))
    with page.expect_download() as download:
        page.get_by_role("link", name="Download all").click()
    assert download.value.path().read_text() == cluster.client.output(job)


def test_output_that_goes_to_a_file_is_said_to(cluster, visit):
    job = cluster.client.wait(cluster.shell("echo 1", grid="n=a,b", stdout="logs/{n}.out")).id
    page = visit(cluster.client, f"#/jobs/{job}?task=2")
    expect(page.get_by_role("region", name=f"Task {job}.2")).to_contain_text("Its output goes to logs/b.out")
    assert "It wrote nothing" not in page.content()


def test_the_task_pane_stays_on_its_task_and_leaves_an_old_attempt_behind(cluster, visit):
    pause = f"case $ROTA_TASK in 1) {gate('never')};; 2) {gate()};; esac"
    code = f"echo task $ROTA_TASK; {pause}; [ -e mended ] || exec cat no-such"
    job = cluster.shell(code, array="1-2")
    until(lambda: cluster.client.task(f"{job}.1").state == "running")
    page = visit(cluster.client, f"#/jobs/{job}")
    expect(page.get_by_role("log")).to_have_text("task 1")
    (cluster.cwd / "gate").touch()
    expect(page.get_by_role("region", name="Failures by cause")).to_be_visible()
    expect(page.get_by_role("log")).to_have_text("task 1")

    go(page, f"#/jobs/{job}?task=2&attempt=1")
    pane = page.get_by_role("region", name=f"Task {job}.2")
    expect(pane.get_by_role("log")).to_contain_text("No such file")
    (cluster.cwd / "mended").touch()
    button(page, f"Retry task {job}.2").click()
    expect(pane.locator(".badge")).to_have_text("succeeded")
    expect(pane).not_to_contain_text("No such file")
    pane.get_by_role("link", name="Attempt 1").click()
    expect(pane).to_contain_text("This is attempt 1, an earlier one")


def test_a_held_job_that_runs_shows_its_hold_and_a_deleted_one_offers_no_retry(cluster, visit):
    job = cluster.shell(f"{gate()}; false", array="1-2")
    cluster.until_started(job, 2)
    cluster.client.hold(job)
    page = visit(cluster.client, f"#/jobs/{job}")
    expect(page.locator(".heading .badge")).to_have_text(["running", "held"])
    button(page, "Release").click()
    expect(page.locator(".heading .badge")).to_have_text(["running"])
    (cluster.cwd / "gate").touch()
    expect(page.get_by_role("button", name="Retry")).to_have_count(2)
    cluster.client.rm(cluster.client.wait(job))
    page.reload()
    expect(page.get_by_role("region", name=f"Task {job}.1")).to_contain_text("have been deleted")
    expect(page.get_by_role("button", name="Retry")).to_have_count(0)


def test_a_drained_node_that_is_lost_can_be_resumed_and_too_many_cpus_are_asked_about(fresh, visit):
    fresh.configure(lost_after="100ms")
    fresh.serve()
    [node] = fresh.client.nodes()
    page = visit(fresh.client, f"#/nodes/{node.name}")
    page.get_by_label("CPUs to offer").fill("100000")
    button(page, "Set CPUs").click()
    expect(page.get_by_role("dialog")).to_contain_text("offers 2 CPUs. Let it run tasks for 100,000?")
    button(page, "Leave it").click()
    fresh.client.drain(node.name)
    fresh.kill("agent")
    expect(page.locator(".heading .badge")).to_have_text("lost", timeout=30_000)
    button(page, f"Resume {node.name}").click()
    expect(button(page, f"Drain {node.name}")).to_be_visible()
    assert fresh.node(node.name).cpus == 2


@pytest.mark.parametrize("width", [1280, 360])
def test_long_names_are_shown_whole_and_older_jobs_from_the_top(fresh, visit, width):
    fresh.start_server()
    for seed in range(1, 102):
        fresh.client.submit(["true"], name=f"resnet50_imagenet_finetune_seed{seed}")
    page = visit(fresh.client, "#/jobs", viewport={"width": width, "height": 600})
    link = page.get_by_role("link", name="seed101")
    assert link.evaluate(
        "link => link.scrollWidth <= link.clientWidth && link.scrollHeight <= link.clientHeight + 1"
    )
    assert page.evaluate("document.documentElement.scrollWidth") == width
    page.get_by_role("link", name="Older").click()
    expect(page.get_by_role("link", name="seed51")).to_be_in_viewport()
    assert page.evaluate("scrollY") == 0


def test_a_search_takes_any_letter_case_several_words_and_a_task_and_puts_an_exact_id_first(fresh, visit):
    fresh.start_server()
    for name in ("first", "Überprüfung der Daten", "run-1", "U\u0308berpru\u0308fung-1"):
        fresh.client.submit(["true"], name=name, array="1-3")
    page = visit(fresh.client, "#/jobs")
    ids = page.locator("a.job .faint")
    for typed, found in (("überprüfung", "42"), ("daten ÜBER", "2"), ("1", "143"), ("3.2", "3")):
        page.get_by_role("searchbox").fill(typed)
        expect(ids).to_have_text(list(found))
    page.get_by_role("link", name="run-1").click()
    expect(page.get_by_role("region", name="Task 3.2")).to_be_visible()


def test_tiles_causes_and_wrong_addresses_are_in_plain_words_and_signing_out_offline_says_so(fresh, visit):
    fresh.listen()
    fresh.start_agent()
    fresh.client.wait(fresh.shell("false", name="over"))
    job = fresh.shell(f"[ $ROTA_TASK = 1 ] && exit 3; {gate()}", array="1-2", name="limping")
    fresh.shell("true", name="healthy", hold=True)
    until(lambda: fresh.client.show(job).tasks.failed)
    page = visit(fresh.as_user("bob"), ignore_https_errors=True)
    expect(page.get_by_role("link", name="Running tasks")).to_have_text(
        re.compile(r"Running tasks1from 1 user")
    )
    page.get_by_role("link", name="Failed tasks").click()
    expect(page.locator("a.job")).to_have_text([f"{job} limping"])
    page.get_by_role("link", name="limping").click()
    expect(page.locator(".verdict")).to_have_text("nonzero exit code")
    assert "exit_code" not in page.locator("main").inner_text()
    go(page, "#/jobs/abc")
    expect(page.locator("main")).to_contain_text("There is no job abc")
    page.context.set_offline(True)
    button(page, "Sign out").click()
    expect(page.get_by_role("status")).to_contain_text("You are not signed out")
