"""`rota projects`, and which project a job is charged to."""

import sys

import pytest

import rota

from support.clusters import until


@pytest.fixture
def served(fresh):
    fresh.start_server()
    return fresh


def test_a_project_is_changed_listed_to_everyone_and_kept_over_a_restart(served):
    ada = served.as_user("ada")
    for name in ("bob", "eve"):
        served.client.add_user(name)
    limits = ["--max-cpus", "8", "--max-gpus", "1", "--max-mem", "2G", "--max-jobs", "3"]
    for _ in range(2):  # a request may be repeated
        served.rota("projects", "add", "TG-Abc@v100", "--members", "bob, ada", "--weight", "2", *limits)
    served.rota("projects", "add", "lcls:open", "--ban")
    served.rota("projects", "add", "gone")
    served.rota("projects", "rm", "GONE")
    served.rota("projects", "set", "tg-abc@V100", "--member", "eve", "--remove-member", "bob")
    served.kill("server")
    served.start_server()
    other, project = ada.projects()
    assert (project.name, project.members, project.weight) == ("tg-abc@v100", ("ada", "eve"), 2)
    assert (project.limits.max_cpus, project.limits.max_memory_bytes) == (8, 2 << 30)
    assert other.limits.banned and other.weight is None
    _, first, second = served.rota("projects").stdout.splitlines()
    assert first.split()[-2:] == ["banned", "everyone"]
    assert all(part in second for part in ("8 CPUs", "1 GPU", "3 jobs", "2G", "ada, eve"))
    cleared = ["--members", "none", "--weight", "None", "--max-mem", "none"]
    served.rota("projects", "set", project.name, *cleared)
    project = ada.projects()[1]
    assert (project.members, project.weight, project.limits.max_memory_bytes) == ((), None, None)
    assert project.limits.max_cpus == 8
    with pytest.raises(rota.DeniedError):
        ada.set_project(project.name, max_cpus=None)

    said = served.rota("projects", "set", project.name, "--member", "ada")
    assert ", for ada" in said.stdout + said.stderr
    before = ada.projects()
    for words, status, said in (
        (["add", "a/b"], 2, "cannot name a project"),
        (["add", "None"], 2, "stands for no project"),
        (["add", "new", "--weight", "0"], 2, "a weight must be"),
        (["add", "new", "--max-cpus", "lots"], 2, "not a value for max-cpus"),
        (["add", "new", "--member", "no-such-person"], 1, "there is no user 'no-such-person'"),
        (["add", "lcls:open"], 1, "already"),
        (["set", "lcls"], 2, "nothing to set"),
        (["set", "lcls", "--ban"], 1, "there is lcls:open, tg-abc@v100"),
        (["set", project.name, "--members", ""], 2, "the list of members is empty"),
        (["set", project.name, "--remove-member", "ada"], 1, "anyone may charge"),
        (["set", project.name, "--remove-member", "adda"], 1, "there is no user 'adda'"),
        (["rm", "gone"], 1, "there is no project 'gone'"),
    ):
        assert said in served.rota("projects", *words, status=status).stderr
    assert ada.projects() == before


def charged(client, **options):
    return client.submit(["true"], hold=True, **options).project


def test_any_name_is_recorded_until_there_are_projects_and_then_only_ones_own(served):
    ada = served.as_user("ada")
    served.client.add_user("bob")
    assert charged(ada) is None and "PROJECT" not in served.rota("ls").stdout
    names = ["SNIC 2026/1-5", "$ACCOUNT", "NONE"]
    assert [charged(ada, project=name) for name in names] == ["snic 2026/1-5", "$account", None]
    with pytest.raises(rota.RefusedError, match="cannot name a project"):
        charged(ada, project="a\x1bb")

    served.client.add_project("bio", members="ada")
    served.client.add_project("secret", members="bob")
    served.client.add_project("shut", banned=True)
    served.client.add_project("teaching")
    assert [charged(ada, project=name) for name in ("BIO", "Teaching")] == ["bio", "teaching"]
    for name, said in {"boi": "no project 'boi'", "secret": "not a member", "shut": "banned"}.items():
        with pytest.raises(rota.RotaError, match=said) as refusal:
            charged(ada, project=name)
        assert refusal.value.hint == "ada may charge bio, teaching"
    dry_run = ["submit", "--dry-run", "--json", "--project"]
    assert "not a member" in served.rota(*dry_run, "bio", "--", "true", status=1).stderr
    assert '"project": "teaching"' in served.rota(*dry_run, "teaching", "--", "true").stdout

    assert "PROJECT" in served.rota("ls").stdout
    for listing in (["ls"], ["ls", "--all"]):
        assert [job["project"] for job in served.json(*listing, "--project", "Bio")] == ["bio"]
    for command in ("ls", "usage"):
        assert "there is no project boi" in served.rota(command, "--project", "boi", status=1).stderr


def test_a_member_who_names_no_project_is_charged_all_the_same(served):
    admin, ada, bob = served.client, served.as_user("ada"), served.as_user("bob")
    admin.add_project("teaching")
    admin.add_project("bio", members="ada")
    assert (charged(ada), charged(ada, project="none"), charged(bob)) == ("bio", "bio", None)
    admin.add_project("chem", members="ada bob")
    with pytest.raises(rota.RefusedError, match="ada is a member of bio, chem"):
        charged(ada)
    served.rota("users", "set", "ada", "--project", "Chem")
    assert charged(ada) == "chem" and "chem" in served.rota("users").stdout
    assert "not a member" in served.rota("users", "set", "bob", "--project", "bio", status=1).stderr
    assert "no project" in served.rota("users", "set", "bob", "--project", "boi", status=1).stderr
    admin.set_project("chem", banned=True)
    with pytest.raises(rota.RefusedError, match="banned"):
        charged(ada)

    admin.set_project("chem", remove_members="ada")
    assert charged(ada) == "bio", "a default that may not be charged is dropped"
    admin.set_user("ada", project="teaching")
    admin.remove_project("teaching")
    assert charged(ada) == "bio"
    assert "project bio has 4 unfinished jobs" in served.rota("projects", "rm", "bio", status=1).stderr


def test_a_job_from_inside_a_task_stays_with_its_project(fresh):
    fresh.serve()
    me = fresh.client.whoami()
    for name in ("bio", "chem"):
        fresh.client.add_project(name, members=me)
    code = """
        import rota
        rota.Client().submit(["true"], hold=True)
        rota.Client().submit(["true"], hold=True, project="bio")
        with rota.Executor() as executor:
            executor.submit(int).result()
    """
    outer = fresh.client.submit([sys.executable, fresh.script(code)], project="chem", cwd=fresh.cwd)
    assert fresh.client.wait(outer).state == "succeeded", fresh.client.output(outer)
    assert [job.project for job in reversed(fresh.client.ls())] == ["chem", "chem", "bio", "chem"]


def test_more_work_for_a_job_is_judged_by_its_project_as_it_is_now(fresh):
    fresh.serve()
    client, me = fresh.client, fresh.client.whoami()
    client.add_user("bob")
    failed = client.wait(fresh.shell("false", project="bio"))
    with fresh.executor(project="bio") as executor:
        assert executor.submit(abs, -1).result() == 1
        client.add_project("chem")
        assert executor.submit(abs, -2).result() == 2, "adding the first project ends no open Executor"
        with pytest.raises(rota.RefusedError, match="'bio', which is not a project"):
            client.retry(failed)
        client.add_project("bio", members=[me, "bob"])
        client.retry(failed)
        client.wait(failed)
        client.set_project("bio", remove_members=me)
        with pytest.raises(rota.RefusedError, match="not a member"):
            client.retry(failed)
        with pytest.raises(rota.RefusedError, match="not a member"):
            executor.submit(abs, -3).result()
    until(lambda: not client.ls(unfinished=True))
    client.remove_project("bio")
    assert client.usage("project", project="bio")[0].jobs == 2


def test_a_finished_job_without_a_project_is_charged_from_its_retry_on(fresh):
    fresh.serve()
    client, me = fresh.client, fresh.client.whoami()
    job = client.wait(fresh.shell("[ -e mended ]", retries=0))
    [before] = client.usage("project")
    client.add_project("bio", members=me, banned=True)
    with pytest.raises(rota.RefusedError, match="project bio is banned"):
        client.retry(job)
    client.set_project("bio", banned=None)
    client.add_project("chem", members=me)
    with pytest.raises(rota.RefusedError, match="is a member of bio, chem") as refusal:
        client.retry(job)
    assert refusal.value.hint.startswith("submit it again with --project")
    assert client.show(job).project is None

    client.set_user(me, project="bio")
    (fresh.cwd / "mended").touch()
    client.retry(job)
    assert client.wait(job).state == "succeeded"
    assert [each.id for each in client.ls(project="bio")] == [job.id]
    none, bio = client.usage("project")
    assert none == before and (bio.project, bio.jobs) == ("bio", 1)
    assert none.cpu_hours + bio.cpu_hours == pytest.approx(client.job_usage(job).cpu_hours)
