"""A root agent runs each task as its owner. Here that is ada, whose server it has joined."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

from support import unix_accounts
from support.clusters import alive, commands_below, gate, lines, pids, until

ADA = unix_accounts.UIDS["ada"]
pytestmark = pytest.mark.xdist_group("isolation")


class Node:
    """A root agent with secrets around it, and the server of the account whose jobs it gets."""

    def __init__(self, accounts, owner="ada", server_accounts=None):
        self.accounts, self.owner, self.home = accounts, owner, accounts.home("root") / f"for-{owner}"
        self._users = server_accounts or accounts
        self.work = self._users.home(owner)
        self._daemons = []

    def __enter__(self):
        server = self._start(self._users.rota(self.owner), self._env, "server", "--listen", "127.0.0.1:0")
        assert server.stdout.readline().startswith("rota agent")
        self._token = self.rota("nodes", "token", "--everyone").stdout.split()[-1]
        return self

    def __exit__(self, *_):
        self.rota("down", "--cancel")
        for daemon in self._daemons:
            with daemon:
                daemon.terminate()
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.user_directories)

    @property
    def user_directories(self):
        return Path(next(self.home.glob("joined/*/commons"), self.home / "none").read_text())

    @property
    def _env(self):
        return {"ROTA_HOME": str(self.work / "cluster")}

    def join(self, *options):
        env = {"ROTA_HOME": str(self.home), "ROOTS_SECRET": "hunter2", "PATH": f"/hunter2:{os.defpath}"}
        self.agent = self._start(self.accounts.rota(), env, "agent", self._token, "--name=n", *options)
        until(lambda: [node["state"] for node in self.json("nodes")] == ["up"])
        return self

    def leave(self, how=signal.SIGTERM):
        self.agent.send_signal(how)
        self.agent.wait()

    def run(self, *argv, status=0):
        command = [*self._users.enter(self.owner, self.work), *map(str, argv)]
        done = subprocess.run(
            command, env=os.environ | self._env, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == status, done.stderr
        return done

    def rota(self, *words, status=0):
        return self.run(sys.executable, "-m", "rota", *words, status=status)

    def json(self, *words):
        return json.loads(self.rota(*words, "--json").stdout)

    def shell(self, code, *options, status=0):
        return self.rota("run", *options, "--", "sh", "-c", code, status=status)

    def python(self, code, status=0):
        return self.run(sys.executable, "-c", textwrap.dedent(code), status=status)

    def folder(self, name):
        self.run("mkdir", name)
        return self.work / name

    def _start(self, program, env, *words):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        self._daemons.append(subprocess.Popen([*program, *words], env=os.environ | env, text=True, **pipes))
        return self._daemons[-1]


@pytest.fixture(scope="module")
def accounts(need):
    need(unix_accounts)
    with unix_accounts.Accounts() as accounts:
        yield accounts


@pytest.fixture(scope="module")
def node(accounts):
    with Node(accounts) as node:
        yield node.join("--allow-keep")


@pytest.fixture(scope="module")
def watched(accounts):
    """Bob's, with no cgroup to catch what a task leaves."""
    with Node(accounts, "bob") as node:
        yield node.join("--no-cgroups")


@pytest.fixture
def roots_file(accounts):
    (folder := accounts.directory / f"roots-{os.urandom(4).hex()}").mkdir(mode=0o755)
    (file := folder / "secret").write_text("hunter2")
    file.chmod(0o600)
    yield file
    assert (file.read_text(), file.stat().st_mode & 0o777, folder.stat().st_mode & 0o777) == (
        "hunter2",
        0o600,
        0o755,
    )


def test_a_task_has_its_owners_account_and_groups_for_good(node):
    code = "id -G; echo $USER $LOGNAME $HOME; grep -hE '^(Uid|Gid|CapPrm)' /proc/$$/status /proc/$PPID/status"
    said = node.shell(f"{code}; echo fine > /dev/stdout; touch made").stdout.splitlines()
    assert said[:2] == [f"{ADA} {unix_accounts.GROUP_ID}", f"ada ada {node.work}"]
    ids = f"\t{ADA}" * 4
    assert said[2:] == [f"Uid:{ids}", f"Gid:{ids}", f"CapPrm:\t{0:016}"] * 2 + ["fine"]
    assert (node.work / "made").stat().st_uid == ADA


def test_nothing_of_roots_reaches_a_task(node):
    node.shell("true")  # the first task makes the directory for users' files
    code = f"""env; echo descriptors $(ls /proc/self/fd); supervisor=$(cut -d' ' -f4 /proc/$PPID/stat)
        for closed in /proc/$PPID/environ /proc/$PPID/fd /proc/$supervisor/environ \\
            {node.home} {node.user_directories}; do
            [ -r $closed ] && echo open: $closed
        done; kill -0 $supervisor && echo open: supervisor; true"""
    said = node.shell(code).stdout
    assert "hunter2" not in said and "open:" not in said and "descriptors 0 1 2 3\n" in said
    for pid in node.accounts.processes("ada"):
        with contextlib.suppress(OSError):
            assert b"ROOTS_SECRET" not in Path(f"/proc/{pid}/environ").read_bytes()
    assert {path.lstat().st_uid for path in node.home.rglob("*")} == {0}


def test_pythonpath_is_only_ever_followed_as_the_user(node):
    folder = node.folder("modules")
    for name in ("sitecustomize", "msgspec", "random"):
        (folder / f"{name}.py").write_text(f"import os; print(os.geteuid(), file=open('{folder}/uids', 'a'))")
    node.rota("run", "--env", f"PYTHONPATH={folder}", "--", sys.executable, "-c", "pass")
    assert lines(folder / "uids") == [str(ADA)]


@pytest.mark.skipif(not shutil.which("cc"), reason="this needs a C compiler")
def test_a_preloaded_library_is_only_ever_loaded_as_the_user(node):
    folder = node.folder("preload")
    source = f"""#include <stdio.h>\n#include <unistd.h>
        __attribute__((constructor)) static void tell(void) {{
            FILE *f = fopen("{folder}/uids", "a"); fprintf(f, "%d %d\\n", getuid(), geteuid()); fclose(f);
        }}"""
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", folder / "tell.so", "-"], input=source.encode())
    node.python(f"""
        import os, rota
        os.environ["LD_PRELOAD"] = "{folder}/tell.so"
        rota.Client().run(["true"])
        with rota.Executor() as executor:
            executor.submit(abs, 1).result()
    """)
    assert len(lines(folder / "uids")) >= 2 and set(lines(folder / "uids")) == {f"{ADA} {ADA}"}


def test_output_is_not_written_through_a_link_to_a_file_of_roots(node, roots_file):
    node.run("ln", "-s", roots_file, "linked.out")
    assert "Permission denied" in node.shell("echo mine", "--stdout", "linked.out", status=1).stderr


def test_clearing_up_follows_no_link_and_removes_closed_directories(node, roots_file):
    node.shell("true")  # which makes the commons
    code = f"""scratch=$(dirname $TMPDIR); spool={node.user_directories}/desks/$ROTA_SLOT; echo $scratch $spool
        for top in $scratch $spool; do
            mkdir -p $top/shut/in; ln -s {roots_file.parent} $top/shut/link; mkfifo $top/closed
            chmod 0 $top/shut $top
        done"""
    left = node.shell(code).stdout.split()
    until(lambda: not any(map(os.path.lexists, left)))


def test_large_arguments_and_results_travel_in_files_that_others_cannot_read(node):
    node.python("""
        import os, rota
        with rota.Executor() as executor:
            data = os.urandom(3 << 20)
            assert executor.submit(lambda data: (os.getuid(), data[::-1]), data).result() == (os.getuid(), data[::-1])
    """)
    blobs = list(node.user_directories.glob(f"blobs/{ADA}/*"))
    assert blobs
    for blob in blobs:  # the result is among them, if the disk has space
        assert (
            node.accounts.shell("bob", f"[ -r {blob} ] || [ -r {blob.parent} ] || echo closed") == "closed\n"
        )


def test_a_dispy_setup_and_its_forks_are_the_users_and_each_fork_is_in_its_own_slots_cgroup(node):
    (node.work / "program.py").write_text(
        textwrap.dedent("""
        import dispy

        def setup():
            global first
            first = os.getuid(), open("/proc/self/cgroup").read()
            return 0

        def compute():
            with open("made", "w") as file:
                file.write("x" * 500_000)
            dispy_send_file("made")
            cgroups = open("/proc/self/cgroup").read()
            is_apart = cgroups != first[1] or "rota-" not in cgroups
            return first[0], os.getuid(), is_apart, os.stat("program.py").st_uid, "ROOTS_SECRET" in os.environ

        with dispy.JobCluster(compute, setup=setup, depends=["program.py"]) as cluster:
            print(*cluster.submit()())
        """)
    )
    assert node.rota("dispy", "program.py").stdout.split() == [str(ADA), str(ADA), "True", str(ADA), "False"]
    assert (node.work / "made").stat().st_size == 500_000


def test_a_snapshot_and_a_script_are_the_users_and_files_come_back(node):
    folder = node.folder("project")
    (folder / "job.sh").write_text("#!/bin/sh\nstat -c %U . job.sh $0 > owners; head -c 1M /dev/zero > big")
    node.run("env", "-C", folder, sys.executable, "-m", "rota", "run", "--snapshot", "job.sh")
    assert lines(folder / "owners") == ["ada"] * 3 and (folder / "big").stat().st_size == 1 << 20


def test_packages_are_built_as_the_user(node):
    folder = node.folder("wheels")
    with zipfile.ZipFile(folder / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "")
        wheel.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    # The build itself is the user's code: this one writes down who runs it, and where.
    (source := folder / "source").mkdir()
    (source / "pyproject.toml").write_text(
        "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n"
        "[project]\nname = 'tiny'\nversion = '1.0'\n"
    )
    (source / "backend.py").write_text(f"""import os, shutil
def build_wheel(directory, *_, **__):
    print(os.getuid(), dict(os.environ), open('/proc/self/cgroup').read(), file=open('{folder}/builder', 'w'))
    return os.path.basename(shutil.copy('{folder}/tiny-1.0-py3-none-any.whl', directory))
""")
    options = ["--with", f"tiny @ file://{source}", "--env", "UV_NO_INDEX=1"]
    module = Path(node.shell("python -c 'import tiny; print(tiny.__file__)'", *options).stdout.strip())
    assert (
        module.is_relative_to(node.user_directories / f"environments/{ADA}") and module.stat().st_uid == ADA
    )
    builder = (folder / "builder").read_text()
    assert builder.startswith(f"{ADA} ") and "hunter2" not in builder
    assert ("/rota-" in builder.rpartition("}")[2]) == (node.json("nodes")[0]["enforcement"] == "cgroup")
    # A wheel that is named by its path travels as a blob, for which the build waits.
    options[1] = str(folder / "tiny-1.0-py3-none-any.whl")
    other = Path(node.shell("python -c 'import tiny; print(tiny.__file__)'", *options).stdout.strip())
    assert other != module and other.stat().st_uid == ADA


def test_a_task_cannot_leave_its_cgroup_or_raise_its_limit(node):
    if node.json("nodes")[0]["enforcement"] != "cgroup":
        pytest.skip("the agent has no cgroup of its own")
    code = f"""for own in $(find /sys/fs/cgroup -type d -name rota-$ROTA_SLOT); do
            for file in $own/memory.* $own/cgroup.procs $own/../cgroup.procs; do
                [ -w $file ] && [ $(stat -c %U $file) != root ] && exit 0
            done
            echo $$ > $own/../cgroup.procs; echo 1G > $own/memory.max; echo 1G > $own/memory.limit_in_bytes
        done; exec {sys.executable} -c 'b"x" * (300 << 20)'"""
    assert "out of memory" in node.shell(code, "--mem", "50M", status=137).stderr


def test_a_worker_that_forges_an_outcome_loses_its_slot_and_not_the_node(node):
    said = node.python(
        """
        import gc, os, rota
        def forge():
            import struct
            worker = next(each for each in gc.get_objects() if type(each).__name__ == "Worker")
            os.write(worker._outcomes, struct.pack("<BdddQII", 0, float("nan"), 0, 0, 1 << 53, 0, 0))
            os._exit(0)
        with rota.Executor(rerun=False) as executor:
            print(executor.submit(forge).exception())
    """
    )
    assert "its reports cannot be read" in said.stdout
    assert node.shell("echo still").stdout == "still\n"


@pytest.mark.parametrize("how", ["KILL", "STOP"])
def test_a_task_that_kills_or_stops_its_runner_leaves_no_process(watched, how):
    code = f"(env -i setsid sleep 600 & echo $! > {how}); echo $$ >> {how}; kill -{how} $PPID; exec sleep 600"
    assert "its runner" in watched.shell(code, "--no-rerun", status=1).stderr
    assert not any(map(alive, pids(watched.work / how, 2)))


def test_an_agent_leaves_although_its_fork_servers_were_stopped(watched):
    watched.shell("true")
    fork_servers = commands_below(watched.agent.pid)
    assert len(fork_servers) == 2  # one is for users
    for fork_server in fork_servers:
        fork_server.suspend()
    watched.leave()
    assert watched.agent.returncode == 0
    until(lambda: not any(alive(fork_server.pid) for fork_server in fork_servers))
    watched.join("--no-cgroups")


def test_a_restarted_agent_adopts_the_runner_and_its_sweep_spares_other_accounts(watched):
    job = watched.rota(
        "submit",
        "--no-rerun",
        "--",
        "sh",
        "-c",
        f"echo $ROTA_SLOT $PPID > slot; {gate()}; id -un; kill -9 $PPID",
    ).stdout.strip()
    marker, runner = until(lambda: lines(watched.work / "slot"))[0].split()
    watched.leave(signal.SIGKILL)
    watched.join("--no-cgroups")
    assert alive(int(runner))
    marked = ["env", f"ROTA_SLOT={marker}", "sh", "-c", "echo; exec sleep 600"]
    with subprocess.Popen([*watched.accounts.enter("ada"), *marked], stdout=subprocess.PIPE) as bystander:
        try:
            bystander.stdout.readline()
            (watched.work / "gate").touch()
            assert "its runner" in watched.rota("wait", job, status=1).stderr
            assert bystander.poll() is None
        finally:
            bystander.kill()


def test_a_system_account_runs_once_it_is_allowed(accounts):
    with Node(accounts, "printer") as node:
        assert node.join("--allow-account", "printer").shell("id -un").stdout == "printer\n"


def test_commands_run_where_only_root_can_read_rota_and_calls_say_why_they_cannot(need):
    need(unix_accounts)
    with (
        unix_accounts.Accounts(closed=True) as closed,
        unix_accounts.Accounts() as home,
        Node(closed, "ada", home) as node,
    ):
        node.join()
        folder = node.folder("project")
        command = ["submit", "--snapshot", "--mem", "100M", "--", "sh", "-c", "id -un > who"]
        node.run("env", "-C", folder, sys.executable, "-m", "rota", *command)
        assert until(lambda: lines(folder / "who")) == ["ada"]  # which the node has landed
        said = node.python("import rota; print(rota.Executor().submit(abs, 1).exception())")
        assert "ada cannot read" in said.stdout
        assert "Permission denied: '/" in node.shell("true", "--with", "anything", status=1).stderr


def test_units_are_for_the_system_as_root_and_for_the_user_otherwise(accounts):
    command = f"ROTA_HOME=$HOME/unit {sys.executable} -m rota agent --print-unit"
    system, own = accounts.shell("root", f"{command} --allow-account printer"), accounts.shell("ada", command)
    assert "/etc/systemd/system/" in system and "WantedBy=multi-user.target" in system
    assert '"--allow-account=printer"' in system and "--user" not in system
    assert "systemctl --user" in own and "WantedBy=default.target" in own
    assert "needs an agent that runs as root" in accounts.shell(
        "ada", f"! {command} --allow-account bob 2>&1"
    )
    assert "no Unix account 'eve'" in accounts.shell("root", f"! {command} --allow-account eve 2>&1")


def test_a_running_tasks_files_are_fetched_as_its_owner(node):
    node.run("mkdir", "followed")
    work = node.work / "followed"
    code = f"echo 1 > log; ln -s /etc/shadow link; touch {node.work}/began; {gate(node.work / 'fetched')}"
    submit = f'cd followed; exec {sys.executable} -m rota submit --snapshot -- sh -c "$0"'
    job = node.run("sh", "-c", submit, code).stdout.strip()
    until((node.work / "began").exists)
    assert node.json("fetch", job)["written"] == 1
    assert (lines(work / "log"), (work / "log").stat().st_uid) == (["1"], ADA)
    (node.work / "fetched").touch()
    node.rota("wait", job)
    assert os.listdir(work) == ["log"]


def test_a_rank_on_another_node_runs_as_the_owner_too(need):
    need(unix_accounts)
    with unix_accounts.Accounts() as accounts, Node(accounts) as node:
        node.join("--cpus=1")
        env = {"ROTA_HOME": str(node.home.with_name("second")), "ROOTS_SECRET": "hunter2"}
        node._start(accounts.rota(), env, "agent", node._token, "--name=m", "--cpus=1")
        until(lambda: [each["state"] for each in node.json("nodes")] == ["up", "up"])
        said = node.shell("srun sh -c 'echo $ROTA_NODE $(id -u) $ROOTS_SECRET'", "--nodes=2").stdout
        assert sorted(said.splitlines()) == [f"m {ADA}", f"n {ADA}"]
