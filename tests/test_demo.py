import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.cold_start
def test_the_demo_shows_a_sweep_and_computes_nothing_twice():
    command = ["make", "--old-file", f"{sys.prefix}/.rota", f"VENV={sys.prefix}", "demo"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True)
    assert re.search(r"5 failed .*ValueError: the start 1.5 .*\n +all 5 have start=1.5", done.stderr)
    assert re.search(
        r"2 failed .*OverflowError: the orbit escapes at step <n>\n +both have rate=4.2", done.stderr
    )
    exponents = [
        float(found) for found in re.findall(r"succeeded +\S+ +\S+ +(\S+) +(?:True|False)", done.stdout)
    ]
    assert len(exponents) == 8 and exponents == sorted(exponents, reverse=True)
    assert re.findall(r"(\S+) were computed", done.stdout) == ["2,000", "0"]
