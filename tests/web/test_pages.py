"""The dashboard in Chromium, against real clusters."""

import contextlib
import re

import msgspec
import pytest

from rota.model.cluster.clouds import Ban, Blame, Cloud, InstanceType, Shape
from rota.model.cluster.pools import PoolSpec, Stage
from rota.model.views import MachineView, PoolView

from support import small_disks
from support.clusters import Cluster, gate, until

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("browser")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_a_sweeps_failed_tasks_are_found_read_and_retried(cluster, visit):
    code = 'if [ $(($ROTA_TASK % 7)) = 0 ] && [ ! -e mended ]; then echo "no input for $ROTA_TASK" >&2; exit 3; fi'
    job = cluster.client.wait(cluster.shell(code, array="1-30", name="leaky-sweep"))
    page = visit(cluster.client)
    page.get_by_role("link", name="Jobs", exact=True).click()
    page.get_by_role("searchbox").fill("LEAKY")
    page.get_by_role("link", name="Failed", exact=True).click()
    expect(page.get_by_role("row")).to_have_count(2)
    page.get_by_role("link", name="leaky-sweep").click()
    expect(page.get_by_role("region", name="Failures by cause")).to_contain_text("4exit code 3")
    expect(page.get_by_role("log")).to_have_text("no input for 7")
    page.get_by_role("link", name="Task 21").click()
    expect(page.get_by_role("log")).to_have_text("no input for 21")
    page.reload()  # the address holds what is shown
    expect(page.get_by_role("log")).to_have_text("no input for 21")
    expect(page.get_by_role("region", name="Attempts by node").locator("rect.failed")).to_have_count(4)
    (cluster.cwd / "mended").touch()
    press(page, "Retry 4 failed")
    expect(page.locator(".heading .badge")).to_have_text("succeeded")
    assert cluster.client.show(job).tasks.succeeded == 30
    page.get_by_role("link", name="Attempt 1").click()
    expect(page.get_by_role("log")).to_have_text("no input for 21")


def test_retry_says_that_it_runs_the_stored_script_and_revives_the_chain(cluster, visit):
    (script := cluster.cwd / "<b>fit.sh").write_text("test -e mended")
    job = cluster.client.submit(script=script, cwd=cluster.cwd).id
    later = cluster.client.wait(cluster.shell("true", after=job)).id
    page = visit(cluster.client, f"#/jobs/{job}")
    expect(page.get_by_role("note")).to_contain_text(f"stored copy of {script}")
    expect(page.get_by_role("note").locator("code")).to_have_text(f"rota retry {job}")
    script.write_text("exit 1")
    (cluster.cwd / "mended").touch()
    press(page, "Retry 1 failed")
    expect(page.get_by_role("status")).to_contain_text(f"job {later} of its chain")
    assert cluster.client.wait(later).state == "succeeded"


def test_output_comes_as_it_is_written_and_the_keyboard_is_enough(cluster, visit):
    job = cluster.shell(f"echo first; {gate()}; echo second; {gate('never')}", name="by-keys")
    page = visit(cluster.client, "#/jobs")
    page.get_by_role("searchbox").wait_for()
    page.keyboard.type("/by-keys")
    expect(page.get_by_role("row")).to_have_count(2)

    def reach(words):
        until(
            lambda: (
                page.keyboard.press("Tab")
                or re.fullmatch(words, page.evaluate("document.activeElement.innerText"))
            )
        )
        page.keyboard.press("Enter")

    reach(f"{job} by-keys")
    expect(page.get_by_role("log")).to_have_text("first")
    (cluster.cwd / "gate").touch()
    expect(page.get_by_role("log")).to_have_text("first\nsecond")
    reach("Cancel")
    reach("Yes, cancel")
    assert cluster.client.wait(job).state == "cancelled"


def test_the_task_grid_of_a_million_tasks_opens_down_to_one(cluster, visit):
    job = cluster.shell("true", array="1-1000000", hold=True)
    cluster.client.cancel(f"{job}.2")
    page = visit(cluster.client, f"#/jobs/{job}")
    caption = page.locator(".caption")
    expect(caption).to_contain_text("Each square is 1,")
    expect(page.get_by_role("region", name="Why it waits")).to_contain_text("held until")
    page.locator("canvas").focus()
    for last in (r"1\d\d\d", "2"):
        expect(caption).to_contain_text(re.compile(rf"Tasks 1.{last}: 1 cancelled"))
        page.keyboard.press("Enter")
    expect(caption).to_contain_text("Task 1: 1 waiting")
    page.keyboard.press("ArrowRight")
    expect(caption).to_contain_text("Task 2: 1 cancelled")
    page.keyboard.press("Enter")
    expect(page.get_by_role("region", name=f"Task {job}.2")).to_contain_text("cancelled")


def test_users_text_stays_text(cluster, visit):
    markup = "<img src=x onerror=alert(1)><b>bold</b>"
    job = cluster.client.submit(
        ["printf", rf"\033[31m{markup}\033[0m\n50%%\r100%%\n"], name=markup, cwd=cluster.cwd
    )
    page = visit(cluster.client, f"#/jobs/{cluster.client.wait(job).id}")
    expect(page.get_by_role("heading", level=1)).to_have_text(markup)
    expect(page.get_by_role("log")).to_have_text(f"{markup}\n100%")
    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(page.get_by_role("link", name=markup)).to_be_visible()
    assert page.locator("main img").count() == 0


def test_actions_follow_permission(fresh, visit):
    fresh.listen()
    fresh.join_simulated_nodes("n:1:4:1")
    fresh.rota(
        "pools", "add", "p", "kind=command", "launch=true", "list=true", "terminate=true", "on_request=true"
    )
    ada, bob = fresh.as_user("ada"), fresh.as_user("bob")
    job = ada.submit(["run", "secret"], array="1-9", env={"TASK_S": "900"}, cwd=fresh.cwd).id

    page = visit(bob, f"#/jobs/{job}", ignore_https_errors=True)
    expect(page.get_by_text("Its output is private")).to_be_visible()
    assert "secret" not in page.content() and page.context.cookies()[0]["secure"]
    for address, words in (
        (f"jobs/{job}", "Attempts by node"),
        ("nodes/n01", f"{job}.4"),
        ("pools", "command"),
    ):
        page.evaluate(f"location.hash = '#/{address}'")
        expect(page.locator("main")).to_contain_text(words)
        assert page.locator("main button").count() == 0

    page = visit(ada, f"#/jobs/{job}?task=2", ignore_https_errors=True)
    press(page, f"Requeue task {job}.2")
    press(page, "Yes, requeue")
    until(lambda: len(ada.task(f"{job}.2").attempts) == 2)
    press(page, "Hold")
    until(lambda: ada.show(job).reason.__struct_config__.tag == "held")
    press(page, "Release")
    expect(page.get_by_role("button", name="Hold")).to_be_visible()

    page = visit(fresh.client, "#/nodes/n01")
    page.get_by_label("CPUs to offer").fill("6")
    press(page, "Set CPUs")
    press(page, "Yes, set CPUs")
    expect(page.get_by_role("img", name="6 of 6")).to_be_visible()
    press(page, "Drain n01")
    until(lambda: fresh.node_state("n01") == "draining")
    press(page, "Resume n01")
    until(lambda: fresh.node_state("n01") == "up")
    page.get_by_role("link", name="Pools").click()
    press(page, "Pause p")
    expect(page.get_by_role("button", name="Resume p")).to_be_visible()
    page.get_by_role("link", name="Usage").click()
    expect(page.get_by_role("row", name="ada")).to_contain_text("100% used")

    phone = visit(fresh.client, viewport={"width": 360, "height": 700}, color_scheme="dark")
    for address in ("", "jobs", f"jobs/{job}", "nodes", "nodes/n01", "pools", "usage"):
        phone.evaluate(f"location.hash = '#/{address}'")
        phone.locator("main .bar").first.wait_for()
        assert phone.evaluate("document.documentElement.scrollWidth") == 360
    assert phone.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 18, 24)"


def test_a_clouds_machines_bans_and_spending_are_shown(cluster, visit):
    """The answer is made here, since a cloud's lab has no way in for a browser."""
    kind = InstanceType("m5.large", 2, 8 << 30)
    machine = MachineView(
        1, "east", 0, 0, Stage.BOOTING, shape=Shape(kind, "ami-1"), user="ada", node="east-1"
    )
    ban = Ban("east", next(iter(Blame)), "ami-bad", 3, 0, 1e10, "it never joined")
    pool = PoolView(
        PoolSpec("east", "ec2", cloud=Cloud((kind,), budget=500)),
        "ready",
        "can start",
        True,
        0,
        [machine],
        [ban],
        12.5,
    )
    page = visit(cluster.client)
    page.route("**/api/v1/pools", lambda route: route.fulfill(body=msgspec.json.encode([pool])))
    page.get_by_role("link", name="Pools").click()
    for words in ("12.50 of 500.00", "ami-badit never joined (3 failures)", "east-1booting", "m5.largeada"):
        expect(page.get_by_role("region", name="east")).to_contain_text(words)


def test_empty_pages_say_what_to_do_and_a_lost_server_is_noticed(fresh, visit):
    fresh.start_server()
    page = visit(fresh.client)
    advice = {
        "Jobs": "rota submit",
        "Nodes": "rota agent",
        "Pools": "rota pools add",
        "Usage": "rota usage",
        "Overview": "rota run",
    }
    for name, words in advice.items():
        page.get_by_role("link", name=name, exact=True).click()
        expect(page.locator("main")).to_contain_text(words)
    fresh.kill("server")
    expect(page.get_by_role("alert")).to_contain_text("Lost the server")
    fresh.start_server()
    fresh.client.submit(["true"], name="after-the-restart")
    expect(page.get_by_role("region", name="Waiting")).to_contain_text("no node is connected")
    expect(page.get_by_role("alert")).to_be_empty()
    page.evaluate("location.hash = '#/jobs/99'")
    expect(page.locator("main")).to_contain_text("There is no job 99")
    press(page, "Sign out")
    expect(page.locator("main")).to_contain_text("Run rota web")


def test_a_full_disk_is_shown_on_every_page(need, tmp_path, visit):
    need(small_disks)
    with (
        small_disks.SmallDisk(tmp_path / "disk", "100M") as disk,
        contextlib.closing(Cluster(disk.path / "home", tmp_path)) as cluster,
    ):
        page = visit(cluster.client, "#/jobs")
        disk.fill()
        expect(page.get_by_role("alert")).to_contain_text("The server's disk is full")
        disk.clear()
        expect(page.get_by_role("alert")).to_be_empty()
