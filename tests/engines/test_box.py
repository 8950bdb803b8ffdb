import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from engines import box
from support.clusters import alive, commands_below, until

_HOLD = """
import sys
from engines.box import Box
box = Box("held").__enter__()
box.shell("setsid sleep 600 &")
print(box.directory, flush=True)
sys.stdin.read()
"""


def test_nothing_in_a_box_outlives_a_killed_test(need):
    need(box)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", _HOLD], cwd=Path(__file__).parents[1], text=True, **pipes
    ) as test:
        directory = test.stdout.readline().strip()
        until(lambda: "sleep" in [argv[0] for argv in commands_below(test.pid, recursive=True).values()])
        inside = [each.pid for each in psutil.Process(test.pid).children(recursive=True)]
        test.kill()
    until(lambda: not any(map(alive, inside)))
    shutil.rmtree(directory)


def test_others_see_what_is_open_to_them_and_no_more(need):
    need(box)
    with box.Box("open") as host:
        host.shell("echo an-open-text > a; umask 077; echo a-closed-text > b", "tester")
        seen = host.seen_by_others()
    assert "an-open-text" in seen
    assert "a-closed-text" not in seen


def test_a_shell_that_never_ends_is_stopped_and_shows_what_it_printed(need):
    need(box)
    with box.Box("stuck") as host:
        with pytest.raises(AssertionError, match=r"not done after 5 s.*\n42"):
            host.shell("echo $((6 * 7)); exec sleep 600", "tester", check=False, timeout_s=5)
        until(lambda: "sleep" not in host.shell("cat /proc/[0-9]*/comm", check=False))
