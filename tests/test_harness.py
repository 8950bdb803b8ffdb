"""What the tests' own harness promises, shown by running pytest on tests that go wrong."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from support.clusters import ROTA

FAILING = """
    import signal, threading, time
    import pytest

    def test_fails(cluster):
        cluster.client.wait(cluster.shell("true", name="telltale"))
        assert False

    def test_waits_for_a_dead_agent(fresh):
        fresh.serve().agent.send_signal(signal.SIGSEGV)
        threading.Event().wait()
"""
HANGING = """
    import threading
    import pytest

    @pytest.fixture
    def stuck():
        yield
        threading.Event().wait()

    def test_fails(stuck):
        assert False
"""


def run_pytest(directory, code, *options):
    tests = Path(__file__).parent
    (directory / "test_it.py").write_text(textwrap.dedent(code))
    command = [sys.executable, "-m", "pytest", "-p", "conftest", "-p", "pytest_timeout", *options]
    env = os.environ | {"PYTHONPATH": str(tests), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env.pop("PYTEST_ADDOPTS", None)  # those of this run
    done = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)
    assert done.returncode == 1
    return done.stdout + done.stderr


@pytest.mark.slow
def test_a_failure_shows_the_daemons_logs_and_a_crash_ends_any_wait(tmp_path):
    said = run_pytest(tmp_path, FAILING, "--timeout", "300", "--basetemp", tmp_path / "t")
    assert "Log of the server" in said and "submitted by" in said and "as 'telltale'" in said
    assert f"has ended with status {-signal.SIGSEGV}" in said
    assert "2 failed" in said


def test_a_teardown_that_hangs_after_a_failure_is_ended(tmp_path):
    said = run_pytest(tmp_path, HANGING, "-o", "timeout=1", "-o", "timeout_func_only=true")
    assert "Timeout (0:00:01)" in said and "in stuck" in said


def test_a_forked_start_looks_like_a_new_one_from_outside(fresh):
    fresh.start_server()
    server = psutil.Process(fresh.server.pid)
    assert server.ppid() != os.getpid()
    assert list(filter(None, server.cmdline())) == [*ROTA, "server"]
    assert server.environ() == fresh.env
    assert server.cwd() == str(fresh.cwd)
    fresh.server.kill()
    assert fresh.server.wait() == -signal.SIGKILL
