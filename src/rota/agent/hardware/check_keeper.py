"""Runs an admin's health check once, and leaves none of its processes, whatever becomes of the agent.

It ends as the check does. When its input closes, the agent has given up on the check or has gone.
"""

import select
import signal
import subprocess
import sys
import threading

from rota.runner.limits.process_tree import become_subreaper, kill_descendants


def main() -> None:
    become_subreaper()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        threading.Thread(target=_stop_with_agent, args=[threading.get_ident()], daemon=True).start()
        # In a session of its own, so that a `kill 0` in the check does not reach this process.
        check = subprocess.Popen(sys.argv[1], shell=True, stdin=subprocess.DEVNULL, start_new_session=True)
        status = check.wait()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        kill_descendants()
    sys.exit(status if status >= 0 else 128 - status)


def _stop_with_agent(main_thread: int) -> None:
    select.select([sys.stdin], [], [])
    signal.pthread_kill(main_thread, signal.SIGTERM)
