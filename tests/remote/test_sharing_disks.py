"""Nodes under another name that have the submit directory, or only one of the same name."""

import os

import pytest
from msgspec.structs import replace

from rota.host.files import evidence
from rota.wire import api

from support.clusters import gate, until


@pytest.fixture
def site(fresh, lab):
    """`near` has the home but not `private`, by no network mount. `far` has empty directories of the same names."""
    for name in ("home-dirs/one", "home-dirs/two", "private"):
        (fresh.cwd / name).mkdir(parents=True)
    top, token = fresh.cwd, fresh.listen(at=f"{lab.address}:7683", prefix=lab.prefix)

    def join(name):
        hidden = [top / "private"] + [top / "home-dirs/one", top / "home-dirs/two"] * (name == "far")
        script = "".join(f"mount -t tmpfs tmpfs {path}; " for path in hidden) + 'exec "$@"'
        host = "h1" if name == "near" else "h2"
        fresh.join(name, token, prefix=[*lab.beside(host), "unshare", "-m", "sh", "-ec", script, "sh"])

    fresh.join_as, fresh.prefix, fresh.cwd = join, lab.prefix, top / "home-dirs/one"
    return fresh


def test_a_shared_home_is_found_with_nothing_configured_and_is_remembered(site):
    site.join_as("near")
    with (site.cwd / "data.bin").open("wb") as file:
        file.truncate(300 << 20)
    script = site.script("#!/bin/sh\n#SBATCH -o log\npwd > where\n", "job.sh")
    assert site.client.wait(site.rota("submit", script).stdout).snapshot_bytes is None
    assert (site.cwd / "where").read_text() == f"{site.cwd}\n"
    assert sorted(os.listdir(site.cwd)) == ["data.bin", "job.sh", "log", "where"]

    def findings():
        return [
            node.info.site.has
            for node in site.client._connection.request("GET", "/history/setting", api.Setting).nodes
        ]

    known, other = findings(), site.cwd.with_name("two")
    site.kill("server")
    site.listen(prefix=site.prefix)
    until(lambda: site.node_state("near") == "up")
    assert site.rota("run", "--", "pwd", cwd=other).stdout == f"{other}\n"
    assert findings() == known
    private = site.cwd.parents[1] / "private"
    assert site.rota("run", "--", "sh", "-c", "pwd; touch made", cwd=private).stdout != f"{private}\n"
    assert os.listdir(private) == ["made"]


def test_a_node_that_joins_after_the_submit_runs_it_in_place(site):
    job = site.shell("pwd")
    site.join_as("near")
    assert site.client.output(site.client.wait(job)) == f"{site.cwd}\n"


def test_too_large_a_directory_runs_on_the_nodes_that_have_it(site):
    site.join_as("far")
    with (site.cwd / "data.bin").open("wb") as file:
        file.truncate(300 << 20)
    assert "largest: data.bin" in site.rota("submit", "--", "true", status=2).stderr
    site.join_as("near")
    done = site.rota("run", "--array", "1-6", "--", "printenv", "ROTA_NODE")
    assert set(done.stdout.split()) == {"near"} and "only on nodes that have the directory" in done.stderr


def test_files_wait_for_a_node_that_has_the_directory_and_so_does_the_next_job(site):
    site.join_as("far")
    first = site.shell("echo new > made")
    second = site.shell("cat made", after=first)
    until(lambda: site.client.show(second).state.finished)
    assert site.client.output(second) == "new\n"
    until(lambda: "no connected node has" in (site.client.show(first).undelivered_because or ""))
    assert os.listdir(site.cwd) == []
    site.join_as("near")
    until(lambda: not site.client.show(first).undelivered_files)
    assert (site.cwd / "made").read_text() == "new\n"


@pytest.mark.parametrize("order", [("near", "far"), ("far", "near")], ids="-".join)
def test_a_task_resumes_when_its_attempts_change_between_the_directory_and_a_copy(site, order):
    for name in order:
        site.join_as(name)
    site.client.drain(order[1])
    code = f"echo $ROTA_NODE >> saved; until [ -e {site.home}/gate ]; do sleep 0.02; done; grep -q {order[1]} saved"
    job = site.shell(code, retries=1)
    site.until_started(job)
    site.client.drain(order[0])
    site.client.resume(order[1])
    (site.home / "gate").touch()
    assert site.client.wait(job).state == "succeeded"
    assert {path.name: path.read_text().split() for path in site.cwd.iterdir()} == {"saved": list(order)}


def test_between_two_kernels_a_directory_is_known_by_what_is_in_it(tmp_path):
    (tmp_path / "script").touch()
    here = evidence.describe(str(tmp_path))
    served = replace(here, boot="another", device=0, is_local=False)  # as NFS shows this disk to a client
    (tmp_path / "later").touch()
    assert evidence.reach(str(tmp_path), served) > 1
    assert not evidence.reach(str(tmp_path), replace(served, is_local=True))  # a clone of the disk
    assert not evidence.reach(str(tmp_path), replace(served, inodes=(1,)))
    copied = tuple(replace(witness, ctime_ns=1) for witness in served.witnesses)
    assert not evidence.reach(str(tmp_path), replace(served, witnesses=copied))
    assert not evidence.reach(str(tmp_path / "absent"), served)


@pytest.mark.parametrize("nodes", ["far far far", "near far far", "far near far", "near far near"])
def test_each_task_finds_what_its_counterparts_wrote_while_their_jobs_still_run(site, nodes):
    for name in set(nodes.split()):
        site.join_as(name)
    (site.cwd / ".gitignore").write_text("out/\n")
    first_on, second_on, third_on = nodes.split()
    code = f"[ {{}} = 1 ] || {gate(site.cwd.parent / 'gate')}; mkdir -p out; echo a{{}} | tee out/{{}} > {{}}.tmp"
    first = site.shell(code, array="1-2", node=first_on)
    second = site.shell(
        "echo b{} >> out/{}; mv {}.tmp {}.txt", array="1-2", node=second_on, after=f"{first}:each"
    )
    third = site.shell("cat out/{} {}.*", array="1-2", node=third_on, after=f"{second}:each")
    single = site.shell("cat out/1 1.*", node=third_on, after=f"{second}.1")
    assert site.client.output(site.client.wait(single)).split() == ["a1", "b1", "a1"]
    until(lambda: site.client.show(third).tasks.finished)
    site.kill("server")
    site.listen(prefix=site.prefix)
    (site.cwd.parent / "gate").touch()
    assert site.client.output(site.client.wait(third)).split() == ["a1", "b1", "a1", "a2", "b2", "a2"]


@pytest.mark.parametrize("condition", ["", ":each"])
def test_an_ignored_file_arrives_whole_after_a_copy_has_appended_to_it_much_later(site, condition):
    for name in ("near", "far"):
        site.join_as(name)
    (site.cwd / ".gitignore").write_text("out/\n")
    (site.cwd / "out").mkdir()
    (site.cwd / "out/earlier").touch()
    first = site.shell("echo a >> out/log", array="1-1", node="near")
    second = site.shell("sleep 4; echo b >> out/log", array="1-1", node="far", after=f"{first}{condition}")
    third = site.shell("cat out/log", array="1-1", node="far", after=f"{second}{condition}")
    assert site.client.output(site.client.wait(third)).split() == ["a", "b"]


@pytest.mark.parametrize("is_hidden", [True, False])
def test_a_container_with_the_name_of_its_host_has_the_directory_only_if_it_can_see_it(fresh, lab, is_hidden):
    (work := fresh.cwd / "work").mkdir()
    (work / "input").write_text("mine\n")
    script = f"mount -t tmpfs tmpfs {work}; " * is_hidden + 'exec "$@"'
    fresh.join("boxed", fresh.listen(), prefix=["unshare", "-m", "sh", "-ec", script, "sh"])
    done = fresh.rota("run", "--", "sh", "-c", "cp input output; pwd", cwd=work)
    assert (work / "output").read_text() == "mine\n"
    assert (done.stdout != f"{work}\n") == is_hidden
