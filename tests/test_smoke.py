"""A little of everything that leans on a library. `.ci/lowest` runs this on the oldest that are allowed."""

import importlib
import pkgutil
import ssl
import urllib.parse
import urllib.request

import pytest

import rota
from rota.client.transport.connection import Connection
from rota.wire.addresses import decode_token

_EXTRAS = {"IPython", "boto3", "botocore", "joblib", "kubernetes", "psycopg", "ray"}


def test_every_module_can_be_imported():
    for module in pkgutil.walk_packages(rota.__path__, "rota."):
        if not module.name.endswith(("__main__", "migrations.env")):  # importing these runs them
            try:
                importlib.import_module(module.name)
            except ModuleNotFoundError as error:
                assert error.name in _EXTRAS


@pytest.mark.cold_start
def test_commands_calls_and_the_dashboard_work_over_tls(fresh):
    (work := fresh.cwd / "work").mkdir()
    fresh.cwd = work
    fresh.join("n1", fresh.listen())
    token = fresh.client.login_token()

    command = "echo {} | tee out{}"
    ran = fresh.rota(
        "run", "--array", "1-2", "--snapshot", "--", "sh", "-c", command, env={"ROTA_TOKEN": token}
    )
    assert sorted(ran.stdout.split()) == ["1", "2"] and (work / "out2").read_text() == "2\n"
    assert "succeeded" in fresh.rota("ls", "--all").stdout
    assert fresh.client.drain("n[1-1]") == fresh.client.resume("n1") == ["n1"]

    with fresh.executor() as executor:
        assert list(executor.map(lambda size: len(bytes(size)), [1, 2])) == [1, 2]
        assert executor.submit(bytes.hex, bytes(1 << 20)).result() == "00" * (1 << 20)
        with pytest.raises(ZeroDivisionError):
            executor.submit(lambda: 1 / 0).result()

    link = rota.Client._over(Connection(decode_token("login", token))).web_link()
    unchecked = urllib.request.HTTPSHandler(context=ssl._create_unverified_context())
    browser = urllib.request.build_opener(
        unchecked, urllib.request.HTTPCookieProcessor(), urllib.request.ProxyHandler({})
    )
    pages = {
        link: b"<html",
        "/api/v1/nodes": b'"n1"',
        "/metrics": b"rota_",
        "/api/v1/openapi.json": b"/api/v1/jobs",
    }
    for page, expected in pages.items():
        with browser.open(urllib.parse.urljoin(link, page)) as reply:
            assert expected in reply.read()
