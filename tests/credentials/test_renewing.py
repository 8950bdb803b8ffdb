"""Reading a credential's file, and when its command is run."""

import os
import time
from types import SimpleNamespace

import pytest

from rota.errors import UsageError
from rota.host import credential_renewal
from rota.host.credential_renewal import Renewer, read_unexpired
from rota.model.jobs.environment import of_submitter
from rota.model.jobs.task_credentials import Source
from rota.pools import kinds

from support import credential_issuer
from support.clusters import alive, lines, pids, until


@pytest.mark.parametrize(
    ("make", "lifetime_s", "kind", "left_s"),
    [
        (lambda: credential_issuer.certificate(900, 600, 9_000), None, "x509", 600),
        (lambda: credential_issuer.certificate(900), 400, "x509", 300),
        (lambda: credential_issuer.token(exp=time.time() + 700), None, "jwt", 700),
        (lambda: credential_issuer.token(sub="ada"), 400, "jwt", 300),
        (lambda: b"\x05\x04 a ticket", 400, "other", 300),
    ],
)
def test_it_expires_at_the_earliest_of_its_dates_and_its_stated_lifetime(
    tmp_path, make, lifetime_s, kind, left_s
):
    path = credential_issuer.write(tmp_path / "proxy", make(), age_s=100)
    credential = read_unexpired(Source(str(path), lifetime_s=lifetime_s))
    assert (credential.kind, credential.data) == (kind, path.read_bytes())
    assert credential.expires_at - time.time() == pytest.approx(left_s, abs=10)
    assert repr(credential.data)[2:12] not in repr(credential)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda path: None, "No such file"),
        (os.mkdir, "directory"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_bytes(b"x" * 300_000), "limit of 256K"),
        (lambda path: path.write_bytes(b"hunter2"), "--credential-lifetime"),
        (lambda path: path.write_bytes(credential_issuer.token(exp=float("nan"))), "does not say when"),
        (lambda path: path.write_bytes(b"eyJa.hunter2.c"), "damaged"),
        (lambda path: path.write_bytes(credential_issuer.certificate(60)[:200]), "damaged"),
        (lambda path: path.write_bytes(credential_issuer.certificate(60, -3_600)), "expired 1h"),
        (lambda path: path.write_bytes(credential_issuer.token(exp=-(10**400))), "expired"),
    ],
)
def test_a_file_that_cannot_serve_is_refused_with_the_cause(tmp_path, make, said):
    make(path := tmp_path / "proxy")
    with pytest.raises(UsageError, match=said) as refusal:
        read_unexpired(Source(str(path)))
    assert "hunter2" not in str(refusal.value)


def renewer(directory, command, data=None, age_s=7_000, **more):
    path = credential_issuer.write(directory / "proxy", data or credential_issuer.certificate(3_000), age_s)
    return Renewer(Source(str(path), command, cwd=str(directory), **more))


@pytest.mark.parametrize(("age_s", "runs"), [(5_000, 0), (7_000, 1)])
def test_the_command_runs_once_a_third_of_the_life_is_left(tmp_path, age_s, runs):
    credential_issuer.write(tmp_path / "next", credential_issuer.certificate(9_000))
    made = renewer(tmp_path, 'echo >> ran; cp next "$X509_USER_PROXY"', age_s=age_s)
    made.look()
    made.look()
    assert (len(lines(tmp_path / "ran")), made.trouble) == (runs, None)
    assert (made.credential.data == (tmp_path / "next").read_bytes()) == bool(runs)


def test_a_failure_backs_off_and_keeps_the_last_good_one(tmp_path):
    command = "date +%s.%N >> ran; echo junk | tee proxy; echo no entry >&2; exit 3"
    made = renewer(tmp_path, command, b"good", lifetime_s=10_000)
    until(lambda: made.look() or len(lines(tmp_path / "ran")) == 3)
    first, second, third = map(float, lines(tmp_path / "ran"))
    assert second - first >= 1 and third - second >= 2
    assert (made.credential.data, made.trouble) == (b"good", "the command ended with status 3: no entry")
    credential_issuer.write(tmp_path / "proxy", b"by hand")
    until(lambda: made.look() or not made.trouble)
    assert made.credential.data == b"by hand"


def test_quick_tries_before_the_expiry_do_not_lengthen_the_wait_after_it(tmp_path, monkeypatch):
    made = renewer(tmp_path, 'cp next "$X509_USER_PROXY"', credential_issuer.certificate(30))
    clock = SimpleNamespace(time=lambda: now)
    monkeypatch.setattr(credential_renewal, "time", clock)
    for left_s in range(30, -3, -1):
        now = made.credential.expires_at - left_s
        made.look()
    assert "status 1" in made.trouble
    credential_issuer.write(tmp_path / "next", credential_issuer.certificate(9_000))
    now += 10
    made.look()
    assert made.trouble is None


def test_a_command_that_gains_no_time_has_failed(tmp_path):
    (made := renewer(tmp_path, "touch proxy")).look()
    assert "no longer-lived" in made.trouble


@pytest.mark.slow
def test_a_command_that_hangs_is_killed_with_its_children(tmp_path):
    (
        made := renewer(
            tmp_path, "sleep 600 & echo $! > pid; wait", credential_issuer.certificate(8), age_s=20
        )
    ).look()
    assert made.trouble == "the command did not finish in 5s"
    until(lambda: not alive(*pids(tmp_path / "pid")))


def test_a_job_from_inside_a_task_does_not_inherit_the_name_of_its_copy():
    environ = {"ROTA_CREDENTIAL": "/slot/copy", "X509_USER_PROXY": "/slot/copy", "BEARER_TOKEN_FILE": "/own"}
    assert of_submitter(environ) == {"BEARER_TOKEN_FILE": "/own"}


@pytest.mark.parametrize(
    ("settings", "said"), [({"renew": "true"}, "no credential"), ({"credential": "proxy"}, "absolute")]
)
def test_a_pools_settings_are_checked(settings, said):
    with pytest.raises(UsageError, match=said):
        kinds.parse("lab", {"kind": "slurm"} | settings)
