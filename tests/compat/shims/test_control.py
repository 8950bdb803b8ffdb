"""What an administrator types: `scontrol`, `sinfo` and `qhost`."""

import re
import time
from xml.etree import ElementTree

from support.clusters import gate, until


def record(text):
    return dict(re.findall(r"(\w+)=(\S*)", text))


def test_scontrol_changes_a_job(cluster, sh):
    job = int(sh("sbatch --parsable -H -t 10 -a 1-9 --wrap true"))
    sh(f"scontrol update jobid={job} TimeLimit+=1:00:00 JobName=next Nice=5 ArrayTaskThrottle=2 minmem=1G")
    assert sh(f"squeue -h -j {job} -o '%i %j %l %m %Q'") == f"{job}_[1-9%2] next 1:10:00 1G -5\n"
    assert "has a limit of only" in sh(f"scontrol update job {job} TimeLimit=-2:00:00", 1)
    assert "only a whole job" in sh(f"scontrol update JobId={job}_3 TimeLimit=5", 1)
    assert "TimeLimit: 'soon' is not a time" in sh(f"scontrol update JobId={job} Nice=0 TimeLimit=soon", 1)
    assert "only TimeLimit moves" in sh(f"scontrol update JobId={job} Nice+=1", 1)
    assert cluster.client.show(job).priority == -5
    sh(f"scontrol update JobId={job} TimeLimit-=1")
    assert cluster.client.show(job).request.time_s == 69 * 60


def test_a_running_job_gets_more_time_and_squeue_says_when_the_next_starts(cluster, sh):
    first = int(sh(f"sbatch --parsable -c 2 -t 10 --wrap '{gate()}'"))
    cluster.until_started(first)
    second = int(sh("sbatch --parsable -c 2 --wrap true"))
    sh(f"scontrol update JobId={first} TimeLimit=2:00:00")
    assert "no longer pending" in sh(f"scontrol update JobId={first} MinMemoryNode=100", 1)
    assert cluster.client.show(first).request.time_s == 7_200

    (row,) = (line.split() for line in sh("squeue --start -h").splitlines())
    shown = time.mktime(time.strptime(row[5], "%Y-%m-%dT%H:%M:%S"))
    assert (row[0], row[-1]) == (str(second), "(Resources)")
    assert abs(shown - cluster.client.why(second).estimated_start) < 60


def test_nodes_in_several_queues_are_shown_drained_and_resumed(fresh, sh):
    fresh.serve("--cpus", "2", "--mem", "1G")
    node = until(fresh.client.nodes)[0].name
    fresh.client.add_queue("short", alias="batch", max_time="1h")
    fresh.client.add_queue("long")
    fresh.client.set_nodes(node, queue=["short", "long"])

    def said(code):
        return sh(code, on=fresh)

    said("scontrol update PartitionName=batch Default=YES PriorityTier=10 MaxTime=2:00:00")
    said("scontrol update PartitionName=long State=DRAIN")
    assert said("sinfo -h -p batch,long -o '%P %a %l %p %N'").splitlines() == [
        f"long drain infinite 0 {node}",
        f"short* up 2:00:00 10 {node}",
    ]
    assert said("sinfo -h -p short,long -o '%D %C'") == "1 0/2/0/2\n"
    short = record(said("scontrol show partition short"))
    assert [short[key] for key in ("Default", "MaxTime", "Nodes", "TotalCPUs")] == [
        "YES",
        "02:00:00",
        node,
        "2",
    ]

    job = int(said(f"sbatch --parsable -p batch --wrap '{gate()}'"))
    fresh.until_started(job)
    assert said("squeue -h -p batch -o %i; qstat -q batch | wc -l") == f"{job}\n3\n"
    slots = ElementTree.fromstring(said("qhost -q -xml")).iterfind(".//queuevalue[@name='slots_used']")
    assert {each.get("qname"): each.text for each in slots} == {"short": "1", "long": "0"}
    _, _, long, _, short, task = (line.split() for line in said("qstat -f -q batch,long").splitlines())
    assert [long[:3], short[:3]] == [
        [f"long@{node}"[:30], "BIP", "0/0/2"],
        [f"short@{node}"[:30], "BIP", "0/1/2"],
    ]
    assert (task[0], task[4]) == (str(job), "r")
    (used,) = ElementTree.fromstring(said("qstat -f -ne -xml -u nobody")).iter("Queue-List")
    assert (used.findtext("slots_used"), used.find("job_list")) == ("1", None)

    said(f"scontrol update NodeName={node} State=drain Reason='bad disk'")
    assert said("sinfo -h -R").split() == ["bad", "disk", "Unknown", "Unknown", node]
    assert said("sinfo -h -t drain -o '%T %E'") == "draining bad disk\n"
    shown = said(f"scontrol show node {node}")
    assert "Reason=bad disk\n" in shown
    assert [record(shown)[key] for key in ("State", "RealMemory")] == ["MIXED+DRAIN", "1024"]
    assert set(record(shown)["Partitions"].split(",")) == {"short", "long"}

    said(f"scontrol update NodeName={node} State=DOWN Reason=smoke")
    until(lambda: said(f"squeue -h -j {job} -o %t") == "PD\n")
    said("scontrol update NodeName=ALL State=RESUME")
    until(lambda: said(f"squeue -h -j {job} -o %t") == "R\n")
    assert said("sinfo -h -R") == ""

    said(f"scancel {job}")
    fresh.rota("nodes", "maintain", node, "--start", "now", "--duration", "1h", "--reason", "new kernel")
    until(lambda: "new kernel" in said("sinfo -h -t maint -o %E"))
    assert record(said(f"scontrol show node {node}"))["State"] == "IDLE+MAINTENANCE"
    window = record(said("scontrol show res"))
    assert [window[key] for key in ("Nodes", "Duration", "CoreCnt", "State")] == [
        node,
        "01:00:00",
        "2",
        "ACTIVE",
    ]
    assert said(f"scontrol -o show reservation={window['ReservationName']}").endswith(" Comment=new kernel\n")


def test_qhost_counts_all_the_slots_of_a_job_that_has_its_node_alone(cluster, sh):
    [node] = cluster.client.nodes()
    cluster.until_started(cluster.shell(gate(), exclusive=True))
    assert f" 0/{node.cpus}/{node.cpus} " in sh("qhost -q")
