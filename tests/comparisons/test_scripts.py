"""A script gives on rota what it gives on its own scheduler.

The real scheduler and rota run side by side on one host, each with two CPUs and two GPUs. A case is a script and the
shell session that submits it. What the session prints, how the job ends and every file that it leaves must be the same.
The stand-ins are only shell functions of the session, so the PATH that a job is given has the real commands.
"""

import difflib
import re
import shlex
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rota.model.jobs.dialects import COMMANDS, STAND_INS, Dialect

from engines import gridengine, slurm
from support.clusters import ROTA

on_slurm = pytest.mark.xdist_group("scripts-slurm")
on_grid_engine = pytest.mark.xdist_group("scripts-gridengine")

_SESSION = r"""
say() { echo "\$ $*"; "$@" 2>&1; echo "[$?]"; }
until_file() { until [ -s "$1" ]; do sleep 0.05; done; }
files() {
    find . -type f ! -name job.sh | sort | while read -r file; do
        echo "--- $file" | sed -E "s/([-/oe])${job:-none}\b|(\/)${job:-none}_/\1\2JOB/"
        sed -E "s/job=${job:-none}\b/job=JOB/g" "$file"
    done
}
"""
_OF_SLURM = r"""
submit() { job=$(sbatch --parsable "$@") || echo refused; }
drain() { while squeue -h -t PD,R,CG -o %r | grep -qv JobHeldUser; do sleep 0.1; done; }
ending() { scontrol show job $job | grep -oE "\<(${1:-JobState|ExitCode})=\S+" | sort; }
run() { submit "$@"; drain; ending; }
"""
_OF_GRID_ENGINE = r"""
submit() { job=$(qsub -terse "$@") || echo refused; job=${job%%.*}; }
drain() { while qstat | tail -n +3 | grep -qv ' [Eh]qw '; do sleep 0.1; done; }
run() { local said; said=$(qsub -terse -sync y "$@" 2> /dev/null); echo "exit $?"; job=${said%%[!0-9]*}; drain; }
"""


class Site:
    def __init__(self, lab, dialect, functions):
        self.box, self._functions = lab.box, _SESSION + functions
        rota = shlex.join(ROTA)
        self._on_rota = f'export ROTA_HOME=$HOME/rota; rota() {{ {rota} "$@"; }}\n' + "".join(
            f'{name}() {{ $HOME/bin/{name} "$@"; }}\n' for name in STAND_INS[dialect]
        )
        self.box.shell(
            f"""{self._on_rota} rota shims bin; {rota} server & until [ -e rota/server.lock ]; do sleep 0.05; done
            {rota} agent --cpus 2 --gpus 2 --mem 4000M & until bin/sinfo | grep -q idle; do sleep 0.05; done""",
            "tester",
        )

    def session(self, script, code, *, on_rota=True):
        directory = Path(tempfile.mkdtemp(dir=self.box.home()))
        (directory / "job.sh").write_text(textwrap.dedent(script).lstrip("\n"))
        start = f"cd {directory}; {self._functions}" + self._on_rota * on_rota
        self.box.shell(f"chown -R tester: {directory}")
        said = self.box.shell(f"{start}\n{code}\nfiles", "tester", check=False)
        return re.sub(r"\b(main|all\.q)\b", "default", said.replace(directory.name, "WORK"))

    def compare(self, script, code):
        """Gives what both came to."""
        with ThreadPoolExecutor() as threads:
            real, ours = threads.map(
                lambda on_rota: self.session(script, code, on_rota=on_rota), (False, True)
            )
        changes = difflib.unified_diff(real.splitlines(), ours.splitlines(), "real", "rota", lineterm="", n=2)
        assert not (shown := "\n".join(changes)), shown
        return real


@pytest.fixture(scope="module")
def slurm_site(need):
    need(slurm)
    with slurm.Lab() as lab:
        yield Site(lab, Dialect.SLURM, _OF_SLURM)


@pytest.fixture(scope="module")
def grid_engine_site(need):
    need(gridengine)
    with gridengine.Lab() as lab:
        yield Site(lab, Dialect.GRID_ENGINE, _OF_GRID_ENGINE)


def cases(found):
    """Each is a script, a session, and words that show that it did what it is about."""
    return pytest.mark.parametrize(("script", "session", "words"), found.values(), ids=found)


# All that describe the job. The rest name the site, its daemons or a process, or repeat an option without effect.
_SLURM_VARIABLES = r"""env | grep -E '^(SLURM|ENVIRONMENT|CUDA_VISIBLE_DEVICES=.)' | sort | grep -vE \
    '^SLURM_(CLUSTER|CONF|JOB_?ID|ARRAY_JOB_ID|TASK_PID|TOPOLOGY|WORKING|NODE_ALIASES|PRIO|EXPORT_ENV|GET_USER)'"""


def _request(options, words):
    return f"#!/bin/bash\n#SBATCH {options}\n{_SLURM_VARIABLES}\n", "run job.sh", words


def _each_line(prefix, show, *lines):
    """Submits a held script with each of these lines, and shows the job or says that it was refused."""
    session = f"""for line in {shlex.join(lines)}; do
        printf '#!/bin/sh\\n%s %s\\n' '{prefix}' "$line" > job.sh; echo "$line => $({show})"; done"""
    return "", session


_SLURM_CASES = {
    "only # starts a comment, and a name with a space needs quotes": (
        *_each_line(
            "#SBATCH",
            """submit -H job.sh 2> /dev/null; [ -z "$job" ] || { squeue -h -j $job -o '%j %l'; scancel $job; }""",
            *(
                "-t 10 ; ten minutes",
                "-t 10; ten minutes",
                "-t 10;",
                "-t 10 // ten",
                "-t 10 ten",
                "-t 10#ten",
            ),
            *(
                "-J two words",
                "--job-name=two words",
                "--job-name= two",
                "--job-name = two",
                "-J 'two words'",
            ),
            *("-J a;b", "-J a; b", "-J it's", "-J a # it's", "-J a \\", "--mail-type=BEGIN, END"),
            "--output= --error= --mail-user= --constraint= --account= --tmp=0",
        ),
        "-t 10 ; ten minutes => refused",
    ),
    "nothing asked": _request("", "SLURM_CPUS_ON_NODE=1"),
    "threads": _request("-N 1 -c 2 --mem=1G -t 1-0 -A Lab --mail-type=END", "SLURM_JOB_ACCOUNT=lab"),
    "tasks": _request("--nodes=1 --ntasks-per-node=2 --mem-per-cpu=300M", "SLURM_NTASKS=2"),
    "one node": _request("--nodes=1", "SLURM_NNODES=1"),
    "least cpus": _request("--mincpus=2 -n 1", "SLURM_CPUS_ON_NODE=2"),
    "gres": _request("--gres=gpu:1 -n 1", "SLURM_JOB_GPUS=0"),
    "for each gpu": _request("--gpus=2 --cpus-per-gpu=1 --mem-per-gpu=300", "SLURM_MEM_PER_GPU=300"),
    "gpus for each task": _request("-n 2 --gpus-per-task=1", "CUDA_VISIBLE_DEVICES=0,1"),
    "exclusive": _request("--exclusive", "CUDA_VISIBLE_DEVICES=0,1"),
    "exclusive among users": _request("--exclusive=user", "SLURM_CPUS_ON_NODE=1"),
    "all memory": _request("--mem=0 -n 1", "SLURM_CPUS_ON_NODE=1"),
    "memory for each cpu of a whole node": (
        """
        #!/bin/bash
        #SBATCH --exclusive --mem-per-cpu=150M
        python3 -c 'import time; kept = b"x" * (200 << 20); time.sleep(0.5); print("fitted")'
        """,
        "run job.sh",
        "fitted",
    ),
    "sbatch's variables": (
        f"#!/bin/bash\n#SBATCH -J script --gpus-per-node=2 -A script\n{_SLURM_VARIABLES}\n",
        "SBATCH_JOB_NAME=variable SBATCH_GPUS_PER_NODE=1 SBATCH_ACCOUNT=variable SLURM_MINE=1 run -J typed job.sh",
        "SLURM_GPUS_ON_NODE=1",
    ),
    "an array over a list of samples": (
        """
        #!/bin/bash
        #SBATCH --job-name="align reads"   # quoted
        #SBATCH --output=logs/%A_%3a-%x.out
        #SBATCH --error=logs/%A_%a.err
        #SBATCH --array=1-5:2%2
        ##SBATCH --array=1-100
        set -euo pipefail
        #SBATCH --array=7
        sample=$(sed -n "${SLURM_ARRAY_TASK_ID}p" samples.txt)
        echo "job=$SLURM_ARRAY_JOB_ID $sample"; env | grep ^SLURM_ARRAY_TASK | sort >&2
        [ $sample != c ]
        """,
        r"mkdir logs; printf '%s\n' a b c d e > samples.txt; run job.sh",
        "job=JOB e",
    ),
    "arrays written as lists": (
        "#!/bin/sh\nenv | grep ^SLURM_ARRAY_TASK | sort > $1$SLURM_ARRAY_TASK_ID\n",
        "for a in 4,0,2 1,2,7 3; do run -o /dev/null -a $a job.sh list$a:; done",
        "SLURM_ARRAY_TASK_MAX=7",
    ),
    "another directory, an input and arguments": (
        """
        #!/bin/bash
        #SBATCH --chdir=sub -i in.txt -o out-%j-%u-%N-%%.txt
        echo "job=$SLURM_JOB_ID $PWD $SLURM_SUBMIT_DIR $# $1 $2 $(umask)"; cat; echo oops >&2; exit 3
        """,
        "mkdir sub; echo input > sub/in.txt; umask 027; run job.sh 'two words' '{}'",
        "ExitCode=3:0",
    ),
    "output is emptied or added to": (
        "#!/bin/sh\necho new\n",
        "echo old | tee a > b; run -o a job.sh; run -o b --open-mode=append job.sh",
        "old\nnew",
    ),
    "a death by a signal": ("#!/bin/bash\nkill -KILL $$\n", "run job.sh", "ExitCode=0:9"),
    "a Python script": (
        "#!/usr/bin/env python3\n#SBATCH -c 2 -o out\nimport os\nprint(os.environ['SLURM_CPUS_PER_TASK'])\n",
        "run job.sh",
        "--- ./out\n2",
    ),
    "a traced script": ("#!/bin/bash -eux\necho one\nfalse\necho two\n", "run job.sh", "+ false"),
    "exported variables": (
        '#!/bin/bash\necho "A=$A B=$B C=$C $SLURM_MINE $(basename "$HOME") $(type -t greet)"\n',
        """greet() { :; }; export -f greet; export A=1 B=2 SLURM_MINE=kept
        for each in ALL NONE A A,C=3 ALL,B=new,HOME=/elsewhere; do
            run --export="$each" -o "try$((++n))" job.sh; done""",
        "A=1 B=new C= kept elsewhere function",
    ),
    "a login shell": (
        '#!/bin/bash -l\nload; echo "$FROM_PROFILE $#"; (return 0 2> /dev/null) || echo "not sourced"\n',
        """echo 'load() { echo loaded; }; FROM_PROFILE=$FROM_PROFILE+' > .bash_profile
        run --export=ALL,HOME=$PWD job.sh a b""",
        "loaded\n+ 2\nnot sourced",
    ),
    "a pipeline of dependencies": (
        '#!/bin/bash\necho "$1 $SLURM_JOB_DEPENDENCY" | tr -d 0-9 >> order; exit $2\n',
        """submit -H -o /dev/null job.sh first 1; first=$job
        submit -o /dev/null -d afternotok:$first job.sh mend 0
        submit -o /dev/null -d afterok:$job,afterany:$first job.sh last 0
        scontrol release $first; drain; ending""",
        "first \nmend afternotok:\nlast",
    ),
    "task by task": (
        """
        #!/bin/bash
        #SBATCH -o /dev/null
        [ $1$SLURM_ARRAY_TASK_ID != a1 ] || until [ -s b3 ] && [ -s c ]; do sleep 0.05; done
        [ $1$SLURM_ARRAY_TASK_ID != a5 ] || exit 1
        ls ${2:-job.sh}${2:+$SLURM_ARRAY_TASK_ID} > $1$SLURM_ARRAY_TASK_ID
        """,
        """submit -H -a 1-5:2 job.sh a; first=$job
        submit -a 1,3,5 -d aftercorr:$first job.sh b a; second=$job
        submit -d afterok:${first}_3 job.sh c a3; squeue -h -j $job -o %E | tr -d 0-9
        submit -d afternotok:${first}_5 job.sh d
        scontrol release $first; until_file b1; until_file d; scancel $second; drain""",
        "--- ./b1\na1\n--- ./b3\na3\n--- ./c\na3\n--- ./d",
    ),
    "a begin time": (
        "#!/bin/bash\n#SBATCH -o /dev/null --begin=01/05/68-10:00\n",
        """submit job.sh; until squeue -h -j $job -o '%T %r %S' | grep BeginTime; do sleep 0.1; done; scancel $job
        run -b 2020-01-01 job.sh""",
        "PENDING BeginTime 2068-01-05T10:00:00",
    ),
    "it submits its own sequel": (
        """
        #!/bin/bash
        #SBATCH -J chain -o /dev/null
        echo "round $1 in $SLURM_JOB_NAME" >> rounds
        [ $1 = 2 ] || sbatch --dependency=afterok:$SLURM_JOB_ID "$0" $(($1 + 1))
        """,
        "submit job.sh 1; until grep -qs 2 rounds; do sleep 0.1; done; drain",
        "round 2 in chain",
    ),
    "it asks about itself": (
        """
        #!/bin/bash
        #SBATCH -t 10 -J curious -A lab --comment=why
        squeue -h -j $SLURM_JOB_ID -o '%j %T %l %a %k %C'
        scontrol show job $SLURM_JOB_ID | grep -oE '\\<(Command|WorkDir|TimeLimit|Account)=\\S+' | sort
        scontrol show hostnames
        start=$(squeue -h -j $SLURM_JOB_ID -o %S) end=$(squeue -h -j $SLURM_JOB_ID -o %e)
        echo $(($(date -d $end +%s) - $(date -d $start +%s)))
        """,
        "run job.sh",
        "curious RUNNING 10:00 lab why 1",
    ),
    "it cancels itself": (
        "#!/bin/bash\n#SBATCH -e /dev/null\necho before; scancel $SLURM_JOB_ID; sleep 60; echo after\n",
        "submit job.sh; drain; ending JobState",
        "JobState=CANCELLED",
    ),
    "it requeues itself": (
        """
        #!/bin/bash
        #SBATCH -e /dev/null --open-mode=append
        echo "start $SLURM_RESTART_COUNT"
        [ -n "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 60; }
        """,
        # Slurm would wait two minutes to start the job again, and kills one that starts in the second of its requeue.
        """submit job.sh; until_file slurm-$job.out
        until grep -qs 'start 1' slurm*; do
            state=$(squeue -h -j $job -o %T); sleep 1
            [ "$state" != PENDING ] || scontrol update jobid=$job starttime=now &> /dev/null
        done
        drain; ending""",
        "start \nstart 1",
    ),
    "a chosen temporary directory": (
        "#!/bin/sh\n#SBATCH -o out#put\necho kept > $TMPDIR/file\n",
        "mkdir big; TMPDIR=$PWD/big run job.sh",
        "./big/file\nkept\n--- ./out\n",
    ),
    "limits of the submitter": (
        "#!/bin/bash\nulimit -s\n",
        "ulimit -S -s 20000; run job.sh",
        "20000",
    ),
    "it may not requeue itself": (
        "#!/bin/bash\n#SBATCH --no-requeue\nscontrol requeue $SLURM_JOB_ID 2> /dev/null; echo $?\n",
        "run job.sh",
        "JobState=COMPLETED",
    ),
    "it saves on a signal": (
        """
        #!/bin/bash
        trap 'echo saved; exit 0' USR1
        sleep 60 & echo started > started; wait
        """,
        "submit job.sh; until_file started; scancel -b -s USR1 $job; drain; ending",
        "saved",
    ),
    "steps": (
        """
        #!/bin/bash
        #SBATCH -c 2 --gres=gpu:1 -e /dev/null
        export MINE=1
        srun -J inner -n 1 -c 1 -o step_%s.txt printenv SLURM_JOB_NAME SLURM_CPUS_PER_TASK SLURM_NTASKS SLURM_STEP_ID
        srun --export=NONE /usr/bin/printenv MINE; srun --export=ALL,OTHER=2 printenv MINE OTHER
        for options in '-c 3' '-G 2' '-w elsewhere' '-x cluster'; do srun $options true; echo "$options: $?"; done
        srun no-such-program; echo $?; srun sh -c 'exit 7'
        """,
        "run job.sh",
        "ExitCode=7:0",
    ),
    "steps in the background share the CPUs and GPUs out": (
        """
        #!/bin/bash
        #SBATCH -n 2 --gres=gpu:2 -e /dev/null
        for i in 1 2 3 4; do
            srun -n1 --exclusive --gres=gpu:1 sh -c '
                mkdir gpu$CUDA_VISIBLE_DEVICES || echo shared; echo $CUDA_VISIBLE_DEVICES >> .used
                until [ $(wc -l < .used) -ge 2 ]; do sleep 0.05; done; rmdir gpu$CUDA_VISIBLE_DEVICES' &
        done
        wait; sort -u .used; wc -l < .used; rm .used
        """,
        "run job.sh",
        "0\n1\n4",
    ),
    "filters and orders of squeue and scancel": (
        "#!/bin/sh\n",
        """submit -H -A x -J b --mem=2G job.sh; first=$job; submit -H -A y -J a -t 5 job.sh
        submit -H -J c -t 100 job.sh
        for options in '-A X' '-A x,y' '-A z' '-S -j' '-S l' '-S m,j --noconvert' "-u $(id -u)" '-w n[1-2]'; do
            echo $options; squeue -h -S j -o '%j %a %m' $options 2> /dev/null; done
        SQUEUE_FORMAT=%j SQUEUE_ACCOUNT=y squeue
        scontrol requeue $first 2> /dev/null; echo $?
        scancel ${first}_1; SCANCEL_STATE=RUNNING scancel $first; scancel -A y
        squeue -h -S j -o %j; scancel -u tester""",
        "-A X\nb x 2G\n",
    ),
}


@on_slurm
@cases(_SLURM_CASES)
def test_an_sbatch_script_gives_what_it_gives_on_slurm(slurm_site, script, session, words):
    assert words in slurm_site.compare(script, session)


_GRID_ENGINE_VARIABLES = r"""env | sort | sed -E "s/([oe])$JOB_ID\b/\1JOB/" | grep -E \
    '^(JOB_NAME|REQ|NSLOTS|NHOSTS|NQUEUES|QUEUE|PE=|RESTARTED|ENVIRONMENT|USER|LOGNAME|HOME|HOSTNAME|PWD|SGE_(ACCOUNT|CWD|O_|STD|TASK))'"""
_GRID_ENGINE_CASES = {
    "only # starts a comment, and a name is one word": (
        *_each_line(
            "#$",
            """submit -h job.sh 2> /dev/null
            [ -z "$job" ] || { qstat -j $job | sed -n 's/^job_name: *//p'; qdel $job > /dev/null; }""",
            *(
                "-l h_rt=600 ; ten minutes",
                "-l h_rt=600; ten minutes",
                "-l h_rt=600;",
                "-cwd ; here",
                "-cwd;",
            ),
            *("-l h_rt=600 ten", "-l h_rt=600, h_vmem=1G", "-l 'h_rt=600 h_vmem=1G'", "-l h_rt=1.5:0:0#long"),
            *("-N two words", "-N two\\ words", "-N a;b", "-N a; b", "-N a#b", "-N 'a#b'", "-N it's"),
            *("-pe smp 2;", "-l h_cpu=600,arch=lx*"),
        ),
        "-N two words => refused",
    ),
    "threads": (
        f"""#!/bin/bash\n#$ -S /bin/bash -cwd\n#$ -N fit -pe smp 2 -A lab\n#$ -l h_rt=1:00:00,h_vmem=1G
        {_GRID_ENGINE_VARIABLES}; cut -d ' ' -f 1-3 $PE_HOSTFILE; echo job=$JOB_ID >&2; exit 3""",
        "run job.sh",
        "exit 3",
    ),
    "it starts at home": (
        '#$ -j y\necho "$PWD"; echo "$SGE_O_WORKDIR" >&2\n',
        "run -N $(basename $PWD) job.sh; mv ~/$(basename $PWD).o$job .",
        "/tester\n",
    ),
    "an array": (
        f"#$ -cwd -t 2-6:2 -tc 2\n#$ -o logs/$JOB_ID.$TASK_ID.$JOB_NAME -e logs\n{_GRID_ENGINE_VARIABLES} | grep TASK",
        "mkdir logs; run job.sh",
        "SGE_TASK_STEPSIZE=2",
    ),
    "variables": (
        '#$ -cwd -j y -v C=3\necho "A=$A B=$B C=$C"\n',
        "export A=1 B=2; run -o plain job.sh; run -o all -V job.sh; run -o some -v A,C=4 job.sh",
        "A=1 B= C=4",
    ),
    "another directory, an input and arguments": (
        '#$ -i in.txt -o out -j y\necho "$PWD $# $1"; cat\n#$ -N late\necho $JOB_NAME\n',
        "mkdir sub; echo input > sub/in.txt; echo old > sub/out; run -wd $PWD/sub job.sh first second",
        "old\n",
    ),
    "a file of defaults": (
        "#$ -N script\necho $JOB_NAME $NSLOTS\n",
        r"printf '# mine\n-cwd -j y\n-N default -pe smp 2\n' > .sge_request; run job.sh",
        "script 2",
    ),
    "limits on each process": (
        "#$ -S /bin/bash -cwd -pe smp 2 -l h_stack=32M,h_fsize=1M,h_cpu=100\nulimit -s; ulimit -f; ulimit -t\n",
        "run job.sh",
        "65536\n1024",
    ),
    "a soft time limit": (
        "#$ -S /bin/bash -cwd -j y -l s_rt=3,h_rt=60\ntrap 'echo warned; exit' USR1; sleep 60 & wait; exit\n",
        "run job.sh > /dev/null",
        "warned",
    ),
    "a command": ("", "run -cwd -j y -b y echo '$JOB_NAME' 'a  b' '${PATH##*:}'", "echo a b /usr/games"),
    "a death by a signal": ("#$ -cwd\nkill -KILL $$\n", "run job.sh", "exit 1"),
    "exit code 99": ("#$ -cwd -j y\necho $RESTARTED; [ $RESTARTED != 0 ] || exit 99\n", "run job.sh", "0\n1"),
    "only checked": ("#$ -cwd\necho ran\n", "qsub -w v job.sh > /dev/null; echo $?; qstat", "0\n"),
    "it submits its own sequel": (
        """
        #$ -cwd -j y -o /dev/null -N chain
        echo "round $1" >> rounds
        [ $1 = 2 ] || qsub -hold_jid $JOB_ID job.sh $(($1 + 1))
        """,
        "submit job.sh 1; until grep -qs 2 rounds; do sleep 0.1; done; drain",
        "round 2",
    ),
    "task by task": (
        """
        #$ -S /bin/bash -cwd -j y -o /dev/null -t 1-2
        [ $1$SGE_TASK_ID != a1 ] || until [ -s b2 ]; do sleep 0.05; done
        ls $2$SGE_TASK_ID > $1$SGE_TASK_ID 2> /dev/null
        """,
        """submit -h -N first job.sh a none; first=$job; submit -hold_jid_ad first job.sh b a
        qstat -s hd | tail -n +3 | cut -c 17-26,41-45; qalter -h U $first > /dev/null; until_file b1; drain""",
        "--- ./b1\na1\n--- ./b2\na2",
    ),
    "a begin time": (
        "#$ -cwd -j y -o /dev/null -a 203501051000\necho ran > out\n",
        """submit job.sh; qstat -s ha | tail -n +3 | cut -c 17-26,41-45; qstat -j $job | grep execution_time
        qalter -a 202001010000 $job > /dev/null; until_file out; drain""",
        "Fri Jan  5 10:00:00 2035",
    ),
    "it deletes itself": (
        "#$ -S /bin/bash -cwd -j y\necho before; qdel $JOB_ID > /dev/null; sleep 60; echo after\n",
        "submit job.sh; drain",
        "before",
    ),
    "filters of qstat and qdel": (
        "true\n",
        """submit -h -N held job.sh; first=$job; submit -hold_jid held -N later job.sh
        for kind in h hu hj hd ho p r; do echo $kind $(qstat -s $kind | tail -n +3 | cut -c 17-26); done
        qdel -u other $first > /dev/null; echo $?; qdel $first.5 > /dev/null; echo $?
        qstat | tail -n +3 | cut -c 17-26; qdel later held > /dev/null""",
        "hu held\nhj later",
    ),
}


@on_grid_engine
@cases(_GRID_ENGINE_CASES)
def test_a_grid_engine_script_gives_what_it_gives_there(grid_engine_site, script, session, words):
    assert words in grid_engine_site.compare(script, session)


@on_slurm
@pytest.mark.parametrize(
    ("start", "command", "is_refused"),
    [
        ("#!/bin/bash", "scancel", False),
        ("#!/bin/bash -l", "env scancel", False),
        ("#!/bin/sh\n#SBATCH --export=NONE", "scancel", False),
        ("#!/bin/bash", "/usr/bin/scancel", True),
        ("#!/bin/bash", "bash -lc 'scancel $0'", True),
    ],
)
def test_a_job_cannot_cancel_one_of_the_real_slurm(slurm_site, start, command, is_refused):
    session = """other=$(command sbatch --parsable -H --wrap true); rota submit job.sh $other > /dev/null; drain
        command squeue -h -j $other -o %T; command scancel $other"""
    # Where the two ids are the same, it cancels itself.
    said = slurm_site.session(
        f"{start}\n#SBATCH -J own\ntrap '' TERM; {command} $1; echo status $?\n", session
    )
    assert said.startswith("PENDING\n") and f"status {int(is_refused)}" in said


@on_grid_engine
@pytest.mark.parametrize(
    ("start", "command", "words"),
    [
        ("#$ -S /bin/bash", "env qdel", "does not exist"),
        ("#$ -S /bin/sh", "env qdel", "does not exist"),
        ("#$ -S /bin/bash -V", "export SGE_CELL=default PATH=/usr/bin:$PATH; qdel", "does not exist"),
        ("#$ -S /bin/sh", "/usr/bin/qdel", "this-job-runs-on-rota"),
    ],
)
def test_a_job_cannot_delete_one_of_the_real_grid_engine(grid_engine_site, start, command, words):
    session = """command qsub -h -N other -b y true > /dev/null; rota submit job.sh > /dev/null; drain
        command qdel other"""
    said = grid_engine_site.session(f"{start} -cwd -j y\n{command} other\n", session)
    assert said.startswith("tester has deleted job") and words in said


@pytest.mark.parametrize(
    ("dialect", "package"), [(Dialect.SLURM, "slurm-client"), (Dialect.GRID_ENGINE, "gridengine-client")]
)
def test_each_real_command_has_a_stand_in(need, dialect, package):
    need(slurm if dialect is Dialect.SLURM else gridengine)
    files = Path(f"/var/lib/dpkg/info/{package}.list").read_text().splitlines()
    real = {Path(file).name for file in files if file.startswith("/usr/bin/")}
    assert len(real) > 10
    assert real - set(COMMANDS[dialect]) == set()


@on_slurm
def test_a_cluster_that_a_job_starts_reaches_the_real_slurm(slurm_site):
    rota = shlex.join(ROTA)
    script = f"""#!/bin/bash
        export ROTA_HOME=$PWD/.inner; {rota} server 2> /dev/null & until [ -e .inner/server.lock ]; do sleep 0.05; done
        {rota} run --on slurm -- sh -c 'echo ran on $ROTA_NODE' 2>&1
        {rota} down --machines > /dev/null 2>&1; wait; rm -r .inner"""
    assert "ran on slurm" in slurm_site.session(script, "run job.sh")
