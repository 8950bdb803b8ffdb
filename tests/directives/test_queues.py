"""Which queue a script's job goes to."""

import types

import pytest

from rota.client.submit import script_directives, scripts
from rota.directives import slurm
from rota.directives.options import Said
from rota.errors import NotFoundError
from rota.model.cluster.pools import PoolSpec


def queue(name, nodes=1, closed=False, aliases=()):
    return types.SimpleNamespace(name=name, nodes=nodes, closed=closed, aliases=aliases)


ONE = [queue("default", nodes=0), queue("main"), queue("old", closed=True)]
SEVERAL = [queue("default", nodes=0), queue("gpus"), queue("long.q", aliases=("batch",)), queue("short.q")]


def draft(text, queues, typed=None, pools=(), **options):
    known = [types.SimpleNamespace(spec=spec, state="ready") for spec in pools]
    cluster = types.SimpleNamespace(queues=queues, pools=known, refusal=lambda policy: None)
    read = scripts.of_data(f"#!/bin/sh\n{text}\ntrue\n".encode(), "job.sh")
    said = Said()
    slurm.TABLE.parse(typed or [], said)
    return script_directives.draft([], options, said if typed else None, read, cluster=cluster)


@pytest.mark.parametrize(
    "line",
    [
        *("#SBATCH -p batch", "#SBATCH -p short,long", "#PBS -q batch@head.example.org"),
        *("#$ -q all.q", "#$ -q *.q", "#$ -q a.q|b.q", "#$ -q @big", "#$ -q all.q@@big"),
    ],
)
def test_an_unknown_queue_means_the_only_one_and_is_refused_among_several(line):
    made = draft(line, ONE)
    (note,) = made.meaning.notes
    assert (made.submission.policy.queue, made.submission.policy.constraints.nodes) == ("main", ())
    assert note.startswith("job.sh, line 2: there is no queue") and note.endswith("main, the only one")
    with pytest.raises(NotFoundError, match=r"line 2: there is no queue.*--queue` overrules.*--alias"):
        draft(line, [*ONE, queue("other")])


@pytest.mark.parametrize(
    ("line", "name", "nodes"),
    [
        ("#SBATCH -p Batch", "long.q", ()),
        ("#SBATCH -p gone,short.q,long.q", "short.q", ()),
        ("#SBATCH -p default,gpus", "gpus", ()),
        ("#$ -q s*.q", "short.q", ()),
        ("#$ -q short.q@n1,short.q@n2", "short.q", ("n1", "n2")),
        ("#$ -q short.q@n1,long.q", "long.q", ()),
        ("#$ -q *@n1", "default", ("n1",)),
        ("#$ -q short.q@@allhosts", "short.q", ()),
        ("#$ -q short.q@@gpus", "gpus", ()),
        ("#PBS -q gpus@head", "gpus", ()),
        ("#PBS -q @head", "default", ()),
    ],
)
def test_lists_patterns_and_hosts(line, name, nodes):
    policy = draft(line, SEVERAL).submission.policy
    assert (policy.queue, policy.constraints.nodes) == (name, nodes)


def test_a_queue_counts_if_a_pool_would_start_nodes_for_it():
    queues = [queue("default", nodes=0), queue("cloud", nodes=0)]
    pools = [PoolSpec("sky", "ec2", queue="cloud")]
    assert draft("#SBATCH -p batch", queues, pools=pools).submission.policy.queue == "cloud"
    with pytest.raises(NotFoundError):
        draft("#SBATCH -p batch", [*queues, queue("main")], pools=pools)


def test_what_is_typed_is_left_for_the_server_to_refuse():
    text = "#SBATCH -p batch"
    typed = (
        draft(text, ONE, queue="batch"),
        draft(f"{text}\n#ROTA --queue batch", ONE),
        draft(text, ONE, ["-p", "batch"], dialect="slurm"),
    )
    assert [(made.submission.policy.queue, made.meaning.notes) for made in typed] == [("batch", [])] * 3
    with pytest.raises(NotFoundError, match="there is no queue 'mian'"):
        draft(text, ONE, ["-p", "main,mian"], dialect="slurm")


def test_every_way_to_submit_reaches_the_only_queue(cluster):
    script = cluster.script("#SBATCH -p batch\necho $SLURM_JOB_PARTITION", "job.sh")
    note = "line 1: there is no queue 'batch', so the job goes to default"
    done = cluster.rota("run", script)
    assert done.stdout == "default\n" and note in done.stderr
    assert note in cluster.rota("submit", "--dry-run", script).stderr
    assert cluster.client.submit(script=cluster.cwd / script, cwd=cluster.cwd).queue == "default"
    assert "no queue 'batch'" in cluster.rota("submit", "--queue", "batch", script, status=1).stderr
    outer = f"#SBATCH -c 1\nsbatch --test-only {script} && ! sbatch -p batch {script}"
    assert "no queue 'batch'" in cluster.rota("run", cluster.script(outer, "outer.sh")).stderr


def test_of_several_queues_the_job_goes_to_the_first_that_would_take_it(fresh):
    fresh.serve()
    fresh.client.add_queue("short", max_time="1h")
    fresh.client.add_queue("long")
    submitted = (
        fresh.json("submit", "--hold", fresh.script(f"#SBATCH -p short,long -t {minutes}\ntrue", "job.sh"))
        for minutes in (60, 61)
    )
    assert [job["queue"] for job in submitted] == ["short", "long"]


def test_the_refusal_of_a_project_names_its_line(fresh):
    fresh.serve()
    fresh.client.add_project("lab")
    script = fresh.script("#SBATCH -c 1\n#SBATCH -A other\ntrue", "job.sh")
    for options in ((), ("--dry-run",)):
        said = fresh.rota("submit", *options, script, status=1).stderr
        assert "job.sh, line 2: there is no project 'other'" in said and "--project` overrules" in said
    assert fresh.json("submit", "--project", "lab", script)["project"] == "lab"
    large = fresh.script("#SBATCH -c 999\n#SBATCH -A Lab\ntrue", "large.sh")
    assert "--project" not in fresh.rota("submit", large, status=1).stderr
