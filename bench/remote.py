#!/usr/bin/env python3
"""rota on SSH hosts and over TLS, beside GNU parallel, scp and itself on one machine. It needs root.

The hosts are those of the tests: real OpenSSH servers in namespaces, which share this machine's CPUs.
"""

import contextlib
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

import rota

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.ssh_servers import Lab

COMMANDS, CALLS, ROUNDS = 300, 50_000, 3


def timed(*command: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.perf_counter() - start


def row(figure: str, ours: str, peer: str, ratio: float, target: str) -> None:
    print(f"| {figure} | {ours} | {peer} | {ratio:.2f} | {target} |", flush=True)


def commands(lab: Lab) -> None:
    run = ["rota", "run", "--hosts", "h[1-3]", "--per-host", "2", "--array", f"1-{COMMANDS}", "--", "true"]
    first_s = timed(*run)
    ours_s = statistics.median(timed(*run) for _ in range(ROUNDS))
    numbers = map(str, range(COMMANDS))
    theirs_s = timed(
        "parallel", "--will-cite", "--ssh", lab.ssh, "-S", "2/h1,2/h2,2/h3", "true", ":::", *numbers
    )
    peer = f"GNU parallel {theirs_s:.1f} s"
    row(f"{COMMANDS} commands on three hosts", f"{ours_s:.1f} s", peer, theirs_s / ours_s, "at least 5")
    row("the same, copying the agent first", f"{first_s:.1f} s", peer, theirs_s / first_s, "")


def large_file(lab: Lab) -> None:
    growth, done = [0], threading.Event()

    def watch() -> None:
        first: dict[int, int] = {}
        while not done.wait(0.2):
            for process in psutil.process_iter(["cmdline", "memory_info", "create_time"]):
                words = " ".join(process.info["cmdline"] or ())
                daemon = "rota.server.main" in words or "rota.agent.over_ssh" in words
                if daemon and time.time() - process.info["create_time"] > 1.5:
                    rss = process.info["memory_info"].rss
                    growth.append(rss - first.setdefault(process.pid, rss))

    threading.Thread(target=watch).start()
    ours, theirs, config = [], [], ["-F", str(lab.config)]
    try:
        for _ in range(ROUNDS):
            with open("../large", "wb") as file:  # new bytes each time, so that no cache has them
                file.writelines(os.urandom(1 << 20) for _ in range(1_000))
                os.fsync(file.fileno())
            theirs.append(timed(*lab.prefix, "scp", *config, "../large", "h1:"))
            lab.on("h1", "rm large")
            ours.append(
                timed("rota", "run", "--hosts", "h1", "--send", "../large", "--", "test", "-s", "large")
            )
    finally:
        done.set()
    ours_s, theirs_s = statistics.median(ours), statistics.median(theirs)
    row(
        "a 1 GB file to a task", f"{ours_s:.1f} s", f"scp {theirs_s:.1f} s", theirs_s / ours_s, "at least 0.5"
    )
    print(f"\nThe most that a daemon grew meanwhile: {max(growth) / 1e6:.0f} MB")


def rate(executor: rota.Executor) -> float:
    start = time.perf_counter()
    for future in [executor.submit(abs, number) for number in range(CALLS)]:
        future.result()
    return CALLS / (time.perf_counter() - start)


def tls(directory: Path) -> None:
    """Both the client's link and the agent's go through the port."""
    with contextlib.ExitStack() as stack:

        def start(home: str, line: str) -> subprocess.Popen[str]:
            env = os.environ | {"ROTA_HOME": str(directory / home)}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
            process = stack.enter_context(subprocess.Popen(shlex.split(line), env=env, **pipes))
            stack.callback(process.terminate)
            return process

        start("node", start("head", "rota server --listen 127.0.0.1:0").stdout.readline() + " --cpus 2")
        local = stack.enter_context(rota.Executor(local=2))
        os.environ["ROTA_TOKEN"] = rota.Client(directory / "head").login_token()
        remote = stack.enter_context(rota.Executor())
        del os.environ["ROTA_TOKEN"]
        rates = [(rate(remote), rate(local)) for _ in range(1 + 2 * ROUNDS)][1:]
    ours, theirs = map(statistics.median, zip(*rates, strict=True))
    row(
        "calls a second over TLS",
        f"{ours:,.0f}",
        f"on one machine {theirs:,.0f}",
        ours / theirs,
        "at least 0.7",
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, Lab(Path(scratch, "lab")) as lab:
        os.environ |= {
            "ROTA_HOME": f"{scratch}/home",
            "ROTA_SSH": lab.ssh,
            "XDG_CACHE_HOME": f"{scratch}/cache",
        }
        os.mkdir(f"{scratch}/project")
        os.chdir(f"{scratch}/project")
        print("| figure | rota | peer | ratio | target |\n|---|---|---|---|---|")
        tls(Path(scratch))
        try:
            rota.Client().nodes()
            commands(lab)
            large_file(lab)
        finally:
            rota.Client().down(cancel=True)


if __name__ == "__main__":
    main()
