import os
import re
import shlex
import sys

import pytest

from rota.errors import RefusedError
from rota.pools import programs

from support.clusters import ROTA, gate, lines, until
from support.pseudo_terminal import Terminal


def running(cluster, job, count=1):
    cluster.until_started(job, count)
    return job


def test_shims_are_written_for_one_family_or_both_and_replace_nothing_else(cluster):
    cluster.rota("shims", "bin", "--gridengine")
    assert set(os.listdir(cluster.cwd / "bin")) == {
        "qacct",
        "qalter",
        "qdel",
        "qhost",
        "qrsh",
        "qstat",
        "qsub",
    }
    (real := cluster.cwd / "bin/sbatch").write_text("a real one")
    assert "rota did not write it" in cluster.rota("shims", "bin", status=1).stderr
    assert real.read_text() == "a real one"
    real.unlink()
    assert len(cluster.json("shims", "bin")) == 18


def test_a_pool_passes_over_a_shim(stand_ins, tmp_path):
    with pytest.raises(RefusedError, match="there is no real sbatch"):
        programs.run(["sbatch"], env={"PATH": str(stand_ins)})
    (tmp_path / "sbatch").write_text("#!/bin/sh\necho real")
    (tmp_path / "sbatch").chmod(0o755)
    assert programs.run(["sbatch"], env={"PATH": f"{stand_ins}:{tmp_path}"}).stdout == "real\n"


def test_nextflows_lines_for_slurm(cluster, sh):
    header = "#SBATCH --array 0-2\n#SBATCH -J nf-a_(1)\n#SBATCH -o /dev/null\n#SBATCH --no-requeue\n"
    header += (
        "#SBATCH --signal B:USR2@30\n#SBATCH -c 1\n#SBATCH -t 01:00:00\n#SBATCH --mem 100M\n#SBATCH -A lab\n"
    )
    cluster.script(f"#!/bin/bash\n{header}[ $SLURM_ARRAY_TASK_ID = 0 ] || {gate()}", ".command.run")
    job = int(re.fullmatch(r"Submitted batch job (\d+)\n", sh("sbatch .command.run"))[1])
    until(lambda: cluster.client.show(job).tasks.succeeded == 1)
    running(cluster, job, 2)
    held = int(sh("sbatch --parsable -H --wrap true"))
    for options in ("-p default -u $USER", "--only-job-state"):
        listed = sh(f"squeue --noheader -o '%i %t' -t all {options}").splitlines()
        assert {f"{job}_0 CD", f"{job}_1 R", f"{job}_2 R", f"{held} PD"} <= set(listed)
        assert {len(line.split(" ")) for line in listed} == {2}
    assert sh(f"scancel {job}_1 {job}_2 {held}") == ""
    assert cluster.client.wait(job).tasks.cancelled == 2


@pytest.mark.cold_start
def test_nextflows_lines_for_grid_engine(cluster, sh):
    header = (
        f'#$ -t 1-3\n#$ -N nf-a\n#$ -o "{cluster.cwd}/a log"\n#$ -j y\n#$ -terse\n#$ -notify\n#$ -l slots=2\n'
    )
    header += "#$ -l h_rt=01:00:00\n#$ -l h_rss=200M,mem_free=200M\n"
    body = f"cd {cluster.cwd}; trap 'echo notified; exit' USR2; touch ready; {gate()}"
    cluster.script(f"#!/bin/bash\n{header}{body}", ".command.run")
    job = int(re.fullmatch(r"(\d+)\.1-3:1\n", sh("qsub -terse - < .command.run"))[1])
    until((cluster.cwd / "ready").exists)
    rows = [line.split() for line in sh("qstat -q default").splitlines()[2:]]
    assert [(row[0], row[4], row[-1]) for row in rows] == [(str(job), "r", "1"), (str(job), "qw", "2-3:1")]
    sh(f"qdel {job}.1 {job}.2 {job}.3")
    assert cluster.client.wait(job).tasks.cancelled == 3
    assert "notified" in lines(cluster.cwd / "a log")


def test_batchtools_lines(cluster, sh):
    queued = "squeue --user=$USER --states=PD,CF,RF,RH,RQ,SE --noheader --format=%i -r"
    active = "squeue --user=$USER --states=R,S,CG,RS,SI,SO,ST --noheader --format=%i -r"
    assert sh(f"{queued}; {active}; qstat -u $USER -s p; qstat -u $USER -s rs") == ""
    header = (
        "#SBATCH --output=log_%a --error=log_%a --time=5 --ntasks=1 --mem-per-cpu=100 --partition='default'"
    )
    cluster.script(f"#!/bin/bash\n{header} --array=1-4\necho out; echo err >&2; {gate()}", "job")
    job = running(cluster, int(sh("sbatch job").split()[3]), 2)
    assert (sh(queued), sh(active)) == (f"{job}_3\n{job}_4\n", f"{job}_1\n{job}_2\n")
    until(lambda: lines(cluster.cwd / "log_1") == ["out", "err"])
    other = int(re.search(r"\d+", sh("printf '#$ -N b -j y -o b -cwd -V -q default\\ntrue' | qsub"))[0])

    def numbers(state):
        return [int(line.split()[0]) for line in sh(f"qstat -u $USER -s {state}").splitlines()[2:]]

    assert (numbers("p"), numbers("rs")) == ([job, other], [job, job])


def test_clustermq_submits_on_stdin_and_cancels_by_name(cluster, sh):
    cluster.script(
        "#$ -N cmq1 -j y -o /dev/null -cwd -V -t 1-3 -pe smp 1 -l m_mem_free=1073741824\n" + gate(), "a"
    )
    cluster.script("#!/bin/sh\n#SBATCH --job-name=cmq2 --output=/dev/null --array=1-3\n" + gate(), "b")
    sh("qsub < a; sbatch < b; qdel cmq1; scancel --name cmq2")
    assert [cluster.client.wait(name).state for name in ("cmq1", "cmq2")] == ["cancelled"] * 2


def test_sacct_names_each_way_to_end(cluster, sh):
    codes = ("true", "exit 3", "kill -SEGV $$")
    jobs = [cluster.shell(code) for code in codes] + [cluster.shell("sleep 60", time="100ms")]
    for job in jobs:
        cluster.client.wait(job)
    array = int(sh("sbatch --parsable -H -a 1-9,12%4 --wrap true"))
    sh(f"scancel {array}_[1-4]")
    shown = sh(f"sacct -o JobID,State,ExitCode --parsable2 {' '.join(f'-j {job}' for job in [*jobs, array])}")
    assert shown.splitlines() == [
        "JobID|State|ExitCode",
        *map("{}|{}".format, jobs, ["COMPLETED|0:0", "FAILED|3:0", "FAILED|0:11", "TIMEOUT|0:15"]),
        f"{array}_[1-4%4]|CANCELLED|0:0",
        f"{array}_[5-9,12%4]|PENDING|0:0",
    ]
    assert re.search(rf"^{jobs[1]} +sh +default +1 +FAILED +3:0 $", sh("sacct -S now-1hour"), re.MULTILINE)


def test_sacct_honours_its_filters(cluster, sh):
    first = int(sh("sbatch --parsable -W -A Lab -q high --mem 1G --wrap true"))
    second = int(sh("sbatch --parsable -H -A other --wrap true"))

    def listed(options):
        return list(map(int, sh(f"sacct -nP -o JobID -j {first},{second} {options}").split()))

    assert [listed(f"-A {accounts}") for accounts in ("lab", "LAB,other", "x")] == [
        [first],
        [first, second],
        [],
    ]
    assert (listed("-q high"), listed("-E now-1hour"), listed("-S 2999-01-01")) == ([first], [], [second])
    assert (listed("-s R"), listed("-s R -S now-1hour")) == ([], [first])
    assert sh(f"SACCT_FORMAT=Account,QOS,ReqMem sacct -nP --noconvert -j {first}") == "lab|high|1024M\n"
    assert listed("-S 01/01/20 -E now+1hour") == [first, second]
    assert {"JobID", "MaxRSS"} < set(sh(f"sacct -P -o ALL -j {first}").split("|"))


def test_other_users_see_a_jobs_account_and_no_more(fresh, sh):
    fresh.listen()
    job = int(sh("sbatch --parsable -H -A lab --comment secret --wrap true", on=fresh))
    seen = fresh.as_user("bob").statuses([job])[job].batch_compat
    assert (seen.account, seen.comment, seen.submit_dir, seen.stdout) == ("lab", None, "", None)


@pytest.mark.slow
def test_thousands_of_finished_jobs_take_one_call_and_unknown_is_not_unreachable(fresh, sh, monkeypatch):
    """Case 18."""
    fresh.serve()
    jobs = [job.id for job in fresh.client.submit_many([["true"]] * 2_000, hold=True)]
    fresh.client.down(cancel=True)
    fresh.start_server()
    asked, request = [], fresh.client._connection.request
    monkeypatch.setattr(
        fresh.client._connection, "request", lambda *a, **k: asked.append(a) or request(*a, **k)
    )
    found = fresh.client.statuses([*jobs, 999_999])
    assert (len(asked), found.pop(999_999), {each.job.state for each in found.values()}) == (
        1,
        None,
        {"cancelled"},
    )
    listed = sh(f"sacct -nP -o JobID,State -j {','.join(map(str, jobs))},999999", on=fresh)
    assert listed.splitlines() == [f"{job}|CANCELLED" for job in jobs]
    assert "Invalid job id specified" in sh("squeue -j 999999", 1, on=fresh)
    fresh.kill("server")
    said = sh("sacct -nP -j 1", 1, on=fresh)
    assert said.splitlines()[-1].startswith("sacct: error: ") and "Invalid" not in said
    fresh.start_server()


def test_scontrol_holds_releases_requeues_and_shows(cluster, sh):
    cluster.script(f"#!/bin/sh\necho run $SLURM_RESTART_COUNT >> runs; {gate()}", "job")
    job = int(sh("sbatch --parsable -H job"))
    assert "JobState=PENDING Reason=JobHeldUser" in sh(f"scontrol show job {job}")
    sh(f"scontrol release {job}")
    until(lambda: lines(cluster.cwd / "runs"))
    sh(f"scontrol requeue {job}")
    until(lambda: lines(cluster.cwd / "runs") == ["run", "run 1"])
    shown = sh(f"scontrol -o show job {job}")
    assert "Restarts=1" in shown and f"StdOut={cluster.cwd}/slurm-{job}.out" in shown
    sh(f"scontrol hold {job}; scontrol requeue {job}")
    until(lambda: sh(f"squeue -h -j {job} -o %t") == "PD\n")
    assert sh("scontrol show hostnames 'n[08-10]'") == "n08\nn09\nn10\n"


def test_a_task_knows_itself_by_its_own_job_id(cluster, sh):
    cluster.script(
        f"#!/bin/sh\n[ $SLURM_ARRAY_TASK_ID = 1 ] || {{ scancel $SLURM_JOB_ID; {gate()}; }}", "job"
    )
    job = cluster.client.wait(int(sh("sbatch --parsable -a 1-2 job")))
    assert (job.tasks.succeeded, job.tasks.cancelled) == (1, 1)


def test_srun_in_a_job_is_a_step(cluster, sh):
    body = (
        "srun -u -n1 -o %j_%t_%s.log sh -c 'echo $SLURM_STEP_ID'; srun -n1 sh -c 'yes | head -1'; srun echo z"
    )
    job = int(sh(f'sbatch --parsable -n 2 --wrap "{body}"'.replace("$S", "\\$S")))
    assert cluster.client.wait(job).state == "succeeded"
    assert lines(cluster.cwd / f"{job}_0_0.log") == ["0"]
    assert lines(cluster.cwd / f"slurm-{job}.out") == ["y", "z", "z"]


@pytest.mark.cold_start
def test_srun_and_qrsh_run_a_command_as_if_it_were_here(cluster, sh, stand_ins):
    assert sh("echo in | srun -c 2 sh -c 'cat; echo $SLURM_CPUS_PER_TASK {}; exit 5'", 5) == "in\n2 {}\n"
    assert sh("qrsh -cwd -V 'echo $NSLOTS;' exit 99", 99) == "1\n"
    assert "could not start" in sh("srun no-such-program", 127)
    for words in (["srun", "--pty", "sh"], ["qrsh", "-V"]):
        with Terminal(cluster, *words[1:], program=[stand_ins / words[0]]) as terminal:
            terminal.shows("detaches").type("[ -t 0 ] && exit 4\n")
            assert terminal.exit_status() == 4


def test_salloc_runs_its_command_once_and_srun_there_is_a_step(cluster, sh, stand_ins):
    said = sh("salloc -n 2 sh -c 'echo $SLURM_JOB_NAME; srun printenv SLURM_PROCID | sort; exit 3'", 3)
    assert re.fullmatch(r"interactive\n0\n1\n(?s:.*)salloc: Granted job allocation \d+\n", said)
    with Terminal(cluster, program=[stand_ins / "salloc"]) as terminal:
        terminal.shows("Granted").shows("detaches").type("[ -t 0 ] && exit $((SLURM_NNODES + 3))\n")
        assert terminal.exit_status() == 4


def test_salloc_gives_its_place_up_when_interrupted(cluster, stand_ins):
    with Terminal(cluster, "-H", "-J", "given-up", program=[stand_ins / "salloc"]) as terminal:
        terminal.shows("Pending job allocation").type("\x03")
        assert terminal.exit_status() == 130
    assert cluster.client.wait("given-up").state == "cancelled"


def test_versions_read_as_the_real_ones_do(sh):
    assert sh("sbatch --version; sinfo -V; scontrol version") == "slurm 22.05.8\n" * 3
    first, second = sh("qstat -help").splitlines()
    assert first == "SGE 8.1.9" and "rota" in second


def test_a_job_finds_the_commands_that_report_on_it(cluster, sh):
    for submit, code, words in (
        ("sbatch -W -o out", "seff $SLURM_JOB_ID", "State: RUNNING"),
        ("qsub -sync y -cwd -o out", "qhost -j", "MASTER"),
    ):
        sh(f"{submit} {cluster.script(f'#!/bin/sh{os.linesep}{code}', 'job')}")
        assert words in (cluster.cwd / "out").read_text()


def test_a_submit_can_wait(cluster, sh):
    sh("sbatch -W -a 1-3 -o /dev/null --wrap 'exit $SLURM_ARRAY_TASK_ID'", 3)
    said = sh("qsub -sync y -cwd -V -t 1-3 -b y 'exit $((SGE_TASK_ID * 2 - 2))'", 2)
    assert re.search(r"Job \d+\.3 exited with exit code 4\.\n$", said)
    sh("qsub -sync y -cwd -V -b y exit 100", 100)
    assert " Eqw " in sh("qstat")


def test_pbs_scripts_go_through_qsub_and_sbatch(cluster, sh):
    cluster.script("#PBS -N p -l walltime=10:00 -V -d .\n" + gate(), "job.pbs")
    first = sh("qsub -l ncpus=2 job.pbs").strip()
    second = sh(f"qsub -W depend=afterok:{first} -J 1-2 job.pbs").strip()
    job = int(first.removesuffix(".rota"))
    assert second == f"{job + 1}[].rota" and cluster.client.show(job).request.cpus == 2
    sh(f"qdel '{second}' {first}")
    assert cluster.client.show(int(sh("sbatch --parsable job.pbs"))).request.time_s == 600
    assert "--ignore-pbs" in sh("sbatch -c 2 job.pbs", 1)
    cluster.script("#SBATCH -J both -H\n#PBS -N both\n#PBS -t 1-9\ntrue", "both")
    assert "line 3: this #PBS line asks for what no #SBATCH line does" in sh("sbatch both", 1)
    sh("sbatch --ignore-pbs both; sbatch -a 1-9 both")


def test_qalter_changes_a_waiting_job(cluster, sh):
    job = int(sh("qsub -terse -h -cwd -V -pe smp 2 -b y true"))
    assert sh(f"qalter -p -5 -l h_rt=90,h_vmem=100M {job}").count(f" of job {job}\n") == 2
    view = cluster.client.show(job)
    assert (view.priority, view.request.time_s, view.request.memory_bytes) == (-5, 90, 200 << 20)
    for options in ("-N other", "-P project", "-verify -p -1"):
        assert "can be changed" in sh(f"qalter {options} {job}", 1)
    assert "a site's own resources" in sh(f"qalter -l cuda=1 {job}", 1)
    assert "may be for each slot" in sh(f"qalter -pe smp 1 {job}", 1)
    array = sh("qsub -terse -h -t 1-3 -b y true").partition(".")[0]
    assert "only a whole job" in sh(f"qalter -p -1 {array}.2", 1)
    assert re.search(r"^job_name: +true$", sh(f"qstat -j {job}"), re.MULTILINE)
    sh(f"qalter -h U {job}")
    assert cluster.client.wait(job).state == "succeeded"


def test_a_name_stays_text(cluster, sh):
    cluster.client.submit(["true"], name="a b<c>", hold=True)
    assert len(sh("qstat").splitlines()[2].split()) == 8
    assert "<JB_name>a b&lt;c&gt;</JB_name>" in sh("qstat -xml")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("sbatch -p nope --wrap true", "there is no queue 'nope'"),
        ("sbatch missing.sh", "there is no script missing.sh"),
        ("sbatch < /dev/null", "there is no script on standard input"),
        ("sbatch -N 2 --wrap true", "the job needs 2 nodes"),
        ("sbatch --test-only -p nope --wrap true", "there is no queue 'nope'"),
        ("qsub -verify -pe smp 999 -b y true", "no node has 999 CPUs"),
        ("scancel -M north 1", "reaches only the cluster rota"),
        ("SCANCEL_INTERACTIVE=1 scancel 1", "SCANCEL_INTERACTIVE: --interactive cannot be honoured"),
        ("squeue -S y", "Invalid sort specification"),
        ("sacct -D", "cannot be honoured"),
        ("scontrol -d show job", "cannot be honoured"),
        ("srun -n 2 --pty true", "--pty is for one task"),
        ("qrsh -now y true", "cannot be honoured"),
        ("qstat -s z", "lists finished jobs"),
        ("squeue -o %é", "Invalid format specification"),
        ("squeue -t SLEEPING", "Invalid job state specified"),
        ("scancel", "No job identification provided"),
        ("scancel abc", "Invalid job id abc"),
        ("sacct -o Nothing", "Invalid field requested"),
        ("scontrol reboot", "cannot do"),
        ("scontrol show node nowhere", "Node nowhere not found"),
        ("scontrol update TimeLimit=5", "No valid entity"),
        ("scontrol update JobId=999999 TimeLimit=5", "Invalid job id specified"),
        ("scontrol update JobId=1 Account=lab", "not supported: Account"),
        ("scontrol update NodeName=n1 State=DRAIN", "You must specify a reason"),
        ("scontrol update NodeName=n1 State=DRAIN Reason=bad disk", "quote a value"),
        ("scontrol update PartitionName=default State=DOWN", "cannot be honoured"),
        ("sacct --units=X", "is not one of"),
        ("sacctmgr add account lab", "only lists"),
        ("sacctmgr show assoc tree=1", "Unknown condition"),
        ("salloc --no-shell", "cannot be honoured"),
        ("seff 999999", "Job not found"),
        ("qacct -b 1301", "is not a time"),
        ("qhost -h nowhere", "can't resolve hostname"),
        ("scontrol hold 999999", "there is no job 999999"),
        ("srun", "there is no command"),
        ("qsub -l walltime=1:00 missing", "walltime cannot be honoured"),
        ("qsub -b y", "there is no command"),
        ("qdel 999999", 'denied: job "999999" does not exist'),
        ("qstat -j 999999", "Following jobs do not exist"),
    ],
)
def test_a_mistake_is_named(sh, code, words):
    said = sh(code, 1)
    assert words in said and "Traceback" not in said


@pytest.mark.parametrize("command", [("compat.shims", "scontrol", "requeue"), ("cli", "requeue")])
def test_a_task_that_requeues_itself_hears_that_it_worked(fresh, command):
    package, *words = command
    fresh.configure(kill_grace="1m")
    lingering = f"""
        import os, time
        from rota.{package}.main import main
        try:
            main()
        finally:
            while not os.path.exists("stopped"):
                time.sleep(0.02)
    """
    asking = shlex.join([sys.executable, fresh.script(lingering), *words])
    job = fresh.shell(f"""[ $ROTA_ATTEMPT = 1 ] || exit 0
        trap 'touch stopped' TERM; {asking} $ROTA_JOB & wait; wait $!; echo $? > heard""")
    assert fresh.client.wait(job).state == "succeeded"
    assert lines(fresh.cwd / "heard") == ["0"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["scancel", "qdel", f"{shlex.join(ROTA)} cancel"])
def test_a_job_that_cancels_itself_among_others_cancels_them_all(cluster, sh, command):
    others = [cluster.shell("true", hold=True) for _ in range(30)]
    job = int(sh(f"sbatch --parsable --wrap '{command} $ROTA_JOB {' '.join(map(str, others))}; {gate()}'"))
    assert cluster.client.wait(job).state == "cancelled"
    assert {cluster.client.show(other).state for other in others} == {"cancelled"}
