"""Two Unix accounts on one cluster of three nodes, whose server and agents are root."""

import json
import subprocess
import sys

import pytest

from support import unix_accounts
from support.clusters import Cluster, until

pytestmark = pytest.mark.xdist_group("accounts")


class Shared(Cluster):
    def __init__(self, box):
        super().__init__(box.home("root") / "cluster", box.directory)
        self.box = box

    def daemon(self, *args):
        self.spawn(*args, program=self.box.rota(), stderr=subprocess.DEVNULL)

    def by(self, name, *args, **options):
        return self.rota(*args, program=self.box.rota(name), **options)

    def held(self):
        return {user.name: user.held.cpus for user in self.client.users() if user.held.cpus}


@pytest.fixture(scope="module")
def shared(need):
    need(unix_accounts)
    with unix_accounts.Accounts() as box:
        cluster = Shared(box)
        try:
            cluster.daemon("server")
            until(lambda: cluster.pid("server"))
            for name in ("n1", "n2", "n3"):
                cluster.daemon("agent", "--name", name, "--cpus", "2")
            until(lambda: len(cluster.client.nodes()) == 3)
            yield cluster
        finally:
            cluster.close()


def test_each_gets_half_and_neither_can_read_or_touch_the_others_job(shared):
    def sweep(name):
        code = f"id -un; echo $$ > pid; : secret-of-{name}; sleep 0.2"
        return shared.by(name, "submit", "--array", "1-1000000", "--", "sh", "-c", code).stdout.strip()

    jobs = {"ada": sweep("ada")}
    until(lambda: shared.held() == {"ada": 6})
    jobs["bob"] = sweep("bob")
    until(lambda: shared.held() == {"ada": 3, "bob": 3})
    for name, other in (("ada", "bob"), ("bob", "ada")):
        until(lambda name=name: shared.client.output(jobs[name]))
        assert set(shared.by(name, "logs", jobs[name]).stdout.split()) == {name}
        shown = shared.by(name, "show", "--json", jobs[other]).stdout
        assert json.loads(shown)["owner"] == other and "secret" not in shown
        for verb in (["logs"], ["cancel"], ["alter", "--priority", "-1"]):
            assert f"belongs to {other}" in shared.by(name, *verb, jobs[other], status=1).stderr
    assert shared.held() == {"ada": 3, "bob": 3}
    for job in jobs.values():
        shared.client.cancel(job)


def test_calls_with_large_values_and_nested_jobs_run_as_their_owner(shared):
    code = """if True:
        import getpass, os, pwd, rota
        def work(data):
            client = rota.Client()
            return pwd.getpwuid(os.getuid()).pw_name, client.run(["true"]).owner, data * 2
        with rota.Executor(name="big") as executor:
            account, owner, data = executor.submit(work, bytes(1 << 20)).result()
        print(account, owner, len(data), executor.job)
    """
    *said, job = shared.rota("-c", code, program=[*shared.box.enter("bob"), sys.executable]).stdout.split()
    assert said == ["bob", "bob", str(2 << 20)]
    attach = f"import rota; print(len(rota.Executor.attach({job}, trust=%s).futures[0].result()[2]))"

    def attached(name, trust, status):
        return shared.rota(
            "-c", attach % trust, program=[*shared.box.enter(name), sys.executable], status=status
        )

    assert "belongs to bob" in attached("ada", True, 1).stderr
    assert "could run code as you" in attached("root", False, 1).stderr
    assert attached("root", True, 0).stdout == f"{2 << 20}\n"

    # The client refuses first. The server does so too, for one that does not.
    take = f"""if True:
        import rota
        from rota.client.executor import call_inputs
        theirs = rota.Executor.attach({job}, trust=True).futures[0]
        executor = rota.Executor(hold=True)
        print(executor.submit(len, theirs).exception())
        call_inputs.check = lambda *_: None
        print(executor.submit(len, theirs).exception())
        rota.Client().cancel(executor.job)
    """
    said = shared.rota("-c", take, program=[*shared.box.enter("root"), sys.executable]).stdout
    assert f"call {job}.1 belongs to bob, so its future cannot be an argument" in said
    assert f"call {job}.1 belongs to bob, so its result cannot be an input" in said


def test_a_task_without_mem_cannot_keep_others_out_from_beyond_its_owners_limit(shared):
    shared.client.set_user("ada", max_mem="50M")
    try:
        hog = "import time; hoard = b'x' * (100 << 20); time.sleep(600)"
        hers = shared.by("ada", "submit", "--node", "n1", "--", sys.executable, "-c", hog).stdout.strip()
        until(lambda: shared.node("n1").memory_used_bytes >= 100 << 20)
        rest_mib = (shared.node("n1").memory_bytes >> 20) - 60
        shared.by("bob", "run", "--node", "n1", "--mem", f"{rest_mib}M", "--", "true")
        [failure] = shared.client.wait(hers, timeout=60).failures
        assert failure.message.startswith("out of memory: ada may have 50M of memory and had 1")
    finally:
        shared.client.set_user("ada", max_mem="none")


def test_a_system_account_is_refused_by_every_node_and_told_why(shared):
    assert "--allow-account" in shared.by("printer", "run", "--", "true", status=1).stderr


def test_an_account_is_no_admin_and_cannot_add_a_node_or_stop_the_cluster(shared):
    assert "only an admin" in shared.by("ada", "queues", "add", "mine", status=1).stderr
    assert "only an admin" in shared.by("ada", "nodes", "drain", "n1", status=1).stderr
    shared.by("ada", "agent", "--name", "mine", status=1)
    shared.by("ada", "down", status=1)
    assert len(shared.client.nodes()) == 3


def test_an_agent_that_is_not_root_runs_others_jobs_only_with_an_admins_token_and_says_so(shared):
    env = {"ROTA_HOME": str(shared.box.home("ada") / "cluster")}

    def daemon(*args, **more):
        shared.spawn(*args, program=shared.box.rota("ada"), env=env | more, stderr=subprocess.DEVNULL)

    daemon("server")
    until(lambda: list(shared.box.home("ada").glob("cluster/rota.db")))
    daemon("agent", "--name", "own")
    until(lambda: "only ada's jobs" in shared.by("ada", "nodes", env=env).stdout)
    job = json.loads(shared.by("bob", "submit", "--json", "--", "true", env=env).stdout)
    assert job["reason"]["kind"] == "no_node"
    token = shared.by("ada", "nodes", "token", "--everyone", env=env).stdout.strip()
    daemon("agent", token, "--name", "common", ROTA_HOME=str(shared.box.home("ada") / "common"))
    until(lambda: "users are not isolated" in shared.by("bob", "nodes", env=env).stdout)


def test_files_are_landed_as_their_owner_with_nobody_waiting(shared):
    shared.box.shell("bob", "mkdir project")
    project = shared.box.home("bob") / "project"
    command = ["submit", "--snapshot", "--", "sh", "-c", "mkdir out; echo w > out/model"]
    shared.rota(*command, program=shared.box.rota("bob", project))
    until(lambda: (project / "out/model").exists())
    assert {path.stat().st_uid for path in project.rglob("*")} == {unix_accounts.UIDS["bob"]}
