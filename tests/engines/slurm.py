"""A real Slurm, on its fastest settings. Its two GPUs are only counted: there are no such devices.

`Lab` is a default installation. `Site` adds accounting, and enforces its limits.
"""

import contextlib

from engines import box
from engines.batch import BatchLab, replaced
from support.clusters import until

_SETTINGS = """ClusterName=lab
SlurmctldHost=cluster
SlurmUser=root
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool/%n
SlurmdPidFile=/run/slurmd-%n.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd-%n.log
SlurmctldPidFile=/run/slurmctld.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerType=sched/builtin
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
GresTypes=gpu,scratch
{nodes}
PartitionName=main Nodes=ALL Default=YES
PartitionName=short Nodes=ALL MaxTime=10 Hidden=YES
PartitionName=narrow Nodes=ALL MaxNodes=1
{lines}
"""
_OF_A_SITE = """AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=cluster
AccountingStorageEnforce=associations,limits,qos
AccountingStorageTRES=gres/gpu
"""
_OF_ACCOUNTING = """DbdHost=cluster
SlurmUser=root
LogFile={home}/slurmdbd.log
PidFile=/run/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""
_NODE = "NodeName={name} NodeHostname=cluster Port={port} CPUs=2 RealMemory=4000 Gres=gpu:big:2,scratch:100"


def unavailable():
    return box.unavailable("munged", "slurmctld", "slurmd", "sbatch", "slurmdbd", "mariadbd")


class Lab(BatchLab):
    _SHOW_ALL = """squeue --all --format=%all; scontrol --all --details show job
        for job in $(squeue --all --noheader --format=%i); do scontrol write batch_script $job -; done"""
    _CGROUPS = ""

    def __init__(self, nodes=("cluster",), *, lines=()):
        """Each node is a slurmd of its own, on the one host. `lines` are added to slurm.conf."""
        self._nodes, self._lines = nodes, lines

    def _start(self):
        self.settings = {"kind": "slurm", "cpus": 1, "partition": "main"}
        self.refused = {"partition": "nowhere"}, "Invalid partition name specified"
        home = self.box.home("root")
        self._settings = home / "slurm.conf"
        nodes = (_NODE.format(name=name, port=6820 + index) for index, name in enumerate(self._nodes))
        text = _SETTINGS.format(home=home, nodes="\n".join(nodes), lines="\n".join(self._lines))
        self._settings.write_text(text)
        (home / "gres.conf").write_text(
            "Name=gpu Type=big File=/run/gpu[0-1]\nName=scratch Count=100 Flags=CountOnly\n"
        )
        (home / "cgroup.conf").write_text(self._CGROUPS)
        self.box.variables["SLURM_CONF"] = self._settings
        self.box.shell(
            """chmod 644 *.conf; mkdir -m 755 state spool /run/munge; mknod /run/gpu0 c 1 3; mknod /run/gpu1 c 1 5
            mungekey --create --keyfile=$HOME/munge.key
            munged --key-file=$HOME/munge.key --log-file=$HOME/munge.log --seed-file=$HOME/munge.seed"""
        )
        self._start_controller()
        for name in self._nodes:
            self.box.shell(f"mkdir -m 755 spool/{name}; slurmd -N {name}")
        until(lambda: self.box.shell("sinfo -h -p main -o %T", check=False) == "idle\n")

    def _start_controller(self):
        self.box.shell("slurmctld")

    def queue(self):
        return self.box.shell("squeue --all --noheader --format=%j").split()

    def kill(self, name):
        self.box.shell(f"scancel --name={name}", check=False)

    @contextlib.contextmanager
    def unreachable(self):
        """The controller hangs. Afterwards it reads what it was sent, so a submission may yet succeed."""
        with replaced(self._settings, self._settings.read_text() + "MessageTimeout=1\n"):
            self.box.shell("kill -STOP $(cat /run/slurmctld.pid)")
            try:
                yield
            finally:
                self.box.shell("kill -CONT $(cat /run/slurmctld.pid)")


class Site(Lab):
    """tester has the accounts physics, which is the default, and lab42. The QOS is normal, with no limit yet."""

    def __init__(self, *commands, nodes=("cluster",), lines=()):
        """`commands` are for sacctmgr, such as "modify qos normal set MaxSubmitJobsPerUser=2"."""
        super().__init__(nodes, lines=(_OF_A_SITE, *lines))
        self._commands = commands

    def sacctmgr(self, *commands):
        """A controller that runs already hears of the change a moment later."""
        self.box.shell("\n".join(f"sacctmgr --immediate {command}" for command in commands))

    def sacct(self, *fields):
        """These fields of each of tester's jobs."""
        listing = self.box.shell(f"sacct --allocations -nP --format={','.join(fields)}", "tester")
        return [tuple(line.split("|")) for line in listing.splitlines()]

    def federate(self):
        """Adds the cluster far, with one node, to a federation with this one."""
        self.sacctmgr(
            "add cluster far",
            "add account physics cluster=far",
            "add user tester account=physics cluster=far",
        )
        self.box.shell(
            """mkdir -m 755 far far/{state,spool,spool/cluster}; cp {gres,cgroup}.conf far
            sed "s/=lab$/=far/; s|=$HOME/|&far/|; s|/run/slurm|&-far-|; s/Port=6820/Port=7820/" \\
                slurm.conf > far/slurm.conf
            echo SlurmctldPort=7817 >> far/slurm.conf; export SLURM_CONF=$HOME/far/slurm.conf
            slurmctld; slurmd -N cluster"""
        )
        until(lambda: "idle" in self.box.shell("sinfo -M far -h -p main -o %T", check=False))
        self.sacctmgr("add federation both clusters=lab,far")
        until(lambda: "Synced:Yes" in self.box.shell("scontrol show federation"))

    def _start_controller(self):
        home = self.box.home("root")
        (home / "slurmdbd.conf").write_text(_OF_ACCOUNTING.format(home=home))
        self.box.shell(
            """chmod 600 slurmdbd.conf; options="--no-defaults --datadir=/run/database --innodb-log-file-size=8M"
            touch database.log; mariadb-install-db $options --skip-test-db
            mariadbd $options --user=root --socket=/run/database/socket --skip-grant-tables &> database.log &"""
        )
        until(lambda: "ready for connections" in (home / "database.log").read_text())
        self.box.shell("MARIADB_TLS_DISABLE_PEER_VERIFICATION=1 slurmdbd")  # or newer libraries insist on TLS
        until(lambda: not self.box.shell("sacctmgr --noheader list cluster", check=False))
        self.sacctmgr(
            "add cluster lab",
            "add account physics,lab42",
            "add user tester,other account=physics,lab42 defaultaccount=physics",
            *self._commands,
        )
        super()._start_controller()
