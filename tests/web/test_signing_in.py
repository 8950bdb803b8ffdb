import http.client
import json
from urllib.parse import urlsplit

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import rota
from rota.client.transport.connection import Connection
from rota.model.version import PROTOCOL
from rota.wire.addresses import decode_token


def ask(link, path=None, body=None, **headers):
    parts = urlsplit(link)
    connection = http.client.HTTPConnection(parts.netloc)
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    target = path or f"{parts.path}?{parts.query}"
    connection.request(
        "GET" if body is None else "POST", target, (body is not None and json.dumps(body)) or None, named
    )
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    return response


def sign_in(link):
    return ask(link).getheader("set-cookie").partition(";")[0]


def test_a_personal_clusters_link_signs_in_once(fresh):
    link = fresh.rota("web", "--print-url").stdout.strip()
    assert link.startswith("http://127.0.0.1:") and ask(link, "/api/v1/jobs").status == 403
    assert ask(link, "/api/v1/jobs", authorization=f"Bearer {link.partition('=')[2]}").status == 403
    first, second = ask(link), ask(link)
    assert (first.status, second.status, second.getheader("set-cookie")) == (303, 403, None)
    assert {"httponly", "samesite=strict"} <= set(first.getheader("set-cookie").lower().split("; "))
    cookie = first.getheader("set-cookie").partition(";")[0]
    assert ask(link, "/api/v1/jobs", cookie=cookie).text == "[]"
    assert [token.kind for token in fresh.client.tokens(fresh.client.whoami())] == ["browser"]
    fresh.rota("users", "revoke", fresh.client.whoami())
    assert ask(link, "/api/v1/jobs", cookie=cookie).status == 403


def test_web_opens_a_browser_at_the_job(cluster):
    job = cluster.shell("true")
    (browser := cluster.cwd / "browser").write_text('#!/bin/sh\necho "$1" > opened')
    browser.chmod(0o755)
    cluster.rota("web", f"{job}.1", env={"BROWSER": str(browser)})
    assert (cluster.cwd / "opened").read_text().endswith(f"#/jobs/{job}?task=1\n")


def test_other_origins_cannot_use_the_cookie_and_it_starts_no_code(cluster):
    job, link = cluster.shell("true", hold=True), cluster.client.web_link()
    cookie, own, hold = sign_in(link), link.partition("/login")[0], f"/api/v1/jobs/{job}/hold"
    assert ask(link, hold, {}, cookie=cookie, origin=own).status == 200
    for headers in ({"origin": "http://127.0.0.1:1"}, {"origin": "null"}, {"sec_fetch_site": "same-site"}):
        assert ask(link, hold, {}, cookie=cookie, **headers).status == 403
    for path in ("/jobs", "/tokens", "/web/links", "/users/eve", "/settings/reload", f"/jobs/{job}/alter"):
        assert "a browser may not" in ask(link, f"/api/v1{path}", {}, cookie=cookie, origin=own).text
    script = {"key": "k", "script": {"blob": "0" * 64, "path": None, "interpreter": []}}
    assert "a browser may not" in ask(link, f"/api/v1/jobs/{job}/retry", script, cookie=cookie).text
    target = f"{own.replace('http', 'ws')}/api/v1/jobs/{job}/calls?protocol={PROTOCOL}&client=c"
    token = {"authorization": f"Bearer {cluster.client.login_token()}"}
    with connect(target, additional_headers=token, proxy=None) as accepted:
        assert accepted.response.status_code == 101
    for origin, headers in (("http://127.0.0.1:1", token), (own, {"cookie": cookie})):
        with pytest.raises(InvalidStatus):
            connect(target, origin=origin, additional_headers=headers, proxy=None)


def test_pages_have_a_strict_policy_and_serve_only_their_own_files(cluster):
    link = cluster.client.web_link()
    policy = ask(link, "/").getheader("content-security-policy")
    assert "default-src 'none'" in policy and "unsafe" not in policy and "frame-ancestors 'none'" in policy
    assert ask(link, "/static/app.js").status == 200
    assert {ask(link, path).status for path in ("/static/../errors.py", "/static/%2e%2e/errors.py")} == {404}


def holder_of(token):
    return rota.Client._over(Connection(decode_token("login", token)))


def test_revoking_a_token_ends_what_was_made_with_it_and_nothing_else(cluster):
    stolen, other = cluster.as_user("gus", admin=True), cluster.as_user("gus")
    child = holder_of(stolen.login_token())
    stolen.add_user("hal")
    accomplice, _ = holder_of(stolen.login_token(user="hal")), child.join_token()
    unused, link = stolen.web_link(), other.web_link()
    cookies = [sign_in(each.web_link()) for each in (stolen, child, accomplice, other)]
    assert cluster.client.revoke("gus", stolen.tokens()[0].id) == 8
    assert [ask(link, "/api/v1/jobs", cookie=cookie).status for cookie in cookies] == [403, 403, 403, 200]
    assert (ask(unused).status, ask(link).status) == (403, 303)
    for ended in (stolen, child, accomplice):
        with pytest.raises(rota.DeniedError):
            ended.ls()
    assert [token.kind for token in other.tokens()] == ["login", "browser", "browser"]


def test_nothing_that_a_token_makes_for_its_holder_outlasts_it(cluster, capsys):
    cluster.client.add_user("ida", admin=True)
    brief = holder_of(cluster.client.login_token(user="ida", expires="5m"))
    brief.login_token(), brief.join_token(), brief.web_link(), sign_in(brief.web_link())
    assert "together with the one that you are logged in with" in capsys.readouterr().err
    own, *made = brief.tokens()
    assert [token.expires_at for token in made] == [own.expires_at] * 4
    brief.add_user("jo")
    assert holder_of(brief.login_token(user="jo")).tokens()[0].expires_at > own.expires_at + 86_400


def test_a_connection_closes_when_its_token_expires(cluster):
    job, brief = cluster.shell("true", hold=True), holder_of(cluster.client.login_token(expires="1s"))
    with pytest.raises(rota.DeniedError, match="expired"):
        brief._connection.request_once("GET", f"/jobs/{job}", dict, {"wait": 50})
