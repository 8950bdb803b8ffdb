#!/usr/bin/env python3
"""One workflow through Snakemake's Slurm plugin, with an account: on Slurm, and on rota. It needs root.

Both have the same two CPUs, the same user and the same options. Slurm has its fastest settings, and a
real slurmdbd, without which the plugin cannot check an account. Most of each job is two starts of Snakemake itself.
"""

import argparse
import compileall
import os
import shlex
import sys
import time
from pathlib import Path

import rota

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from engines.slurm import Site
from support.clusters import ROTA

ACCOUNT = "physics"
OPTIONS = [
    *("--executor", "slurm", "--jobs", "unlimited"),
    *("--default-resources", f"slurm_account={ACCOUNT}", "runtime=5", "mem_mb=1000"),
    *("--slurm-init-seconds-before-status-checks", "5"),  # its 40 would round both times up by as much
]
SNAKEFILE = """
localrules: total

rule total:
    input: expand("squares/{n}", n=range(int(config["jobs"])))
    output: "total"
    shell: "cat {input} > {output}"

rule square:
    output: "squares/{n}"
    shell: "echo $(({wildcards.n} * {wildcards.n})) > {output}"
"""
ON_ROTA = f"""export ROTA_HOME=$HOME/rota PATH=$HOME/bin:$PATH; rota() {{ {shlex.join(ROTA)} "$@"; }}\n"""
START_ROTA = f"""rota shims bin --slurm
    rota server & until [ -e rota/server.lock ]; do sleep 0.1; done
    rota agent --cpus 2 --mem 4000M & until sinfo | grep -q idle; do sleep 0.1; done
    rota projects add {ACCOUNT}
"""


def timed(site: Site, snakemake: str, jobs: int, name: str, start: str = "") -> float:
    work = site.directory / name
    site.box.shell(f"mkdir {name}; echo {shlex.quote(SNAKEFILE)} > {name}/Snakefile", "tester")
    command = shlex.join([snakemake, "--config", f"jobs={jobs}", *OPTIONS])
    began = time.perf_counter()
    site.box.shell(f"{start}cd {name}; {command}", "tester", timeout_s=300 + 30 * jobs)
    took_s = time.perf_counter() - began

    assert (work / "total").read_text().split() == [str(n * n) for n in range(jobs)]
    ended = site.box.shell(f"{start}sacct -X -nP -S now-1days -o Account,State", "tester")
    assert ended.split() == [f"{ACCOUNT}|COMPLETED"] * jobs, ended
    return took_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("snakemake", type=os.path.abspath, help="the program, with the plugin installed")
    parser.add_argument("--jobs", type=int, default=200)
    asked = parser.parse_args()

    compileall.compile_dir(Path(rota.__file__).parent, quiet=1)  # as pip does, and the jobs' user may not
    with Site() as site:
        # The plugin takes SLURM_CONF away from its steps. This /etc is the box's own.
        site.box.shell("mkdir -p /etc/slurm; ln -sf $SLURM_CONF /etc/slurm/slurm.conf")
        site.box.shell(f"{asked.snakemake} --version", "tester")  # so that neither reads it from disk
        slurm_s = timed(site, asked.snakemake, asked.jobs, "on-slurm")
        site.box.shell(ON_ROTA + START_ROTA, "tester")
        rota_s = timed(site, asked.snakemake, asked.jobs, "on-rota", ON_ROTA)
    print(f"{asked.jobs} jobs: rota {rota_s:.1f} s, Slurm {slurm_s:.1f} s")
    print(f"ratio {slurm_s / rota_s:.2f}; the target is above 1")


if __name__ == "__main__":
    main()
