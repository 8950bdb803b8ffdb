"""The resources that a site invented, and the table in which an admin says what they mean."""

import re
import tomllib
import types

import pytest

from rota.client.submit import script_directives, scripts
from rota.errors import UsageError
from rota.model.cluster import site_resources
from rota.server import settings

from support.clusters import lines

G, M = 1 << 30, 1 << 20
TABLE = site_resources.parse_table(
    {
        "CUDA": "GPU",
        "file": "disk",
        "lscratch": "disk: gb",
        "vendor": "label",
        "ib": "label",
        "ht=false": "label:plain",
        "rack=0": "label",
        "skylake": "label:cpu=new",
        "a100|h100": "label:big",
        "gpu_type=v100": "nothing",
        "matlab": "nothing",
    }
)


def draft(text, table=TABLE, **options):
    read = scripts.of_data(f"#!/bin/sh\n{text}\ntrue\n".encode(), "job.sh")
    return script_directives.draft([], options, read=read, cluster=types.SimpleNamespace(resources=table))


def asked(text, table=TABLE):
    options = draft(text, table).meaning.options
    return {name: options[name] for name in ("gpus", "disk", "label") if name in options}


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("#$ -l cuda=2,file=10G", {"gpus": 2, "disk": f"{10 * G}B"}),
        ("#$ -l Cuda", {"gpus": 1}),
        ("#$ -l cuda=0,ib=false,file=0", {}),
        ("#$ -l cuda=1,gpu=4", {"gpus": 4}),
        ("#$ -l cuda=4\n#$ -l cuda=1", {"gpus": 1}),
        ("#$ -l vendor=amd,ib=true", {"label": ["vendor=amd", "ib"]}),
        ("#$ -l ht=False,rack=0", {"label": ["plain", "rack=0"]}),
        ("#$ -l file=10G\n#$ -l FILE=1G", {"disk": f"{G}B"}),
        ("#$ -l gpu=1,gpu_type=V100", {"gpus": 1}),
        ("#SBATCH --gres=lscratch:10,gpu:1", {"gpus": 1, "disk": f"{10 * G}B"}),
        ("#SBATCH --gres=gpu:1\n#SBATCH --gres=lscratch:10", {"gpus": 1, "disk": f"{10 * G}B"}),
        ("#SBATCH --gres=lscratch:ssd:500M --tmp=24", {"disk": f"{524 * M}B"}),
        ("#SBATCH -N 2 --gres=cuda:2,ib:4 --cpus-per-gpu=3", {"gpus": 2, "label": ["ib"]}),
        ("#SBATCH -C 'skylake&ssd' --gres=gpu:a40:1", {"gpus": 1, "label": ["cpu=new", "ssd", "gpu=a40"]}),
        ("#SBATCH -C 'a100|h100' --gres=gpu:v100:1", {"gpus": 1, "label": ["big"]}),
        ("#SBATCH -C old\n#SBATCH -C new", {"label": ["new"]}),
        ("#PBS -l select=2:cuda=1:lscratch=5 -l place=scatter", {"gpus": 1, "disk": f"{5 * G}B"}),
        ("#PBS -l select=2:cuda=1:lscratch=5 -l place=pack", {"gpus": 2, "disk": f"{10 * G}B"}),
        ("#PBS -l nodes=1:ppn=2:skylake,feature=ssd", {"label": ["cpu=new", "ssd"]}),
    ],
)
def test_the_table_says_what_a_resource_means(text, options):
    assert asked(text) == options


@pytest.mark.parametrize(
    "text", ["#$ -pe smp 4 -l rmem=2G", "#PBS -l nodes=1:ppn=4,rmem=2gb", "#SBATCH -c 4 --gres=rmem:2"]
)
def test_a_sites_name_for_memory_counts_for_each_cpu(text):
    assert draft(text, {"rmem": "mem:G"}).submission.policy.request.memory_bytes == 8 * G


def test_a_size_whose_name_speaks_of_memory_is_not_advised_away():
    with pytest.raises(UsageError) as refusal:
        draft("#$ -l rmem=8G")
    assert 'rmem = "mem"' in refusal.value.hint


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("#SBATCH --tmp=10G", {"disk": f"{10 * G}B"}),
        ("#SBATCH --tmp=0", {}),
        ("#PBS -l file=10gb", {"disk": f"{10 * G}B"}),
        ("#$ -l arch=lx24-amd64", {"label": ["arch=x86_64"]}),
        ("#$ -l arch=lx*", {}),
    ],
)
def test_what_the_scheduler_itself_defines_needs_no_table(text, options):
    assert asked(text, {}) == options


@pytest.mark.parametrize("arch", ["!lx-amd64", "lx-arm64|lx-amd64"])
def test_an_expression_is_not_taken_for_its_last_architecture(arch):
    with pytest.raises(UsageError, match="arch: this cluster has no such resource"):
        draft(f"#$ -l arch={arch}")


def test_what_is_mapped_to_nothing_is_noted():
    made = draft("#SBATCH -L matlab:2 --tmp=1G", TABLE | {"tmp": "nothing"})
    assert (made.meaning.notes, "disk" in made.meaning.options) == (
        ["without effect here: matlab, tmp"],
        False,
    )


def test_gpus_by_another_name_are_for_each_node():
    assert draft("#SBATCH -n 4 --gres=cuda:1").submission.policy.spread.gpus is False


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("#$ -l cuda=1", 'cuda = "gpus"'),
        ("#$ -l file=10G", 'file = "disk"'),
        ("#$ -l cluster=north", 'cluster = "label"'),
        ("#SBATCH --gres=lscratch:10", 'lscratch = "disk:G"'),
        ("#SBATCH -L ansys@flex.lab:2", '"ansys@flex.lab" = "nothing"'),
        ("#SBATCH -C 'intel|amd'", '"intel|amd" = "nothing"'),
        ("#PBS -l select=1:scratch_local=2gb", 'scratch_local = "disk"'),
        ("#PBS -l storage=scratch/ab12", 'storage = "nothing"'),
    ],
)
def test_a_refusal_shows_the_line_that_makes_the_script_run(text, line):
    with pytest.raises(
        UsageError, match=rf"line 2: .*no such resource.*{re.escape(line)} under \[resources\]"
    ):
        draft(text, {})
    assert draft(text, site_resources.parse_table(tomllib.loads(line))).submission.total == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#$ -l file=10", 'file: the size 10 has no unit.*file = "disk:G"'),
        ("#$ -l file=big", "file: 'big' is not a size"),
        ("#$ -l cuda=11.8", "cuda: '11.8' is not a whole number"),
        ("#$ -l 'vendor=a|b'", "vendor: .* is not a label"),
    ],
)
def test_a_value_that_does_not_suit_its_meaning_is_refused(text, words):
    with pytest.raises(UsageError, match=f"line 2: {words}"):
        draft(text)


def test_an_ordinary_script_asks_the_cluster_nothing():
    read = scripts.of_data(b"#SBATCH -c 2 --mem=1G --gres=gpu:1 -A lab\ntrue\n", "job.sh")
    assert script_directives.draft([], {}, read=read, cluster=object()).submission.policy.request.gpus == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('resources = "gpus"', "it is not a table"),
        ('[resources]\ncuda = "cards"', "cuda: 'cards' is not what a resource can mean"),
        ("[resources]\ncuda = 1", "cuda: '1' is not what"),
        ('[resources]\ncuda = "gpus:2"', "nothing may follow gpus"),
        ('[resources]\nscratch = "disk:GG"', "'GG' is not a unit"),
        ('[resources]\nib = "label:a|b"', "is not a label"),
        ('[resources]\nmat.lab = "nothing"', "in quotes"),
        ('[resources]\nib = "label"\nIB = "nothing"', "IB is there twice"),
    ],
)
def test_a_wrong_table_is_refused(tmp_path, text, words):
    (tmp_path / "rota.toml").write_text(text)
    with pytest.raises(UsageError, match=words):
        settings.load(tmp_path / "rota.toml")


def test_the_refusal_of_a_constraint_that_no_node_meets_shows_the_line_too(cluster):
    said = cluster.rota("submit", cluster.script("#SBATCH -C skylake\ntrue", "job.sh"), status=1).stderr
    assert "job.sh, line 1: no node matches skylake" in said and 'skylake = "nothing"' in said


def test_a_reloaded_table_holds_for_users_dry_runs_and_the_stand_ins_inside_jobs(fresh):
    step = "srun --gres=cuda:1 printenv CUDA_VISIBLE_DEVICES"
    inner = fresh.script(f"#SBATCH --gres=cuda:2 -o inner.out\necho $SLURM_GPUS_ON_NODE; {step}", "inner.sh")
    assert "only a cluster can say what these mean: cuda" in fresh.rota("submit", "--dry-run", inner).stderr
    fresh.serve("--gpus", "2")
    assert 'cuda = "gpus"' in fresh.rota("submit", "--dry-run", inner, status=2).stderr
    (fresh.home / "rota.toml").write_text('[resources]\ncuda = "gpus"')
    fresh.client.reload()
    assert fresh.client.settings()["resources"] == {"cuda": "gpus"}
    assert fresh.json("submit", "--dry-run", inner)["request"]["gpus"] == 2
    fresh.rota("run", fresh.script(f"#SBATCH -c 1\nsbatch --wait {inner}", "outer.sh"))
    assert lines(fresh.cwd / "inner.out") == ["2", "0"]
