"""The same shell session on a real engine and on the stand-ins, each with two CPUs, prints the same."""

import difflib
import re
import shlex

import pytest

from engines import gridengine, slurm
from support.clusters import ROTA

_START = r"""
say() { echo "\$ $*"; "$@" 2>&1; echo "[$?]"; }
until_says() { until eval "$1" 2>&1 | grep -q "$2"; do sleep 0.05; done; }
mkdir work$ON; cd work$ON; printf '#!/bin/sh\nenv > env.$JOB_ID$SLURM_ARRAY_TASK_ID\nexec sleep 100\n' > job.sh
"""
_SLURM = r"""
say sbatch job.sh
until_says 'squeue -h -t R' job.sh
say sbatch --parsable -H -J held --comment=tok -t 90 job.sh
say sbatch --parsable --array=1-5%2 -J a_long_array_name --mem=100M -c1 -t 5 job.sh
until_says 'cat env.1' SLURM_JOB_ID
until_says 'squeue -h -j 3 -t PD -o %r' Resources
say squeue
say squeue -r -t PD
say squeue -h -r -o '%i|%F|%K|%T|%r|%j|%k|%N|%l|%C|%5u|%.7t'
say squeue -j 2 -O JobID,Name:.12,State
say squeue -h -u tester -n held -o %m
say grep -E '^SLURM_(ARRAY_|CPUS_|JOB_(NAME|NUM|NODE|USER|CPUS)|MEM|NNODES|NODE(ID|LIST)|PROCID|TASKS)' <(sort env.1)
scontrol show job 2 | grep -oE '\<(JobId|JobName|JobState|Reason|TimeLimit|Restarts|ExitCode|StdOut|Comment)=\S+' | sort
say sinfo -o '%.5a %.10l %.6D %.6t %N %c %C'
sinfo -s | head -2
sinfo -l | sed -n 2,3p
say sinfo -R
say scontrol update JobId=2 TimeLimit=+30 Name=renamed
say scontrol update JobId=2 TimeLimit-=1
say squeue -h -j 2 -o '%j %l'
say squeue --start -j 2
scontrol show node | grep -oE '\<(NodeName|CPUAlloc|CPUTot|State)=\S+'
scontrol show partition | grep -oE '\<(Default|DefaultTime|MaxTime|Nodes|State|TotalCPUs)=\S+' | head -6
say scontrol show partition nowhere
say scontrol show res
say scontrol show reservation none
scontrol show config | grep -E '^(MinJobAge|SLURM_VERSION|SelectType) '
say sbatch -V | sed s/-wlm//
say scancel 3_3 '3_[4-5]'
say squeue -h -j 3 -t PD -r -o %i
say scancel -v 99999
say scancel 99999
say scancel abc
say squeue -j 99999
say scancel 1 2 3
until ! squeue -h | grep -q .; do sleep 0.05; done
say squeue
say squeue -h -t all -j 1,2 -o '%i %t %T'
say squeue -h -j 1
say scancel -v 1
say sbatch -W -o /dev/null --wrap 'exit 3' | tail -1
say srun sh -c 'echo $SLURM_STEP_ID; exit 4' | grep -v '^srun:'
say salloc -Q -n 1 sh -c 'echo $SLURM_JOB_NAME $SLURM_NTASKS $SLURM_STEP_ID; exit 5'
"""
_GRID_ENGINE = r"""
say qsub -cwd job.sh
until_says qstat ' r '
say qsub -terse -cwd -N a_long_array_name -t 1-4 job.sh
until_says 'cat env.2' JOB_ID
until_says qstat ' r .* 1$'
say qsub -cwd -t 2-8:3 job.sh
say qsub -terse -h -cwd <<< true
say qstat
say qstat -g d -s p
say qstat -f | sed -E 's/^\S+@cluster +(.{21}).{8}/\1/'
qstat -f -xml | tail -n +3 | tr -d ' ' | grep -v load_avg
say qstat -u tester -s rs
qstat -xml | tail -n +3 | tr -d ' '
say grep -E '^(JOB_(ID|NAME)|NSLOTS|NHOSTS|RESTARTED|ENVIRONMENT|SGE_(TASK|CWD|O_WORK|O_HOST|STD))' <(sort env.2)
qhost -q -j | sed -E 's/^(cluster +\S+ +2) .*/\1/'
qhost -help | head -1
say qalter -h U -l h_rt=90 4 | sort
say qdel 3 4
say qdel 2 -t 4
say qdel 2
say qdel job.sh
say qdel 99999
say qstat -j 99999
until ! qstat | grep -q .; do sleep 0.05; done
say qstat
say qsub -sync y -cwd -b y -N b exit 3 | sort
until_says 'qacct -j 5' exit_status
qacct -j 5 | grep -E '^(=|hostname|group|owner|project|job|taskid|account|slots|failed|exit_status)' | sed 's/ *$//'
say qacct -j 99999
qacct -o tester | head -1 | tr -s ' '
ls
"""


def _steady(text):
    """Without what differs between any two runs or sites."""
    text = re.sub(r"\d\d/\d\d/\d{4} [\d:]{8}|\d{4}-\d\d-\d\dT[\d:]{8}|\b0:\d\d\b|0\.\d{5}", "_", text)
    text = re.sub(r"work(real|rota)", "work", text)
    return (
        text.replace("   main", "default")
        .replace("main*   ", "default*")
        .replace("all.q  ", "default")
        .replace("all.q@cluster  ", "default@cluster")
        .replace("all.q", "default")
    )


@pytest.mark.parametrize(
    ("engine", "session"), [(slurm, _SLURM), (gridengine, _GRID_ENGINE)], ids=["slurm", "sge"]
)
def test_the_stand_ins_print_what_the_real_commands_do(need, engine, session):
    need(engine)
    rota = shlex.join(ROTA)
    start = f"""export ROTA_HOME=$HOME/rota; {rota} shims bin 2> /dev/null; PATH=$HOME/bin:$PATH
        {rota} server 2> /dev/null & until [ -e rota/server.lock ]; do sleep 0.05; done
        {rota} agent --cpus 2 2> /dev/null & until sinfo | grep -q idle; do sleep 0.05; done"""
    with engine.Lab() as lab:
        real = lab.box.shell(f"ON=real{_START}{session}", "tester", check=False)
        ours = lab.box.shell(f"{start}\nON=rota{_START}{session}", "tester", check=False)
    assert len(real.splitlines()) > 60
    changes = difflib.unified_diff(_steady(real).splitlines(), _steady(ours).splitlines(), lineterm="", n=1)
    assert not (shown := "\n".join(changes)), shown
