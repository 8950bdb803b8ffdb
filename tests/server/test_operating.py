import json
import os
import re
import signal
import subprocess
import sys
import tomllib

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rota.model.dashboard_views import TaskGrid
from rota.net import http
from rota.server import settings
from rota.wire import api

from support.clusters import PATIENCE_S, gate, until
from support.effort import EFFORT


def get(cluster, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(http, "PREFIX", "")
        with http.exchange(cluster.client._connection.address, "GET", path) as reply:
            return reply.read().decode()


def test_metrics_health_and_the_log_tell_what_happened(fresh, monkeypatch):
    fresh.configure(log_file="logs.txt", log_level="DEBUG", log_size="2K")
    fresh.serve()
    failed = fresh.client.wait(fresh.shell("exit 3", array="1-2")).id
    node = fresh.client.nodes()[0].name
    log = (fresh.home / "logs.txt").read_text()
    for words in (
        f"INFO rota.jobs: job={failed} submitted",
        f"job={failed} node={node} an attempt failed: exit code 3",
        "DEBUG",
    ):
        assert words in log
    fresh.shell(gate(), array="1-5")
    text = get(fresh, "/metrics", monkeypatch)
    found = {
        (s.name, *s.labels.values()): s.value
        for family in text_string_to_metric_families(text)
        for s in family.samples
    }
    assert (found["rota_attempts_total", "exit_code"], found["rota_tasks", "waiting"]) == (2, 3)
    assert found["rota_held_cpus", fresh.client.whoami()] == found["rota_capacity_cpus",] == 2
    assert found["rota_commit_seconds_count",] > 0 and found["process_resident_memory_bytes",] > 0
    assert json.loads(get(fresh, "/health", monkeypatch))["status"] == "ok"
    for _ in range(200):
        fresh.shell("true", hold=True)
    assert len(list(fresh.home.glob("logs.txt*"))) == 5


def test_settings_are_reloaded_and_a_bad_edit_changes_nothing(fresh):
    fresh.configure(log_file="log", lost_after="1m")
    fresh.serve()
    fresh.configure(log_file="log", lost_after="90s", output_limit="10B", web_port=1)
    said = fresh.rota("config", "reload").stderr
    assert "changed output_limit, lost_after" in said and "web_port will at the server's next start" in said
    assert "passed the limit of 10B" in fresh.rota("run", "--", "seq", 100).stderr
    before = fresh.rota("config").stdout
    assert tomllib.loads(before)["lost_after"] == "90s"
    for bad, words in (
        ({"lost_afer": "1m"}, "did you mean lost_after?"),
        ({"log_file": "/no/such"}, "cannot be written"),
    ):
        fresh.configure(kill_grace="1s", **bad)
        assert words in fresh.rota("config", "reload", status=2).stderr
        os.kill(fresh.pid("server"), signal.SIGHUP)
        until(lambda words=words: words in (fresh.home / "log").read_text())
        assert fresh.rota("config").stdout == before
    fresh.configure(kill_grace="1s")
    os.kill(fresh.pid("server"), signal.SIGHUP)
    until(lambda: fresh.json("config")["kill_grace"] == "1s")


def test_printed_settings_hide_secrets_and_can_be_read_again(tmp_path):
    (path := tmp_path / "rota.toml").write_text(
        """keep_results = "36h"
        output_limit = "1000001B"
        [pools.own]
        kind = "command"
        cpus = 4
        launch = "start --key hunter2"
        list = "true"
        terminate = "true"
        [pools.east]
        kind = "ec2"
        image = "ami-1"
        instance_types = ["m5.large"]
        endpoint_url = "https://me:hunter2@127.0.0.1:1"
        access_key_id = "hunter2"
        secret_access_key = "hunter2"
        """
    )
    pytest.importorskip("boto3")
    shown = settings.shown(loaded := settings.load(path))
    assert "hunter2" not in json.dumps(shown) and shown.pop("pools")["own"]["cpus"] == 4
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in shown.items()))
    assert settings.load(path) == settings.Settings(**vars(loaded) | {"pools": {}})


def test_lists_are_paged_and_searched(cluster):
    job = cluster.client.wait(
        cluster.shell("[ $(($ROTA_TASK % 3)) != 0 ]", array="10-39", name="100%_Done")
    ).id
    ask, failed, cursor = cluster.client._connection.request, [], 0
    while cursor is not None:
        page = ask(
            "GET", f"/jobs/{job}/tasks", api.TaskPage, {"states": "failed", "cursor": cursor, "limit": 4}
        )
        assert len(page.tasks) <= 4
        failed, cursor = failed + [row.first for row in page.tasks], page.cursor
    assert failed == list(range(12, 40, 3))
    cells = ask("GET", f"/jobs/{job}/picture", TaskGrid, {"cells": 4}).cells
    assert [(c.first, c.last, c.succeeded, c.failed) for c in cells] == [
        (10, 17, 6, 2),
        (18, 25, 5, 3),
        (26, 33, 5, 3),
        (34, 39, 4, 2),
    ]
    held = cluster.shell("true", name="100%_done too", hold=True)
    for search, query, wanted in (
        ("%_do", {}, [held, job]),
        ("0%_D", {"unfinished": True}, [held]),
        ("1_0", {}, []),
    ):
        assert [each["id"] for each in ask("GET", "/jobs", list[dict], {"search": search, **query})] == wanted


@pytest.mark.slow
def test_use_over_time_is_kept_over_a_restart(fresh):
    fresh.serve()
    job = fresh.shell(gate(), cpus=2, mem="100M")
    [curve] = until(lambda: [each for each in fresh.client.curves().curves if each.cpus[-2]], 40)
    assert (curve.cpus[-1], curve.memory_bytes[-1]) == (2, 100 << 20) and 0 < curve.cpus[-2] <= 2
    fresh.client.wait(fresh.client.cancel(job))
    fresh.kill("server")
    fresh.start_server()
    for span in ("hour", "month"):
        [curve] = fresh.client.curves(span).curves
        assert curve.cpus[-1] == 0 and len(curve.cpus) == len(fresh.client.curves(span).starts)
    assert sum(fresh.client.curves().curves[0].cpus) > 0


def test_going_down_ends_an_agent_that_has_not_yet_found_the_new_server(fresh):
    fresh.serve()
    fresh.agent.send_signal(signal.SIGSTOP)
    fresh.kill("server")
    fresh.start_server()
    down = fresh.spawn("down")
    fresh.server.wait(PATIENCE_S)
    fresh.agent.send_signal(signal.SIGCONT)
    assert (down.wait(PATIENCE_S), fresh.agent.wait(PATIENCE_S)) == (0, 0)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(fresh):
    """With no agent nothing runs, and an admin's token can neither add a pool nor stop the server."""
    pytest.importorskip("schemathesis")
    fresh.configure(log_file="log")
    fresh.start_server()
    eve = fresh.as_user("eve", admin=True)
    for _ in range(3):
        eve.submit(["true"], array="1-3")
    origin, token = fresh.client.web_link().partition("/login")[0], fresh.client.login_token(user="eve")
    (fresh.cwd / "schemathesis.toml").write_text("[parameters]\nwait = 0\n")
    options = ["--checks=not_a_server_error", f"--max-examples={3 * EFFORT}", "--seed=1"]
    options += [
        "--phases=coverage,fuzzing",
        "--suppress-health-check=all",
        "--continue-on-failure",
        "--no-shrink",
    ]
    done = subprocess.run(
        [
            f"{sys.prefix}/bin/schemathesis",
            "run",
            f"{origin}/api/v1/openapi.json",
            "-H",
            f"Authorization: Bearer {token}",
            *options,
        ],
        cwd=fresh.cwd,
        env=os.environ | {"NO_PROXY": "*"},
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in (log := (fresh.home / "log").read_text()), log
    assert done.returncode == 0, done.stdout[-6_000:]
    assert int(re.search(r"Tested: (\d+)", done.stdout)[1]) > 50
