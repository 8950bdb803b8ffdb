"""The command line of `peers.py` and `workloads.py`: each system that is named gets a process, and one JSON line."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable


def main(measure: Callable[[str], dict[str, float]]) -> None:
    if sys.argv[1] == "--one":
        figures = {key: round(value, 3) for key, value in measure(sys.argv[2]).items()}
        print(json.dumps({"system": sys.argv[2], **figures}), flush=True)
    else:
        for name in sys.argv[1:]:
            print(_in_own_process(name), flush=True)


def _in_own_process(name: str) -> str:
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile("w+") as log,
    ):
        command = ["timeout", "300", sys.executable, os.path.abspath(sys.argv[0]), "--one", name]
        env = os.environ | {"TMPDIR": scratch, "ROTA_HOME": f"{scratch}/rota"}
        subprocess.run(command, cwd=scratch, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        log.seek(0)
        output = log.read()
    lines = [line for line in output.splitlines() if line.startswith('{"system"')]
    return lines[-1] if lines else json.dumps({"system": name, "error": output[-600:]})
