"""`rota projects`, and which project a job is charged to."""

import pytest

import rota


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

    served.client.set_project(project.name, members=["ada"])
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
