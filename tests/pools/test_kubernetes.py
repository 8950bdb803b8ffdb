import json
import sys
import time

import msgspec
import pytest

from rota.errors import RefusedError, UnreachableError
from rota.model.cluster.pools import Phase, PoolSpec
from rota.pools.contract import Order, Place, PoolFullError
from rota.pools.kubernetes import api
from rota.pools.kubernetes.pod_status import sighting
from rota.pools.kubernetes.pods import Kind, Options

from engines import kubernetes
from engines.inside import TOKEN, Inside
from engines.login_node import LoginCluster
from support.clusters import gate, lines, until

pytestmark = pytest.mark.xdist_group("kubernetes")


@pytest.fixture(scope="module")
def control_plane(need):
    need(kubernetes)
    with kubernetes.Lab() as lab:
        yield lab


@pytest.fixture
def lab(control_plane):
    yield control_plane
    control_plane.kubectl("delete pods,secrets,quota --all --force")


def manifest(lab, name):
    return json.loads(lab.kubectl(f"get pod {name} --output=json"))


def test_a_pod_has_what_the_pool_asks_for(lab):
    lab.kubectl("create serviceaccount worker")
    spec = {"cpus": 2, "memory_bytes": 1 << 30, "gpus": 1, "lifetime_s": 99.5, "disk_bytes": 1 << 20}
    extra = {
        "metadata": {"labels": {"team": "optics"}},
        "spec": {
            "volumes": [{"name": "data", "emptyDir": {}}],
            "containers": [{"name": "agent", "volumeMounts": [{"name": "data", "mountPath": "/data"}]}],
        },
    }
    with Inside(lab, spec, service_account="worker", pod=extra) as pool:
        name = pool.launch("sleep 999")
        ends_at = until(lambda: pool.sighting().ends_at)
    pod = manifest(lab, name)
    [container] = pod["spec"]["containers"]
    limits = {"cpu": "2", "memory": "1476395008", "nvidia.com/gpu": "1"}
    assert container["resources"] == {"limits": limits, "requests": limits | {"ephemeral-storage": "1048576"}}
    assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/var/run/rota", "/data"]
    assert (pod["spec"]["restartPolicy"], pod["spec"]["serviceAccountName"]) == ("Never", "worker")
    assert pod["metadata"]["labels"]["team"] == "optics"
    assert 70 < ends_at - time.time() <= 100


def test_the_token_reaches_only_the_agent_and_goes_with_its_pod(lab):
    with Inside(lab) as pool:
        name = pool.launch("echo $(wc -c) bytes; exec sleep 999")
        until(lambda: f"{len(TOKEN)} bytes" in lab.kubectl(f"logs {name}", check=False))
        seen = lab.seen_by_others()
        assert f"{len(TOKEN)} bytes" in seen
        assert TOKEN not in seen
        lab.kill(name)
        until(lambda: not lab.queue(), 100)  # with no help from rota


def test_a_pod_whose_launch_was_cut_short_is_ended(lab):
    die = "call = kind._api.call; kind._api.call = lambda *a, **k: os._exit(1) if 'secrets' in a else call(*a, **k)"
    with Inside(lab, before=die) as dying, pytest.raises(EOFError):
        dying.launch("sleep 999")
    with Inside(lab, prefix=dying.prefix) as pool:
        pool.sighting(Phase.ENDED, "cut short")
        pool.clear()
    assert lab.queue() == []


def test_a_listing_does_not_need_the_right_to_read_secrets(lab):
    with Inside(lab, {"cpus": 3}) as pool:
        name = pool.launch("true")
    onlooker = lab.directory / "onlooker"
    lab.box.shell(f"install -o tester -m 600 {lab.kubeconfig('other')} {onlooker}")
    with Inside(lab, prefix=pool.prefix, kubeconfig=str(onlooker)) as restarted:
        assert restarted.sighting(Phase.QUEUED).name == name


def test_a_refused_secret_takes_its_pod_back(lab):
    with Inside(lab) as pool, pytest.raises(RefusedError, match="Too long"):
        pool.launch("sleep 999", token="x" * (1 << 20) + "x")
    assert lab.queue() == []


def test_a_name_in_use_leaves_the_launch_open(lab):
    with Inside(lab) as pool:
        name = pool.launch("sleep 999")
        with pytest.raises(UnreachableError, match="already exists"):
            pool.launch("sleep 999")
        assert pool.sighting().name == name


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"namespace": "kube-system"}, 'User "tester" cannot create resource "pods"'),
        ({"service_account": "nobody"}, 'serviceaccount "nobody" not found'),
        ({"pod": {"spec": {"toleration": []}}}, 'unknown field "spec.toleration"'),
        ({"context": "elsewhere"}, "cannot sign in .* elsewhere"),
        ({"kubeconfig": "/no/such/file"}, "cannot sign in .* /no/such/file"),
    ],
)
def test_a_refusal_names_its_cause(lab, options, words):
    with Inside(lab, **options) as pool, pytest.raises(RefusedError, match=words):
        pool.launch("true")
    assert lab.queue() == []


@pytest.mark.parametrize(
    ("spec", "options", "phase", "words"),
    [
        ({"cpus": 3}, {}, Phase.QUEUED, "Insufficient cpu"),
        ({"gpus": 1}, {"gpu_resource": "amd.com/gpu"}, Phase.QUEUED, "Insufficient amd.com/gpu"),
        ({}, {"node_selector": {"disk": "ssd"}}, Phase.QUEUED, "node affinity/selector"),
        ({}, {"image": "absent"}, Phase.RUNNING, 'Back-off pulling image "absent"'),
        ({}, {"image": "Invalid"}, Phase.ENDED, "InvalidImageName"),
        ({}, {"rota": ["absent"]}, Phase.ENDED, "absent: not found"),
        ({"lifetime_s": 1}, {}, Phase.ENDED, "DeadlineExceeded"),
    ],
)
def test_a_pod_says_why_it_does_not_run(lab, spec, options, phase, words):
    with Inside(lab, spec, **options) as pool:
        name = pool.launch("exec sleep 999")
        assert pool.sighting(phase, words).name == name


def test_arguments_arrive_unchanged_and_a_failure_is_one_line(lab):
    with Inside(lab) as pool:
        pool.launch('echo "$0"; echo sorry; exit 3', "$$ $(HOME)")
        assert pool.sighting(Phase.ENDED).message == "agent exited with status 3: Error: $$ $(HOME); sorry"


def test_the_log_outlives_a_terminated_pod(lab):
    with Inside(lab) as pool:
        name = pool.launch("echo waiting for the server; exec sleep 999")
        until(lambda: "waiting" in lab.kubectl(f"logs {name}", check=False))
        machine = pool.sighting()
        assert pool.clear() == "waiting for the server"
        pool.call("terminate", machine)
        assert pool.call("last_words", name) == ""
    assert lab.queue() == []


def test_a_listing_has_every_page_and_no_other_pools_pods(lab):
    with Inside(lab, before="module._PAGE = 2") as pool, Inside(lab) as another:
        names = [pool.launch("sleep 999", number=number) for number in range(5)]
        another.launch("sleep 999")
        assert [machine.name for machine in pool.call("list")] == names


def test_an_outage_is_not_an_empty_listing(lab):
    with Inside(lab) as pool:
        assert pool.call("list") == []
        with lab.unreachable():
            with pytest.raises(RefusedError, match="no answer from Kubernetes"):
                pool.call("list")
            with pytest.raises(RefusedError, match="no answer from Kubernetes"):
                pool.launch("true")
        assert pool.call("list") == []


def test_a_server_in_a_pod_uses_its_service_account(lab):
    token = json.loads(lab.kubeconfig("tester").read_text())["users"][0]["user"]["token"]
    lab.box.shell(
        f"""install -d -o tester -m 700 /run/secrets/kubernetes.io/serviceaccount; cd $_
        echo -n {token} > token; echo {kubernetes.NAMESPACE} > namespace
        cp {lab.box.directory}/certificate.pem ca.crt; chmod 644 *"""
    )
    in_pod = """del os.environ["KUBECONFIG"]
os.environ.update(KUBERNETES_SERVICE_HOST="127.0.0.1", KUBERNETES_SERVICE_PORT="6443")"""
    with Inside(lab, before=in_pod) as pool:
        assert [pool.launch("sleep 999")] == lab.queue()


def test_a_sign_in_that_hangs_is_given_up(lab):
    config = json.loads(lab.kubeconfig("tester").read_text())
    program = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sleep", "args": ["99"]}
    config["users"][0]["user"] = {"exec": program}
    (path := lab.directory / "hanging").write_text(json.dumps(config))
    path.chmod(0o644)
    hurry = "rota.pools.kubernetes.api.TIMEOUT_S = 2"
    with (
        Inside(lab, kubeconfig=str(path), before=hurry) as pool,
        pytest.raises(UnreachableError, match="in 2 s"),
    ):
        pool.call("list")


def set_quota(lab, hard):
    lab.kubectl(f"create quota site --hard={hard}")
    until(lambda: lab.kubectl("get quota site --output=jsonpath={.status.used}"), 100)


@pytest.mark.parametrize("hard", ["pods=1", "secrets=1", "requests.cpu=1500m,limits.memory=2Gi"])
def test_a_quota_that_is_used_up_means_full(lab, hard):
    set_quota(lab, hard)
    with Inside(lab, {"memory_bytes": 1 << 30}) as pool:
        first = pool.launch("sleep 999")
        with pytest.raises(PoolFullError, match="exceeded quota: site"):
            pool.launch("sleep 999", number=2)
    assert lab.queue() == [first]


@pytest.mark.parametrize("hard", ["pods=0", "requests.cpu=500m", "limits.memory=1Gi"])
def test_a_quota_that_no_machine_fits_is_a_fault(lab, hard):
    set_quota(lab, hard)
    with Inside(lab, {"memory_bytes": 1 << 30}) as pool, pytest.raises(RefusedError) as raised:
        pool.launch("sleep 999")
    assert not isinstance(raised.value, PoolFullError) and "whole quota" in raised.value.hint


HOG = f"{sys.executable} -c 'kept = [b\"x\" * 2**20 for _ in range(4_000)]'"
UNSEEN_HOG = f"head -c 450M /dev/zero > /var/tmp/$$; {HOG}"  # sampling does not see a file in a tmpfs


@pytest.fixture
def login(lab):
    if not lab.memory_cgroup:
        pytest.skip("this needs a memory cgroup of version 1")
    login = LoginCluster(lab)
    login.put_pool("lab", lab.settings | {"cpus": 2, "mem": "300M", "max_machines": 1, "idle_timeout": "5m"})
    yield login
    login.close()


def start_neighbour(login):
    job = login.submit(f"echo >> {login.cwd}/ran; {gate(login.cwd / 'gate')}", "--pool=lab", "--mem=20M")
    until(lambda: lines(login.cwd / "ran"), 100)
    return job


def attempts(login, job):
    until(lambda: login.json("show", job)["state"] in ("succeeded", "failed"), 100)
    return login.json("show", job)["attempts"]


def test_a_task_that_outgrows_its_pod_fails_alone(login):
    neighbour = start_neighbour(login)
    for options in ([], ["--mem=280M"]):
        [attempt] = attempts(login, login.submit(HOG, "--pool=lab", *options))
        assert attempt["cause"] == "out_of_memory"
    (login.cwd / "gate").touch()
    assert [attempt["cause"] for attempt in attempts(login, neighbour)] == ["success"]


def test_a_task_that_is_alone_in_a_killed_pod_fails_once_and_the_pool_goes_on(login):
    [attempt] = attempts(login, login.submit(UNSEEN_HOG, "--pool=lab", "--mem=280M"))
    assert attempt["cause"] == "out_of_memory" and "OOMKilled" in str(attempt)
    assert login.json("pools")[0]["state"] != "failing"


def test_tasks_that_share_a_killed_or_evicted_pod_run_again_and_are_told_why(lab, login):
    neighbour = start_neighbour(login)
    once = login.submit(f"[ $ROTA_ATTEMPT = 1 ] || exit 0; {UNSEEN_HOG}", "--pool=lab", "--mem=280M")
    assert [attempt["cause"] for attempt in attempts(login, once)] == ["node_lost", "success"]
    until(lambda: len(lines(login.cwd / "ran")) == 2 and len(lab.queue()) == 1, 100)
    status = {"phase": "Failed", "reason": "Evicted", "message": "The node was low on resource: memory."}
    lab.kubectl(f"patch pod {lab.queue()[0]} --subresource=status --patch='{json.dumps({'status': status})}'")
    until(lambda: len(lines(login.cwd / "ran")) == 3, 100)
    (login.cwd / "gate").touch()
    killed, evicted, _ = map(str, attempts(login, neighbour))
    assert "OOMKilled" in killed and "low on resource: memory" in evicted


def bound_pod(**status):
    status |= {"startTime": "1970-01-01T00:00:00Z"}
    return {"metadata": {"name": "m", "uid": "u"}, "spec": {"nodeName": "n"}, "status": status}


def agent_in(**state):
    return [{"name": "agent", "state": state}]


def test_an_image_that_keeps_failing_to_pull_ends_its_pod():
    failing = bound_pod(phase="Pending", containerStatuses=agent_in(waiting={"reason": "ErrImagePull"}))
    slow = bound_pod(phase="Pending", containerStatuses=agent_in(waiting={"reason": "ContainerCreating"}))
    assert [sighting(failing, now).phase for now in (60, 600)] == [Phase.RUNNING, Phase.ENDED]
    assert sighting(slow, 600).phase == Phase.RUNNING


def test_a_sidecar_does_not_keep_a_machine_alive():
    killed = agent_in(terminated={"exitCode": 137, "reason": "OOMKilled"})
    seen = sighting(bound_pod(phase="Running", containerStatuses=killed), 0)
    assert (seen.phase, seen.message) == (Phase.ENDED, "agent exited with status 137: OOMKilled")


def test_a_preempted_pod_names_that_cause():
    disruption = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
    seen = sighting(bound_pod(phase="Failed", conditions=[disruption]), 0)
    assert (
        seen.killed_because == "was evicted by Kubernetes (PreemptionByScheduler)" and not seen.out_of_memory
    )


@pytest.mark.parametrize("status", [408, 409, 500, 502, 504])
def test_an_answer_that_may_follow_a_write_is_no_refusal(status):
    assert isinstance(api._failure(status, b"<html>"), UnreachableError)


@pytest.mark.parametrize(
    ("pod", "words"),
    [({"tolerations": {}}, "not `tolerations`"), ({"spec": {"restartPolicy": "Always"}}, "set by rota")],
)
def test_a_wrong_pod_table_is_rejected(pod, words):
    with pytest.raises(msgspec.ValidationError, match=words):
        msgspec.convert({"image": "rota", "pod": pod}, Options)


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    kind = Kind(Place(PoolSpec("pool", "kubernetes"), "rota-", tmp_path, ()), Options("rota"))
    with pytest.raises(RefusedError, match=r"rota\[kubernetes\]"):
        kind.launch(Order("rota-1", TOKEN, ()))
