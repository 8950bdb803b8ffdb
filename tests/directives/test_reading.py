"""What scripts come to, with no cluster."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rota.cli.jobs import submitting
from rota.client.submit import script_directives, scripts
from rota.directives import gridengine, pbs, reading, rota_lines, slurm
from rota.directives.lines import PREFIXES
from rota.directives.options import Said
from rota.errors import UsageError

G, M = 1 << 30, 1 << 20


def draft(text, **options):
    data = text if isinstance(text, bytes) else f"#!/bin/sh\n{text}\ntrue\n".encode()
    return script_directives.draft([], options, read=scripts.of_data(data, "job.sh"))


def request(text, **options):
    found = draft(text, **options).submission.policy.request
    return found.cpus, found.memory_bytes, found.gpus, found.time_s


@pytest.mark.parametrize(
    ("line", "seconds"),
    [
        *(("#SBATCH -t 30", 1800), ("#SBATCH -t 10:30", 660), ("#SBATCH --time=1:00:00", 3600)),
        *(("#SBATCH -t 1-0", 86400), ("#SBATCH -t 2-", 172800), ("#SBATCH -t 0-00:30:00", 1800)),
        *(("#SBATCH -t 1-2:30", 95400), ("#SBATCH -t 0", None)),
        *(("#$ -l h_rt=30", 30), ("#$ -l h_rt=240:0:0", 864000), ("#$ -l h_rt=1::1", 3601)),
        *(("#PBS -l walltime=30", 30), ("#PBS -l walltime=30:00", 1800), ("#PBS -l walltime=00:60:00", 3600)),
        ("#ROTA --time 90m", 5400),
    ],
)
def test_each_dialect_keeps_its_times(line, seconds):
    assert request(line)[3] == seconds


@pytest.mark.parametrize(
    ("text", "cpus", "memory_bytes", "gpus"),
    [
        ("#SBATCH --mem=1000", 1, 1000 * M, None),
        ("#SBATCH -c4 --mem 2GB --mem=32768mb", 4, 32 * G, None),
        ("#SBATCH -n 2 -c 3 --mem-per-cpu 1800", 6, 6 * 1800 * M, None),
        ("#SBATCH -N 2 --ntasks-per-node=8 --mem=1g --gres=gpu", 8, G, 1),
        ("#SBATCH --gres gpu:Tesla-V100:2 --cpus-per-gpu=3 --mem-per-gpu=1G", 6, 2 * G, 2),
        ("#$ -pe smp 4-8\n#$ -l h_vmem=.5G", 4, 2 * G, None),
        ("#$ -l h_vmem=48g,gpu=true", 1, 48 * 10**9, 1),
        ("#$ -l slots=3\n#$ -l h_rss=600M,mem_free=600M", 3, 600 * M, None),
        ("#$ -pe smp 1\n#$ -l m_mem_free=1073741824", 1, G, None),
        ("#$ -pe smp 2 -l s_vmem=1G", 2, 2 * G, None),
        ("#SBATCH --mem=1500K#little", 1, 2 * M, None),
        ("#$ -pe omp 4 -l mf=2G", 4, 2 * G, None),
        ("#PBS -l nodes=1:ppn=4:gpus=1,mem=60GB", 4, 60 * G, 1),
        ("#PBS -l select=2:ncpus=20:mpiprocs=20:mem=1gb", 40, 2 * G, None),
        ("#PBS -lnodes=1:ppn=2 -l pmem=100mb", 2, 200 * M, None),
        ("#PBS -l ncpus=7,wd", 7, None, None),
        ("#SBATCH -c 2 --mem 1G\n#ROTA --cpus 3", 3, G, None),
    ],
)
def test_each_dialect_keeps_its_way_of_counting(text, cpus, memory_bytes, gpus):
    assert request(text)[:3] == (cpus, memory_bytes, gpus)


@pytest.mark.parametrize(
    ("line", "image"),
    [
        ("#SBATCH --container-image=ubuntu:24.04", "ubuntu:24.04"),
        ('#SBATCH --container-image "nvcr.io#nvidia/pytorch:25.09-py3"', "nvcr.io/nvidia/pytorch:25.09-py3"),
        ("#SBATCH --container-image nvcr.io\\#nvidia/cuda", "nvcr.io/nvidia/cuda"),
        ("#PBS -l container_image=python:3.12", "python:3.12"),
    ],
)
def test_each_dialect_names_its_container(line, image):
    assert draft(line).submission.spec.container == image


@pytest.mark.parametrize(
    ("line", "total", "most"),
    [
        *(("#SBATCH --array 0-100:2%10", 51, 10), ("#SBATCH -a 1-5,10,20,30", 8, None)),
        *(("#$ -t 12", 1, None), ("#$ -t 10-100:5 -tc 3", 19, 3), ("#$ -t 1:10", 10, None)),
        *(("#PBS -J 0-127:1", 128, None), ("#PBS -t 1-5,10,21-25%4", 11, 4)),
    ],
)
def test_arrays(line, total, most):
    submission = draft(line).submission
    assert (submission.total, submission.policy.max_running) == (total, most)


@pytest.mark.parametrize(
    ("text", "project"),
    [
        ("#SBATCH -A Lab42", "lab42"),
        ("#SBATCH --account=", None),
        ("#$ -P grant -A lab42", "grant"),
        ("#$ -A lab42", "lab42"),
        ("#$ -P NONE", None),
        ("#PBS -A lab42", "lab42"),
        ("#PBS -P grant -A lab42", "grant"),
        ("#SBATCH -A lab42\n#ROTA --project own", "own"),
    ],
)
def test_an_account_or_a_project_is_what_the_job_is_charged_to(text, project):
    made = draft(text)
    assert (made.submission.policy.project, made.meaning.notes) == (project, [])


def test_the_command_line_wins(monkeypatch):
    text = "#SBATCH -c 2 --mem-per-cpu 1G -t 5 -J old --array 1-9"
    assert request(text, cpus=4, time="1h") == (4, 4 * G, None, 3600)
    made = draft(text, name="new", each=["a", "b"])
    assert (made.submission.name, made.command.batch_compat.name, made.submission.total) == ("new", "new", 2)
    monkeypatch.setenv("SBATCH_TIMELIMIT", "7")
    assert request(text)[3] == 420
    monkeypatch.setenv("SBATCH_ACCOUNT", "physics")
    assert draft("#SBATCH -A lab42").submission.policy.project == "physics"
    assert draft("#SBATCH -A lab42", project="own").submission.policy.project == "own"


@pytest.mark.parametrize(
    "data",
    [
        b"#!/bin/sh\r\n#SBATCH -c 2\r\n#SBATCH -t 5\r\ntrue\r\n",
        b"#!/bin/sh\r#SBATCH -c 2\r#SBATCH -t 5\rtrue\r",
        b"\xef\xbb\xbf#!/bin/sh\n#SBATCH -c 2 -t 5\ntrue",
        b"\xef\xbb\xbf#SBATCH\t-c\t2\n\n# note\n#SBATCH --time 5\ntrue",
        b"#SBATCH -c2 # it's \xe9 \"odd\n#!/bin/sh\n#SBATCH -t 5 ## five\n##SBATCH -c 9\n# #SBATCH -c 9\ntrue",
        b"#!/bin/bash -l\n#SBATCH --cpus-per-t=2 --cluster=x --time='5'\n# use #$ -pe for SGE\ntrue",
        b"#SBATCH -c 2 \\\n#SBATCH -t 5 --job-name= --output= --constraint= --mail-user=\ntrue",
        b"#$ -pe smp 2#slots\n#$ -N it's\n#$ -l 'h_rt=0:2.5:150 h_core=0\ntrue",
        b"  #PBS -l ncpus=2 \\\n   -l walltime=\\\n300\ntrue",
        b"true\n#$ -pe smp 2\t#-- slots\n###$ -pe smp 9\n#$HOME/old\n#$ -l 'h=!a&!b',h_rt=300",
    ],
)
def test_scripts_as_people_save_them(data):
    assert request(data) == (2, None, None, 300)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#SBATCH --deadline=16:00", "line 2: --deadline cannot be honoured"),
        ("#SBATCH -c 1\n#SBATCH --licenses=matlab", "line 3: matlab: this cluster has no such resource"),
        ("#SBATCH --job-name= two words", "line 2: 'two' is not an option (put no space beside ="),
        ("#$ -l h_rt=60, h_vmem=1G", "put no space beside = or a comma"),
        ("#$ -N two words", "write the name as one word, like two_words"),
        ("#PBS -N two words", "write the name as one word, like two_words"),
        ("#SBATCH -t 10 ; ten minutes", "';' is not an option (only # starts a comment"),
        ("#SBATCH -t 10; ten minutes", "'10;' is not a time (only # starts a comment"),
        ("#$ -cwd; here", "only # starts a comment"),
        ("#PBS -l walltime=600 ; it's short", "only # starts a comment"),
        ("#SBATCH --comment='a; b' --tmie=5", "did you mean --time?"),
        ("#SBATCH -J two words", "line 2: 'words' is not an option"),
        ("#SBATCH --array=a,b", "line 2: --array: 'a' in the array is not a number"),
        ("#SBATCH --tmie=5", "did you mean --time?"),
        ("#SBATCH --mem=1G\n#SBATCH --mem-per-cpu=1G", "line 3: only one of"),
        ("#SBATCH -d after:4+10", "only for another to end"),
        ("#SBATCH --begin=25:00", "line 2: --begin: '25:00' is not a time"),
        ("#$ -a 2200", "line 2: -a: '2200' is not a time"),
        ("#SBATCH -o $HOME/logs/%j.out", "Slurm expands neither ~ nor variables"),
        ("#SBATCH -w ./hosts", "reads no file of nodes"),
        ("#SBATCH --wrap=true", "line 2: --wrap takes the place of a script"),
        ("#$ -w v", "line 2: the script asks only to be checked"),
        ("#SBATCH \N{EN DASH}c 4", "its dash is not a plain -"),
        ("#$ -l h_rt=2:0:0:0", "line 2: -l: h_rt: '2:0:0:0' is not a time"),
        ("#$ -l scratch=10G", "line 2: scratch: this cluster has no such resource"),
        ("#$ -t 0-9", "from 1 up"),
        ("#PBS -l select=1\n#PBS -l nodes=1", "line 3: select= and nodes="),
        ("#ROTA --mem 4", "line 2: --mem"),
        ("#ROTA --hosts '!reboot'", "runs no command"),
        ("#SBATCH -c 1\n#$ -cwd", "#SBATCH on line 2 and #$ on line 3"),
        pytest.param("#SBATCH -c 1\n" * 10_001, "too many directives", id="many"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_line(text, words):
    with pytest.raises(UsageError) as caught:
        draft(text)
    assert words in str(caught.value)


def test_what_has_no_effect_is_noted_once_and_what_is_ignored_is_warned_of():
    text = (
        "#SBATCH --mail-type=END -q $QOS --mail-type=FAIL,TIME_LIMIT_90\n#SBTACH -c 3\nset -e\n#SBATCH -c 4"
    )
    assert request(text)[0] == 1
    assert draft(text).meaning.notes == [
        "job.sh, line 3 is ignored: #SBTACH is not #SBATCH",
        "job.sh, line 5 is ignored: #SBATCH comes after the first command, which is on line 4",
        "without effect here: -q, --mail-type TIME_LIMIT_90",
    ]


def test_the_lines_of_a_scheduler_that_rota_does_not_know_are_warned_of():
    assert draft("#BSUB -n 4").meaning.notes == [
        "job.sh, line 2 is ignored: #BSUB is LSF's, which rota does not read"
    ]


def test_slurm_passes_on_only_the_limits_that_are_named():
    assert draft("#SBATCH --propagate=stack").submission.spec.rlimits.keys() == {"STACK"}
    assert draft("#SBATCH --propagate=NONE").submission.spec.rlimits == {}


@pytest.mark.parametrize(
    ("line", "seconds"),
    [
        ("#$ -pe smp 2 -l h_cpu=0:1:0", 120),
        ("#$ -l h_cpu=INFINITY", None),
        ("#PBS -l cput=5:00,pcput=60", 60),
    ],
)
def test_a_limit_on_cpu_time_holds_for_each_process(line, seconds):
    assert draft(line).submission.spec.rlimits["CPU"] == seconds


def test_lines_in_a_here_document_are_another_jobs():
    made = draft("#SBATCH -c 2\nqsub <<EOF\n#PBS -l ncpus=9\n#SBATCH -c 9\nEOF")
    assert (made.submission.policy.request.cpus, made.meaning.notes) == (2, [])


def test_rota_lines_take_every_option_of_submit():
    typed = {name for each in submitting.submit.params for name in each.opts + each.secondary_opts}
    assert {name for name in typed if name.startswith("--")} == rota_lines.TABLE.options.keys()


_TABLES = reading.TABLES | {"rota": rota_lines.TABLE}
_VALUES = st.one_of(
    st.text(max_size=12),
    st.text("0123456789:-,.%=+GMgb[]_|!&@", max_size=14),
    st.builds(
        "{}={}".format,
        st.sampled_from([*gridengine.RESOURCES, *pbs._RESOURCES, "depend", "block"]),
        st.text("0123456789:.=+Gmbncpus", max_size=12),
    ),
    st.integers(-5, 10**22).map(str),
)


@pytest.mark.slow
@pytest.mark.parametrize("dialect", _TABLES)
@given(data=st.data())
def test_any_option_with_any_value_is_understood_or_refused(dialect, data):
    for name in data.draw(
        st.lists(st.sampled_from(sorted(_TABLES[dialect].options)), min_size=10, max_size=10)
    ):
        if name in ("--each", "--params", "--stdin", "--hosts", "--credential"):  # they would read the disk
            continue
        values = [data.draw(_VALUES) for _ in range(abs(_TABLES[dialect].options[name].takes))]
        try:
            made = draft(f"{PREFIXES[dialect]} {shlex.join([name, *values])}".encode(errors="replace"))
        except UsageError as error:
            assert error.message
        else:
            assert made.submission.policy.request.cpus >= 1


@given(
    st.lists(st.sampled_from([*"#$-\\'\" \t\r\n=<c1", "#SBATCH ", "#PBS ", "#$ ", "#ROTA ", "<<E"])).map(
        "".join
    )
)
def test_any_text_is_understood_or_refused(text):
    try:
        assert draft(text).submission.total >= 1
    except UsageError as error:
        assert error.message


_SETTINGS = {
    "-c": "4",
    "--mem": "3G",
    "--time": "1:00:00",
    "--job-name": "a b",
    "--gres": "gpu:2",
    "-a": "1-7",
}


@given(st.permutations(list(_SETTINGS)), st.data())
def test_order_spacing_and_comments_change_nothing(order, data):
    text = ""
    for name in order:
        join = data.draw(st.sampled_from([" ", "\t", "=" if name.startswith("--") else ""]))
        start = (
            data.draw(st.sampled_from(["\n#SBATCH ", "\n#SBATCH\t", " # it's\n\n#SBATCH ", " "]))
            if text
            else "#SBATCH "
        )
        text += f"{start}{name}{join}{shlex.quote(_SETTINGS[name])}"
    made = draft(text).submission
    assert (request(text), made.name, made.total) == ((4, 3 * G, 2, 3600), "a b", 7)


@given(st.integers(0, 400), st.integers(0, 23), st.integers(0, 59), st.integers(1, 59))
def test_the_dialects_agree_on_hours_minutes_and_seconds(days, hours, minutes, seconds):
    total, text = (
        ((days * 24 + hours) * 60 + minutes) * 60 + seconds,
        f"{days * 24 + hours}:{minutes}:{seconds}",
    )
    assert gridengine.parse_time(text) == pbs.parse_time(text) == total
    assert (
        slurm.parse_time(text)
        == slurm.parse_time(f"{days}-{hours}:{minutes}:{seconds}")
        == total - seconds + 60
    )


def test_no_table_names_an_option_twice():
    for module in (slurm, gridengine, pbs, rota_lines):
        names = [name for option in module.OPTIONS for name in option.names.split()]
        assert len(names) == len(set(names))
    assert slurm.TABLE.parse(["-H", "--", "-x"], Said()) == ["-x"]
