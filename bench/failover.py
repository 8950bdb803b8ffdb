#!/usr/bin/env python3
"""How long work pauses when the active server is killed, or cut off. It needs root and Debian's PostgreSQL."""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.failover_pair import Pair

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, Pair(Path(directory)) as pair:
        pair.start_work()
        for _ in range(3):
            pair.servers["one"].kill("server")
            print(f"after kill -9: {pair.seconds_until_work_resumes():.1f} s")
            pair.stand_by("one")
            pair.wires.cut("two")
            print(f"after a cut: {pair.seconds_until_work_resumes():.1f} s")
            pair.wires.heal("two")
            time.sleep(8)
        pair.check_that_each_call_ran_once()
        print("each call ran once")
