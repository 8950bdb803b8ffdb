"""dispy's own examples, unchanged, on a host with no network.

They come from dispy's source package in $ENGINES, which `.ci/run` downloads. Their sleeps are real, so the
agent declares many CPUs, and those that take over ten seconds even then run only with ALL_EXAMPLES=1.
sshportfw.py names an outside host, and is never even unpacked.
"""

import hashlib
import json
import os
import subprocess
import tarfile
import threading
import time
from pathlib import Path

import pytest

from engines import box
from support.clusters import ROTA, until

pytestmark = pytest.mark.xdist_group("dispy-examples")
sleepy = pytest.mark.skipif(
    not os.environ.get("ALL_EXAMPLES"), reason="it sleeps for long; set ALL_EXAMPLES=1"
)
PACKAGE = Path(os.environ.get("ENGINES", ".venv/engines"), "dispy-4.15.2.tar.gz").absolute()


class Host:
    @staticmethod
    def unavailable():
        if not PACKAGE.exists():
            return f"run `pip download --no-deps --dest {PACKAGE.parent} dispy==4.15.2` for dispy's examples"
        return box.unavailable()

    def __init__(self, inside):
        self.directory, self._box, self.processes = inside.home() / "examples", inside, []
        inside.shell("mkdir examples", "tester")
        with tarfile.open(PACKAGE) as package:
            for member in package:
                path = Path(member.name)
                if path.parent.parts[-2:] == ("py3.7", "examples") and path.name != "sshportfw.py":
                    (self.directory / path.name).write_bytes(package.extractfile(member).read())

    def rota(self, *args, **options):
        env = {"PATH": box.PATH, "AWS_EC2_METADATA_DISABLED": "true", "PYTHONUNBUFFERED": "1"}
        command = [*self._box.enter(), "env", "-C", self.directory, *ROTA, *args]
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
        self.processes.append(subprocess.Popen(command, env=env, text=True, **options))
        return self.processes[-1]

    def run(self, example, quit_when=lambda said: False, timeout_s=60):
        """All that it printed. Its input stays open, and gets `quit` when its output calls for that."""
        process, said = self.rota("dispy", example), []
        reader = threading.Thread(target=lambda: said.extend(process.stdout))
        reader.start()
        until(lambda: process.poll() is not None or quit_when("".join(said)), timeout_s=timeout_s)
        if process.poll() is None:
            print("quit", file=process.stdin, flush=True)
        reader.join()
        print(output := "".join(said))
        assert process.wait() == 0
        return output


@pytest.fixture(scope="module")
def host(need):
    need(Host)
    with box.Box("examples") as inside:
        inside.variables["ROTA_HOME"] = inside.home() / "rota"
        host = Host(inside)
        host.rota("server", stdout=subprocess.DEVNULL)
        until((inside.home() / "rota" / "rota.db").exists)
        host.rota("agent", "--cpus", "256", stdout=subprocess.DEVNULL)
        yield host
        host.rota("down", "--cancel").communicate()
    for process in host.processes:
        with process:
            process.kill()


@pytest.mark.parametrize(
    ("example", "words", "count"),
    [
        ("obj_instances.py", " / ", 10),
        ("node_shvars.py", "Total job time", 1),
        ("node_setup.py", '.py" ', 10),
        ("node_update.py", "finished with", 1),
        pytest.param("replace_inmem.py", "finished by", 12, marks=sleepy),
        pytest.param("delegate.py", "executed job", 4, marks=sleepy),
        pytest.param("sample.py", "executed job", 10, marks=sleepy),
        pytest.param("provisional_results.py", "Total job time", 1, marks=sleepy),
        pytest.param("httpd_example.py", "the dashboard is at", 1, marks=sleepy),
    ],
)
def test_an_example_runs(host, example, words, count):
    files = sorted(host.directory.glob("*.py"))
    said = host.run(example)
    assert said.count(words) == count and "Traceback" not in said and "failed" not in said
    assert sorted(host.directory.glob("*.py")) == files


def test_the_example_that_schedules_from_its_callback(host):
    (host.directory / "data000").write_bytes(b"some data")
    digest = hashlib.sha1(b"some data").hexdigest()
    assert "Traceback" not in host.run("job_scheduler.py", lambda said: digest in said)


def test_the_example_whose_jobs_outlast_their_cancelling(host):
    def are_running(said):
        """It prints nothing once its jobs are ready for an interrupt, so only their age tells."""
        jobs = json.loads(host.rota("ls", "--json").communicate()[0])
        return any(job["tasks"]["running"] == 2 and job["started_at"] < time.time() - 3 for job in jobs)

    said = host.run("longrun.py", are_running)
    assert said.count("computed") == 2 and "Traceback" not in said


@sleepy
def test_the_example_that_bounds_its_pending_jobs(host):
    # Its keys are one below its ids. With over 50 CPUs, that raises early, with its own lock held for ever.
    assert host.rota("nodes", "set", "examples", "--cpus", "48").wait() == 0
    said = host.run("bounded_submit.py", timeout_s=200)
    assert " 1000 | " in said and "KeyError" in said  # its own bug, which the callback's thread must survive
