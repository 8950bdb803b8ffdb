"""Follows docs/lab.md, block by block, on three bare machines.

WORKFLOW_JOBS=200 gives Snakemake a workflow of that size.
"""

import json
import os
import re
import shlex
import time
from collections import defaultdict
from pathlib import Path

import pytest

from engines import site
from support.clusters import until

GUIDE = Path(__file__).parents[2] / "docs/lab.md"
SNAKEMAKE = os.environ.get("SNAKEMAKE")  # the program, in an environment of its own
JOBS = int(os.environ.get("WORKFLOW_JOBS", "4"))
SNAKEFILE = f"""
rule all:
    input: expand("out/{{n}}", n=range({JOBS}))
rule square:
    output: "out/{{n}}"
    shell: "echo $(({{wildcards.n}} * {{wildcards.n}})) > {{output}}"
"""


class Lab:
    @staticmethod
    def unavailable():
        return site.unavailable() or (not SNAKEMAKE and "needs SNAKEMAKE")

    def __init__(self, machines):
        self.machines = machines
        self.head = machines["head"]
        self.blocks = re.findall(r"```sh\n# (\w+), on (.*?)\n(.*?)```", GUIDE.read_text(), re.DOTALL)
        self._token = None

    def follow(self, until_text):
        """Run the guide's next blocks, up to the one that has this text. Gives what that printed."""
        while True:
            user, names, code = self.blocks.pop(0)
            said = ""
            if "pip install" not in code:  # the machines come with /opt/rota, since they have no index
                said = "".join(self._run(self.machines[name], user, code) for name in names.split())
            if until_text in code:
                return said

    def _run(self, machine, user, code):
        if "rota setup" not in code:
            return machine.run(user, code)
        self._token = machine.set_up(code.strip().replace("TOKEN", self._token or "")) or self._token
        if "setup node" in code:
            until(lambda: self.nodes().get(machine.hostname, {}).get("free_disk_bytes"))
        return ""

    def nodes(self):
        return {node["name"]: node for node in self.head.json("root", "rota nodes")}

    def jobs(self):
        return self.head.json("root", "rota ls --all")


@pytest.fixture
def lab(need):
    need(Lab)
    with site.machines("head", "n1", "n2", more_programs=[Path(SNAKEMAKE).parents[1]]) as machines:
        machines["head"].run("root", f"ln -s {SNAKEMAKE} /usr/local/bin")
        yield Lab(machines)


@pytest.mark.timeout(1_800)
def test_a_lab_is_set_up_and_used_by_the_guide_alone(lab):
    head = lab.head
    assert "no fault found" in lab.follow("rota doctor")
    assert [sorted(node["queues"]) for node in lab.nodes().values()] == [["long", "short"]] * 2

    lab.follow("old.sh")
    assert {(job["owner"], job["project"], job["queue"], job["state"]) for job in lab.jobs()} == {
        (user, project, queue, "succeeded")
        for user, project in [("ada", "genomes"), ("bob", "genomes"), ("eve", "climate")]
        for queue in ("short", "long")
    }
    assert re.fullmatch(r"eve\nn[12]\n", head.run("eve", "stat -c %U old.out; cat old.out"))

    run_the_workflow(lab)
    drain_by_a_window(lab)
    check_the_usage_report(lab)
    assert not lab.blocks
    assert head.run("root", "find /home -name server.lock") == ""  # no personal cluster has started


def run_the_workflow(lab):
    earlier = len(lab.jobs())
    lab.head.run("ada", f"cat > Snakefile <<'END'{SNAKEFILE}END")
    # The plugin would wait 40 s before each look at its jobs.
    profile = "slurm-init-seconds-before-status-checks: 2\nseconds-between-status-checks: 2"
    lab.head.run("ada", f"mkdir -p profiles/default; echo '{profile}' > profiles/default/config.yaml")
    started = time.monotonic()
    lab.follow("snakemake")
    print(f"Snakemake ran {JOBS} jobs in {time.monotonic() - started:.0f} s")
    assert sorted(map(int, lab.head.run("ada", "cat out/*").split())) == [n * n for n in range(JOBS)]
    jobs = sorted(lab.jobs(), key=lambda job: job["id"])[earlier:]
    assert [(job["project"], job["queue"]) for job in jobs] == [("genomes", "short")] * JOBS


def drain_by_a_window(lab):
    head = lab.head

    def submit(options, code):
        return head.run("bob", f"rota submit --node n2 {options} -- sh -c '{code}' 2>&-").strip()

    running = submit("--queue long --time 7d", "echo >> starts; until [ -e gate ]; do sleep 0.1; done")
    until(lambda: "starts" in head.run("bob", "ls"))
    assert "new kernel" in lab.follow("rota nodes maintain")
    too_long = submit("--queue long --time 7d", "true")
    assert "new kernel" in head.run("bob", f"rota why {too_long}")

    head.run("root", "rota nodes maintain n2 --start 2s --duration 1h --reason 'at once'")
    until(lambda: lab.nodes()["n2"]["state"] == "draining")
    assert head.output("ada", "rota run -- hostname") == "n1\n"
    assert head.run("bob", f"touch gate; rota wait {running} &>/dev/null; cat starts") == "\n"
    until(lambda: lab.nodes()["n2"]["state"] == "maintenance")
    assert head.json("bob", f"rota show {too_long}")["started_at"] is None
    head.run("root", "rota nodes maintain n2 --cancel --all")
    head.run("bob", f"rota wait {too_long}")


def check_the_usage_report(lab):
    head = lab.head
    until(lambda: not any(node["cpus_used"] for node in lab.nodes().values()))
    assert {"genomes", "climate"} <= set(lab.follow("rota usage").split())
    code = (
        "import json, msgspec, rota; client = rota.Client(); "
        "print(json.dumps([[job.project, msgspec.to_builtins(client.job_usage(job))] "
        "for job in client.ls()]))"
    )
    of_jobs = defaultdict(list)
    for project, usage in json.loads(head.output("root", f"/opt/rota/bin/python -c {shlex.quote(code)}")):
        of_jobs[project].append(usage)
    report = {row["project"]: row for row in head.json("root", "rota usage --by project")}
    assert report.keys() == of_jobs.keys()
    for project, row in report.items():
        assert row["jobs"] == len(of_jobs[project]) and row["cpu_hours"] > 0
        for figure in ("cpu_hours", "memory_gib_hours", "used_cpu_hours"):
            assert row[figure] == pytest.approx(sum(usage[figure] for usage in of_jobs[project]), rel=1e-6)
