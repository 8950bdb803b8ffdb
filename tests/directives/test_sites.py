"""What a script asks of the site's own scheduler, when --on leads there."""

import types

import pytest

from rota.client.submit import script_directives, scripts
from rota.errors import UsageError
from rota.model.cluster.pools import PoolSpec
from rota.pools import kinds, variants

SCRIPT = """#SBATCH -A Lab42 -p long,gpu --qos=high -C 'a100|h100' -c 2 -x n[1-3]
#SBATCH --gres=lscratch:10,gpu:big:2 --reservation course -L matlab:1 --tmp=10G"""


def draft(text, **options):
    known = [
        types.SimpleNamespace(spec=PoolSpec(name, kind)) for name, kind in (("hpc", "slurm"), ("sky", "ec2"))
    ]
    cluster = types.SimpleNamespace(pools=known, queues=None, resources={})
    read = scripts.of_data(f"#!/bin/sh\n{text}\ntrue\n".encode(), "job.sh")
    return script_directives.draft([], options, read=read, cluster=cluster)


@pytest.mark.parametrize(
    ("more", "on"), [("", "slurm"), ("", "hpc"), ("", "Slurm:max_machines=2"), ("\n#ROTA --on slurm", None)]
)
def test_what_only_slurm_knows_goes_to_it(more, on):
    made = draft(SCRIPT + more, on=on)
    assert made.meaning.for_site == {
        "account": "lab42",
        "partition": "long,gpu",
        "qos": "high",
        "constraint": "a100|h100",
        "gpu_type": "big",
        "options": [
            "--exclude=n[1-3]",
            "--gres=lscratch:10",
            "--reservation=course",
            "--licenses=matlab:1",
            "--tmp=10G",
        ],
    }
    policy = made.submission.policy
    assert (policy.queue, policy.constraints.labels, policy.constraints.avoided) == ("default", (), ())
    assert (policy.request.cpus, policy.request.gpus, made.meaning.notes) == (2, 2, [])
    assert policy.project is None


@pytest.mark.parametrize("gpus", ["--gpus=2", "--gpus-per-node=2", "--gpus-per-task=2", "--gres=gpu:2"])
def test_a_sites_resource_leaves_the_gpus_as_they_are(gpus):
    made = draft(f"#SBATCH {gpus}\n#SBATCH --gres=lscratch:10", on="slurm")
    assert (made.submission.policy.request.gpus, made.meaning.for_site) == (
        2,
        {"options": ["--gres=lscratch:10"]},
    )


def test_variables_win_over_the_script_as_they_do_for_sbatch(monkeypatch):
    monkeypatch.setenv("SBATCH_ACCOUNT", "physics")
    monkeypatch.setenv("SBATCH_GRES", "lscratch:1")
    made = draft("#SBATCH -A lab42 --gres=lscratch:10", on="slurm")
    assert made.meaning.for_site == {"account": "physics", "options": ["--gres=lscratch:1"]}


def test_on_another_kind_of_pool_they_keep_their_meaning_in_rota():
    made = draft("#SBATCH -A lab42 -p long -C ssd", on="sky")
    policy = made.submission.policy
    assert (made.meaning.for_site, policy.queue, policy.constraints.labels) == ({}, "long", ("ssd",))
    assert (policy.project, made.meaning.notes) == ("lab42", [])
    with pytest.raises(UsageError, match="lscratch: this cluster has no such resource"):
        draft("#SBATCH --gres=lscratch:10", on="sky")


def test_what_only_grid_engine_knows_goes_to_it():
    made = draft("#$ -A lab42 -P grant -q long.q@n1 -pe threads 2 -l h_rt=60,scratch=10G", on="gridengine")
    assert made.meaning.for_site == {
        "account": "lab42",
        "project": "grant",
        "engine_queue": "long.q@n1",
        "parallel_environment": "threads",
        "options": ["-l", "scratch=10G"],
    }
    assert (made.submission.policy.request.time_s, made.submission.policy.project) == (60, None)


def test_another_schedulers_script_gives_its_account_and_its_queue():
    made = draft("#PBS -A lab42\n#PBS -q long", on="slurm")
    assert made.meaning.for_site == {"account": "lab42", "partition": "long"}


@pytest.mark.parametrize(
    ("own", "asked", "defaults", "account"),
    [
        ({}, {}, {"account": "shell"}, "shell"),
        ({"account": "pool"}, {}, {"account": "shell"}, "pool"),
        ({"options": "-A pool"}, {}, {"account": "shell"}, "pool"),
        ({"options": "--account=pool"}, {"account": "script"}, {"account": "shell"}, "script"),
    ],
)
def test_a_script_wins_over_a_pool_and_that_over_the_shell(own, asked, defaults, account):
    spec = variants.changed(kinds.parse("hpc", {"kind": "slurm"} | own), asked, defaults)
    assert kinds.options_of(spec).chosen("account") == account


def test_a_pool_that_has_what_is_asked_stays_as_it_is():
    spec = kinds.parse("hpc", {"kind": "slurm", "partition": "long", "options": "-Alab42 --tmp=1G"})
    assert (
        variants.changed(spec, {"account": "lab42", "partition": "long", "options": ["--tmp=1G"]}, {}) == spec
    )
