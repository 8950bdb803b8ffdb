"""Runs an agent on a Ray node, and leaves nothing of it when it ends, its time is up, or its holder has gone.

Ray ends an actor and the actor's children with SIGKILL, which would leave the agent's tasks running. So this is
the holder's grandchild, and takes the end of its standard input for the holder's. It is sent as source to a
Python that may lack rota, and imports only the standard library.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

_GRACE_S = 10
_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    node_request = json.loads(input())
    if os.fork():
        return
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray's workers block some
    try:
        agent = subprocess.Popen(node_request["argv"], stdin=subprocess.PIPE, bufsize=0)
    except OSError as error:
        sys.exit(f"cannot run {node_request['argv'][0]} on {os.uname().nodename}: {error.strerror}")
    assert agent.stdin
    try:
        with contextlib.suppress(BrokenPipeError), agent.stdin:
            agent.stdin.write(node_request["token"].encode())
        if _outstays(agent, node_request["lifetime_s"] or float("inf")):
            agent.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                agent.wait(_GRACE_S)
    finally:
        _kill_descendants()


def _outstays(agent: "subprocess.Popen[bytes]", lifetime_s: float) -> bool:
    deadline = time.monotonic() + lifetime_s
    while agent.poll() is None:
        if select.select([sys.stdin], [], [], 0.2)[0]:
            return True
        if time.monotonic() > deadline:
            print("the machine has reached the end of its lifetime", flush=True)
            return True
    if agent.returncode:
        print(f"the agent ended with status {agent.returncode}", flush=True)
    return False


def _kill_descendants() -> None:
    """Only its own children, whose pids cannot pass to strangers. Theirs become its own in turn."""
    children = Path(f"/proc/self/task/{os.getpid()}/children")
    while pids := children.read_text().split():
        for pid in pids:
            os.kill(int(pid), signal.SIGKILL)
        os.wait()


if __name__ == "__main__":
    main()
