"""Messages through the real Apprise, to a web hook and a mail server on the loopback address."""

import email
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from aiosmtpd.controller import Controller

import rota

from support.clusters import until

pytestmark = pytest.mark.slow  # each message starts a process that imports Apprise


class Hook(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.messages = []
        self.statuses = []  # of the first answers
        self.may_answer = threading.Event()
        self.may_answer.set()
        self.host = f"json://127.0.0.1:{self.server_port}"
        self.url = f"{self.host}/s3cr3t-path"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.messages.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.server.may_answer.wait()
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def hook():
    with Hook() as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def is_sent(cluster, job):
    return lambda: cluster.client.show(job).notification == "sent"


def test_the_message_has_the_counts_and_the_failures_and_the_url_stays_secret(cluster, hook):
    code = 'env; [ $ROTA_PARAM_data = wine ] || { echo "KeyError: $ROTA_PARAM_n" >&2; exit 1; }'
    job = cluster.shell(code, grid=["data=iris,wine", "n=1..3"], name="fit", notify=hook.url)
    until(is_sent(cluster, job))
    [message] = hook.messages
    assert message["title"] == f"rota: job {job} (fit) failed"
    assert "3 succeeded, 3 failed" in message["message"]
    assert "3 failed: exit code 1: KeyError: <n> (all 3 have data=iris" in message["message"]
    dry = cluster.rota("submit", "--dry-run", "--notify", hook.url, "--", "true")
    shown = [cluster.rota("show", job, "--json").stdout, cluster.client.output(job), dry.stdout, dry.stderr]
    assert "json://..." in shown[0] and "s3cr3t" not in "".join([*shown, *cluster.logs().values()])
    cluster.client.retry(job)
    until(lambda: len(hook.messages) == 2)


def test_a_message_is_sent_once_even_if_the_server_dies_while_it_is_on_its_way(fresh, hook):
    fresh.serve()
    hook.may_answer.clear()
    job = fresh.shell("true", notify=hook.url)
    until(lambda: hook.messages)
    fresh.kill("server")
    hook.may_answer.set()
    fresh.start_server()
    until(is_sent(fresh, job))
    fresh.kill("server")
    fresh.start_server()
    until(is_sent(fresh, fresh.shell("true", notify=hook.url)))
    assert [message["title"].split()[2] for message in hook.messages] == [str(job), str(job + 1)]


def test_a_message_that_is_refused_is_tried_again_and_the_job_says_why(cluster, hook):
    hook.statuses = [500]
    job = cluster.shell("true", notify=hook.url)
    said = until(lambda: "not yet sent" in (said := cluster.client.show(job).notification or "") and said)
    assert "500" in said and "s3cr3t" not in said
    until(is_sent(cluster, job))


def test_a_url_that_cannot_be_used_is_refused_at_the_submit_without_being_repeated(cluster):
    for url, words in (("slak://s3cr3t/a", "cannot use this slak://"), ("s3cr3t", "takes a URL")):
        said = cluster.rota("submit", "--notify", url, "--", "true", status=2).stderr
        assert words in said and "s3cr3t" not in said


def test_the_users_default_counts_unless_it_is_turned_off(cluster, hook, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "rota").mkdir()
    (tmp_path / "rota/user.toml").write_text(f'notify = "{hook.url}"\nnotify_on = "failure"')
    cluster.client.wait(cluster.shell("false", notify="none"))
    cluster.client.wait(cluster.shell("true"))
    with cluster.executor() as executor:
        executor.submit(int, "x")
    until(is_sent(cluster, executor.job))
    [message] = hook.messages
    assert "1 failed: ValueError: invalid literal" in message["message"]


def test_a_private_cluster_sends_its_message_before_it_ends(hook):
    with rota.Executor(local=1, notify=hook.url) as executor:
        executor.submit(int)
    assert [message["title"].split()[-1] for message in hook.messages] == ["succeeded"]


def test_for_anyone_but_an_admin_the_server_contacts_only_what_is_allowed(fresh, hook):
    fresh.start_server()
    ada = fresh.as_user("ada")
    with pytest.raises(rota.DeniedError, match="may not contact"):
        ada.submit(["true"], notify=hook.url)
    fresh.configure(notify_allow=hook.host)
    fresh.client.reload()
    first, second = (ada.submit(["true"], notify=hook.url).id for _ in range(2))
    ada.cancel(first)
    until(is_sent(fresh, first))
    fresh.configure()
    fresh.client.reload()
    ada.cancel(second)
    until(lambda: "may not contact" in (ada.show(second).notification or ""))
    assert len(hook.messages) == 1


def test_other_schedulers_options_send_mail_where_it_is_set_up(fresh):
    mails = []

    class Inbox:
        async def handle_DATA(self, server, session, envelope):
            mails.append(
                (*envelope.rcpt_tos, email.message_from_bytes(envelope.content)["subject"].split()[-1])
            )
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (relay := Controller(Inbox(), "127.0.0.1", port)).start()
    try:
        fresh.configure(mail=f"mailto://127.0.0.1:{port}?from=rota@lab.example")
        fresh.serve()
        for text in (
            "#SBATCH --mail-type=FAIL --mail-user=nobody@lab.example\ntrue",
            "#SBATCH --mail-user=nobody@lab.example\nfalse",
            "#SBATCH --mail-type=BEGIN,END --mail-user=ada@other.example\ntrue",
            "#$ -cwd -m a -M bob\nfalse",
        ):
            job = fresh.client.run(script=fresh.cwd / fresh.script(text, "job.sh"), cwd=fresh.cwd)
        until(is_sent(fresh, job))
    finally:
        relay.stop()
    assert sorted(mails) == [
        ("ada@other.example", "started"),
        ("ada@other.example", "succeeded"),
        ("bob@lab.example", "failed"),
    ]
    assert fresh.client.settings()["mail"] == "(hidden)"


def test_a_time_to_notify_without_anybody_to_notify_is_told(cluster):
    assert "no --notify or --mail" in cluster.rota("submit", "--notify-on", "end", "--", "true").stderr
