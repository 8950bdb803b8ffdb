#!/usr/bin/env python3
"""How long work pauses when the active server is killed, or cut off. It needs root and Debian's PostgreSQL."""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.standby_servers import StandbyServers

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, StandbyServers(Path(directory)) as site:
        site.start_work()
        for _ in range(3):
            site.servers["one"].kill("server")
            print(f"after kill -9: {site.seconds_until_work_resumes():.1f} s")
            site.stand_by("one")
            site.network.cut("two")
            print(f"after a cut: {site.seconds_until_work_resumes():.1f} s")
            site.network.heal("two")
            time.sleep(8)
        site.check_that_each_call_ran_once()
        print("each call ran once")
