"""A task has the resource limits of the shell that submitted it, and nothing of the cluster's first client."""

import os
import resource
import shlex
import subprocess
import sys

import pytest

from support import unix_accounts
from support.clusters import ROTA

_SHOW = """
import resource
def show():
    names = "AS CORE CPU DATA FSIZE MEMLOCK NOFILE NPROC RSS STACK".split()
    return [resource.getrlimit(getattr(resource, "RLIMIT_" + name))[0] for name in names]
"""
_RAISED = "ulimit -Ss $(ulimit -Hs); ulimit -Sc $(ulimit -Hc)"
_LOWERED = "ulimit -S -s 4096 -n 200 -t 900 -v 30000000 -d 20000000 -f 5000 -l 32 -m 1000000 -u 9000"


def in_shell(cluster, setup, *argv, **options):
    return cluster.rota("-ec", f'{setup}; exec "$@"', "bash", *argv, program=["bash"], **options).stdout


@pytest.mark.slow
@pytest.mark.parametrize("setup", [_RAISED, _LOWERED], ids=["raised", "lowered"])
def test_commands_and_calls_have_the_limits_that_they_would_in_place(enforced, setup):
    command = [sys.executable, "-c", f"{_SHOW}print(show())"]
    in_place = in_shell(enforced, setup, *command)
    assert in_place != in_shell(enforced, "true", *command)
    assert in_shell(enforced, setup, *ROTA, "run", "--", *command) == in_place
    calls = f"{_SHOW}import rota\nwith rota.Executor() as pool: print(pool.submit(show).result())"
    assert in_shell(enforced, setup, sys.executable, enforced.script(calls)) == in_place


def test_a_limit_on_files_binds_the_task_and_not_the_runner_that_keeps_its_output(cluster):
    code = "seq 100000; seq 100000 > file || wc -c < file"
    assert in_shell(cluster, "ulimit -f 1", *ROTA, "run", "--", "sh", "-c", code).endswith("100000\n1024\n")


def test_a_root_agent_lifts_no_task_above_its_own_hard_limits(need, fresh):
    need(unix_accounts)
    with unix_accounts.Accounts() as accounts:
        home = accounts.home("ada")
        env = {"ROTA_HOME": str(home / "cluster")}
        as_ada = {"program": [*accounts.enter("ada", home)], "env": env}
        server = fresh.spawn(*ROTA, "server", "--listen", "127.0.0.1:0", stdout=subprocess.PIPE, **as_ada)
        server.stdout.readline()
        token = fresh.rota(*ROTA, "nodes", "token", "--everyone", **as_ada).stdout.split()[-1]
        limited = ["prlimit", "--nofile=256:512", f"--stack={8 << 20}:{16 << 20}", *accounts.enter()]
        agent = fresh.join("n", token, prefix=limited, wait=False)
        code = "id -un; ulimit -Sn; ulimit -Hn; ulimit -Ss; ulimit -Hs"
        shell = f"ulimit -S -n 1000 -s 12288; {shlex.join([*ROTA, 'run', '--', 'sh', '-c', code])}"
        try:
            said = fresh.rota("bash", "-ec", shell, **as_ada).stdout
        finally:
            fresh.rota(*ROTA, "nodes", "rm", "n", **as_ada)
            agent.wait()
            fresh.rota(*ROTA, "down", **as_ada)
    assert said.split() == ["ada", "512", "512", "12288", "16384"]


_STATE = "nice; nproc; chrt -p $$ | sed 's/.*://'; ionice; ulimit -Sn; ulimit -Hn; ulimit -Sv"


def test_the_first_clients_restrictions_do_not_stick_to_the_cluster(fresh):
    first = ["nice", "taskset", "-c", min(os.sched_getaffinity(0)), "chrt", "--batch", 0, "ionice", "-c", 3]
    in_shell(fresh, "ulimit -S -v 30000000 -n 100", *first, *ROTA, "ls")
    server = fresh.pid("server")
    assert resource.prlimit(server, resource.RLIMIT_AS) == resource.getrlimit(resource.RLIMIT_AS)
    assert fresh.client.nodes()[0].cpus >= len(os.sched_getaffinity(0))
    task = fresh.rota("run", "--", "env", "-u", "OMP_NUM_THREADS", "sh", "-c", _STATE).stdout
    assert task == in_shell(fresh, "true", "sh", "-c", _STATE)


def test_those_that_only_root_could_undo_go_with_the_next_client_and_no_task_stops(need, fresh):
    need(unix_accounts)
    with unix_accounts.Accounts() as accounts:
        home = accounts.home("ada")
        as_ada = {"program": [*accounts.enter("ada", home), "bash", "-ec"], "env": {"ROTA_HOME": f"{home}/c"}}
        rota, restricted = shlex.join(ROTA), "ulimit -n 300; nice -n 7"
        waits = "sh -c 'touch started; until [ -e gate ]; do sleep 0.02; done'"
        script = f"""
            trap "{rota} down --cancel" EXIT
            ({restricted} {rota} submit -- {waits} > /dev/null)
            until [ -e started ]; do sleep 0.02; done
            {rota} run -- sh -c 'nice; ulimit -Hn'
            cp c/server.lock before; ({restricted} {rota} ls > /dev/null); cmp c/server.lock before
            touch gate; {rota} wait 1
        """
        said = fresh.rota(script, **as_ada).stdout
    assert said.split() == [str(os.nice(0)), str(resource.getrlimit(resource.RLIMIT_NOFILE)[1])]
