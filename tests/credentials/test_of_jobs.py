"""A job's credential, from its submitter's file to its running tasks."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import rota
from rota.client.transport.connection import Connection
from rota.model.jobs.task_credentials import TaskCredential
from rota.wire.addresses import decode_token
from rota.wire.api import Renewal

from support import credential_issuer, unix_accounts
from support.clusters import gate, lines, until

RENEW = f"{sys.executable} {credential_issuer.__file__}"
DUE = 86_400  # as an age
# A task that says where its copy is, and goes on until it is told.
WATCHED = f"echo $ROTA_CREDENTIAL > where; {gate()}"


def keepers(directory):
    """Those that this test started."""
    return [
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if "credential_keeper import" in " ".join(process.info["cmdline"] or ())
        and (process.info["environ"] or {}).get("XDG_STATE_HOME") == str(directory / "state")
    ]


def copy_in(directory):
    return Path(until(lambda: lines(directory / "where"))[0])


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_a_running_task_gets_one_renewal_after_another_and_nothing_outlasts_the_job(cluster, tmp_path):
    credential_issuer.write("proxy", credential_issuer.certificate(8, 600))
    code = f'[ "$X509_USER_PROXY" = "$ROTA_CREDENTIAL" ] && {WATCHED}'
    job = cluster.rota("submit", "--credential", "proxy", "--renew", f"{RENEW} 3", "--", "sh", "-c", code)
    copy, seen = copy_in(tmp_path), set()
    until(lambda: seen.add(copy.read_bytes()) or len(seen) == 3)
    assert all(b"PRIVATE KEY" in data and data.endswith(b"END CERTIFICATE-----\n") for data in seen)
    assert copy.stat().st_mode & 0o777 == 0o600 and keepers(tmp_path)
    Path("gate").touch()
    cluster.rota("wait", job.stdout.strip())
    until(lambda: not copy.exists() and not keepers(tmp_path))


def test_waiting_jobs_share_one_keeper_which_ends_with_the_last(cluster, tmp_path):
    credential_issuer.write("proxy", credential_issuer.certificate(600), DUE)
    options = {"credential": "proxy", "renew": f"echo >> ran; {gate()}; {RENEW} 9000", "hold": True}
    jobs = [cluster.shell("cat $ROTA_CREDENTIAL", **options) for _ in range(3)]
    Path("gate").touch()
    until(lambda: cluster.client.show(jobs[0]).credential.expires_at > time.time() + 8_000)
    for job in reversed(jobs):
        until(lambda: len(keepers(tmp_path)) == 1)
        assert cluster.client.show(job).state == "held"
        cluster.client.release(job)
        cluster.client.wait(job)
        assert cluster.client.output(job) == Path("proxy").read_text()
    until(lambda: not keepers(tmp_path))
    assert len(lines(Path("ran"))) == 1


@pytest.mark.slow
def test_a_job_whose_renewal_fails_is_held_with_the_reason_until_it_succeeds(cluster):
    credential_issuer.write("proxy", credential_issuer.certificate(5))
    renew = f"[ -e mended ] || {{ echo the server said no >&2; exit 1; }}; {RENEW} 600"
    job = cluster.shell(f"echo >> ran; {gate()}", array="1-2", max_running=1, credential="proxy", renew=renew)
    until(lambda: "its credential has expired" in (cluster.client.show(job).message or ""))
    Path("gate").touch()
    until(lambda: cluster.client.show(job).state == "held")
    until(lambda: "status 1: the server said no" in cluster.rota("show", job).stdout)
    assert "held until `rota renew`" in cluster.rota("why", job).stdout
    assert f"rota renew {job}" in cluster.rota("release", job, status=1).stderr
    assert "the server said no" in cluster.rota("renew", job, status=1).stderr
    assert len(lines(Path("ran"))) < 2
    Path("mended").touch()
    detail = cluster.client.wait(job, timeout=60)
    assert (detail.state, detail.credential.trouble) == ("succeeded", None)


def test_a_warm_worker_sees_a_token_that_something_else_has_refreshed(cluster, monkeypatch):
    def look():
        return os.getpid(), os.environ.get("BEARER_TOKEN"), Path(os.environ["BEARER_TOKEN_FILE"]).read_bytes()

    monkeypatch.setenv("BEARER_TOKEN", "stale")
    credential_issuer.write("token", first := credential_issuer.token(exp=time.time() + 40))
    with cluster.executor(credential="token", max_running=1) as executor:
        pid, *seen = executor.submit(look).result()
        assert seen == [None, first]
        credential_issuer.write("token", second := credential_issuer.token(exp=time.time() + 600))
        until(lambda: executor.submit(look).result() == (pid, None, second))


def test_a_file_with_a_stated_lifetime_is_renewed_too(cluster, tmp_path):
    credential_issuer.write("ticket", b"old", age_s=3_000)
    cluster.shell(WATCHED, credential="ticket", credential_lifetime="1h", renew="printf new > ticket")
    until(lambda: copy_in(tmp_path).read_bytes() == b"new")


def test_a_renewal_reaches_a_task_whose_agent_and_server_were_killed(fresh, tmp_path):
    credential_issuer.write("proxy", credential_issuer.certificate(600), DUE)
    job = fresh.serve().shell(WATCHED, credential="proxy", renew=f"{gate('back')}; {RENEW} 9000")
    copy = copy_in(tmp_path)
    fresh.kill("agent")
    fresh.kill("server")
    Path("back").touch()
    fresh.start_server()
    until(lambda: fresh.client.show(job).credential.expires_at > time.time() + 8_000)
    fresh.start_agent()
    until(lambda: copy.read_bytes() == Path("proxy").read_bytes())
    Path("gate").touch()
    fresh.client.wait(job)
    assert fresh.causes(job) == ["success"]


@pytest.mark.slow
def test_one_that_expired_while_the_cluster_was_down_starts_nothing_until_rota_renew(fresh, tmp_path):
    fresh.configure(keep_results="2s")
    fresh.start_server()
    credential_issuer.write("ticket", b"first-secret")
    job = fresh.shell("cp $ROTA_CREDENTIAL got", credential="ticket", credential_lifetime="4s")
    expires_at = fresh.client.show(job).credential.expires_at
    fresh.rota("down")
    until(lambda: not keepers(tmp_path) and time.time() > expires_at)
    assert fresh.serve().client.show(job).state == "held"
    assert "expired" in fresh.rota("renew", job, status=2).stderr
    credential_issuer.write("other", b"second-secret")
    fresh.rota("renew", job, "--credential", "other", "--credential-lifetime", "1h")
    fresh.client.wait(job)
    assert Path("got").read_bytes() == b"second-secret"
    until(lambda: fresh.client.show(job).results_expired)
    fresh.rota("down")
    fresh.server.wait()
    assert not any(b"-secret" in path.read_bytes() for path in fresh.home.rglob("*") if path.is_file())


def test_a_retry_with_an_expired_one_is_renewed_first(cluster, tmp_path):
    credential_issuer.write("proxy", credential_issuer.certificate(3))
    renew = f"[ -e mended ] && {RENEW} 600"
    job = cluster.shell("[ -e mended ] && cat $ROTA_CREDENTIAL", credential="proxy", renew=renew)
    expires_at = cluster.client.wait(job).credential.expires_at
    until(lambda: not keepers(tmp_path) and time.time() > expires_at)
    Path("mended").touch()
    cluster.client.retry(job)
    assert cluster.client.wait(job).credential.expires_at > expires_at
    assert cluster.client.output(job) == Path("proxy").read_text()


def test_what_cannot_work_is_refused(cluster):
    credential_issuer.write("proxy", credential_issuer.certificate(-60))
    assert "expired" in cluster.rota("submit", "--credential", "proxy", "--", "true", status=2).stderr
    assert "there is none" in cluster.rota("submit", "--renew", "true", "--", "true", status=2).stderr
    with pytest.raises(rota.RefusedError, match="has no credential"):
        cluster.client.renew(cluster.shell("true", hold=True))
    with pytest.raises(rota.UsageError, match="limit"):
        huge = Renewal("0" * 32, TaskCredential(b"x" * 300_000, "other", 0, time.time() + 60))
        cluster.client._connection.request("POST", "/proxies", int, body=huge)


def test_nobody_else_can_replace_it_not_even_an_admin(fresh):
    credential_issuer.write("proxy", credential_issuer.certificate(600))
    fresh.start_server()
    job = fresh.client.show(fresh.shell("true", credential="proxy", hold=True))
    forged = TaskCredential(b"forged", "other", 0, time.time() + 9_000)
    for name, admin in (("bob", False), ("eve", True)):
        fresh.client.add_user(name, admin=admin)
        other = Connection(decode_token("login", fresh.client.login_token(user=name)))
        assert other.request("POST", "/proxies", int, body=Renewal(job.credential.source, forged)) == 0
        with pytest.raises(rota.DeniedError):
            other.request("POST", "/proxies", int, body=Renewal(job.credential.source, forged, job=job.id))
    assert fresh.client.show(job).credential == job.credential


def test_under_a_root_server_and_agent_it_is_renewed_and_read_by_its_owner_alone(need, fresh):
    need(unix_accounts)
    with unix_accounts.Accounts() as box:
        fresh.home, home = box.home("root") / "cluster", box.home("ada")
        fresh.client = rota.Client(fresh.home)

        def by(name, *words, **options):
            state = {"XDG_STATE_HOME": str(box.home(name))}
            return fresh.rota(*words, program=box.rota(name), env=state, **options)

        for daemon in (["server"], ["agent", "--cpus", "2"]):
            fresh.spawn(*daemon, program=box.rota(), stderr=subprocess.DEVNULL)
            until(lambda daemon=daemon: fresh.pid(daemon[0]))
        until(lambda: fresh.node_state() == "up")
        shutil.copy(credential_issuer.__file__, home)
        credential_issuer.write(home / "proxy", credential_issuer.certificate(600), DUE)
        (roots := box.directory / "roots").write_text("untouched")
        renew = f"id -un > renewer; {gate('linked')}; {sys.executable} credential_issuer.py 9000"
        code = f"ln -sf {roots} $ROTA_CREDENTIAL; touch linked; {WATCHED}"
        job = by(
            "ada", "submit", "--credential", "proxy", "--renew", renew, "--", "sh", "-c", code
        ).stdout.strip()
        copy = copy_in(home)
        until(lambda: copy.read_bytes() == (home / "proxy").read_bytes())
        assert (lines(home / "renewer"), roots.read_text()) == (["ada"], "untouched")
        assert (copy.lstat().st_uid, copy.lstat().st_mode & 0o777) == (unix_accounts.UIDS["ada"], 0o600)
        assert "denied" in box.shell("bob", f"cat {copy} 2>&1 || true")
        assert json.loads(by("bob", "show", "--json", job).stdout)["credential"] is None
        for name in ("bob", "root"):
            assert "only ada" in by(name, "renew", job, status=1).stderr
        by("ada", "renew", job)
        assert not any(
            b"credential_issuer.py 9000" in path.read_bytes() for path in fresh.home.glob("rota.db*")
        )
        (home / "gate").touch()
        by("ada", "wait", job)
        until(lambda: not copy.exists() and not box.processes("ada"))
        fresh.close()
