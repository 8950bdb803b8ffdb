"""A real Grid Engine, from Debian's packages, on its fastest settings. Its two GPUs are only counted."""

import re

from engines import box
from engines.batch import BatchLab, replaced
from support.clusters import until

_DAEMONS = "/usr/lib/gridengine"
_START = rf"""
for place in /var/lib/gridengine /var/spool/gridengine; do
    copy=$HOME/$(basename $(dirname $place)); cp -a $place $copy; mount --bind $copy $place
done
mkdir -m 1777 tmp; install -d -o sgeadmin /run/gridengine
cp -L /etc/services services; ln -sf $HOME/services /etc/services
echo cluster > $SGE_ROOT/default/common/act_qmaster
{_DAEMONS}/sge_qmaster
timeout 30 sh -c 'until qconf -sh; do sleep 0.05; done'
qconf -as cluster

change() {{ for pair in "${{@:2}}"; do sed -i "s|^${{pair%% *}} .*|$pair|" $1; done; }}
qconf -sc | sed -E '/^h_vmem /s/ NO / YES /' > complexes
printf '%s\n' 'gpu gpu INT <= YES YES 0 0' 'job_gpu job_gpu INT <= YES JOB 0 0' >> complexes
qconf -Mc complexes
printf '%s\n' 'pe_name smp' 'slots 99' 'user_lists NONE' 'xuser_lists NONE' 'start_proc_args NONE' \
    'stop_proc_args NONE' 'allocation_rule $pe_slots' 'control_slaves FALSE' 'job_is_first_task TRUE' \
    'urgency_slots min' 'accounting_summary FALSE' 'qsort_args NONE' > smp
qconf -Ap smp
qconf -ssconf > scheduler
change scheduler 'schedule_interval 0:0:1' 'flush_submit_sec 1' 'flush_finish_sec 1' 'schedd_job_info true'
qconf -Msconf scheduler
qconf -sconf | tail -n +2 > global
change global 'load_report_time 0:0:1' 'mailer /bin/true'
qconf -Mconf global
{_DAEMONS}/sge_execd
qconf -sq > queue
change queue 'qname all.q' 'hostlist cluster' 'slots 2' 'pe_list smp' 'load_thresholds NONE' "tmpdir $HOME/tmp" \
    'rerun TRUE' 'complex_values gpu=2,job_gpu=2'
qconf -Aq queue
"""


def unavailable():
    return box.unavailable("qsub", f"{_DAEMONS}/sge_qmaster", f"{_DAEMONS}/sge_execd")


class Lab(BatchLab):
    _SHOW_ALL = "qstat -u '*' -r -xml; qstat -j '*'"

    def _start(self):
        self.settings = {"kind": "gridengine", "cpus": 1, "engine_queue": "all.q"}
        self.refused = {"engine_queue": "nowhere"}, 'unknown queue "nowhere"'
        self.box.variables |= {"SGE_ROOT": "/var/lib/gridengine", "SGE_CELL": "default"}
        self.box.shell(_START)
        until(lambda: re.search(r"all\.q@cluster .* lx-\w+ *$", self.box.shell("qstat -f"), re.MULTILINE))

    def queue(self):
        return re.findall(r"Full jobname: +(\S+)", self.box.shell("qstat -u '*' -r"))

    def kill(self, name):
        self.box.shell(f"qdel -u tester {name}", check=False)

    def unreachable(self):
        """Commands look for the master at a port where there is none."""
        return replaced(self.box.home("root") / "services", "sge_qmaster 6446/tcp\nsge_execd 6445/tcp\n")
