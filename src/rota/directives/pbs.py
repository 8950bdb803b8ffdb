"""The options of the qsub of OpenPBS, PBS Pro and Torque, and what they mean."""

import math
import os
import re
from functools import partial
from typing import Any, NamedTuple

from rota.directives import begin_times, mail, meaning, site_resources
from rota.directives.meaning import NO_STARTS, NUMBER, Chosen, Meaning
from rota.directives.options import (
    IDLE,
    Option,
    Said,
    Table,
    amount,
    count,
    filled,
    flag,
    idle,
    integer,
    listed,
    one_of,
    refused,
    yes_or_no,
)
from rota.directives.site_resources import LABEL, Asked
from rota.errors import UsageError
from rota.model.cluster.site_resources import Target, Use
from rota.model.jobs.dialects import BatchCompat, Dialect, default_output
from rota.model.jobs.job import Spread
from rota.model.units import MAX_SECONDS

_CONDITIONS = {"ok": "success", "notok": "failure", "any": "any"}
_WORD_BYTES = 8


class _Chunks(NamedTuple):
    """The totals of select= or nodes=."""

    nodes: int = 0
    cpus: int = 0
    memory_bytes: int = 0
    gpus: int = 0
    processes: int = 0
    threads: int = 0
    hosts: tuple[str, ...] = ()
    of_site: tuple[Asked, ...] = ()
    kinds: frozenset[tuple[object, ...]] = frozenset()  # the sizes that its chunks have


def parse_time(text: str) -> int:
    match = re.fullmatch(rf"((?:[0-9]{{1,9}}:){{0,3}})({NUMBER})", text)
    if not match:
        raise UsageError(f"{text[:40]!r} is not a time", "write seconds, m:s or h:m:s")
    larger = zip(reversed(match[1].split(":")[:-1]), (60, 3_600, 86_400), strict=False)
    seconds = math.ceil(float(match[2])) + sum(int(part) * unit for part, unit in larger)
    if not 0 < seconds <= MAX_SECONDS:
        raise UsageError(f"the time {text} must be above zero and at most 100 years")
    return seconds


def parse_memory(text: str) -> int:
    match = re.fullmatch(rf"({NUMBER})([KMGTP]?)([BW]?)", text.upper())
    if not match:
        raise UsageError(f"{text[:40]!r} is not a size", "write it like 512mb or 4gb")
    unit = 1024 ** " KMGTP".index(match[2] or " ") * (_WORD_BYTES if match[3] == "W" else 1)
    return meaning.size(match[1], unit)


def _chunks(text: str, *, old: bool) -> _Chunks:
    total = _Chunks()
    for chunk in filled(text).split("+"):
        parts = chunk.split(":")
        times = count(parts.pop(0)) if parts[0].isdecimal() else 1
        hosts = [parts.pop(0)] if old and parts and "=" not in parts[0] and chunk.startswith(parts[0]) else []
        given = dict(part.partition("=")[::2] for part in parts)
        hosts += filter(None, [given.pop("host", None), given.pop("vnode", None)])
        cpus = count(given.pop("ppn" if old else "ncpus", "1"))
        memory_bytes = parse_memory(given.pop("mem", "0"))
        gpus = amount(given.pop("gpus" if old else "ngpus", "0"))
        processes = cpus if old else amount(given.pop("mpiprocs", "1"))
        threads = amount(given.pop("ompthreads", "0"))
        of_site = [
            Asked(name, default=LABEL) if old and not value else site_resources.of_qsub(name, value, times)
            for name, value in given.items()
        ]
        amounts = sorted(item for item in given.items() if item[1][:1].isdigit())
        sums = (
            a + times * b for a, b in zip(total[:5], (1, cpus, memory_bytes, gpus, processes), strict=True)
        )
        kinds = total.kinds | {(cpus, memory_bytes, gpus, processes, *amounts)}
        total = _Chunks._make([*sums, threads, (*total.hosts, *hosts), (*total.of_site, *of_site), kinds])
    return total


def _with_chunks(key: str, text: str) -> dict[str, Any]:
    chunks = _chunks(text, old=key == "nodes")
    return {key: chunks} | site_resources.collected(key, chunks.of_site)


def _features(text: str) -> dict[str, Any]:
    return site_resources.collected(
        "feature", (Asked(name, default=LABEL) for name in filled(text).split(":"))
    )


def _file(text: str) -> dict[str, Any]:
    return site_resources.collected("file", [Asked("file", f"{parse_memory(text)}B", Target(Use.DISK))])


def _place(text: str) -> dict[str, Any]:
    words = set(text.lower().split(":"))
    if unknown := words - {"free", "pack", "scatter", "vscatter", "excl", "exclhost", "shared"}:
        raise UsageError(f"{min(unknown)[:40]} cannot be honoured: rota does not group nodes")
    return {
        "packed": "pack" in words,
        "scattered": bool(words & {"scatter", "vscatter"}),
        "exclusive": bool(words & {"excl", "exclhost"}) or None,
    }


_RESOURCES: meaning.ResourceTable = {
    "walltime": ("time", parse_time),
    **{name: ("", partial(_with_chunks, name)) for name in ("select", "nodes")},
    **{name: (name, parse_time) for name in ("cput", "pcput")},
    "file": ("", _file),
    "place": ("", _place),
    "wd": ("cwd", lambda text: "." if yes_or_no(text or "y") else None),
    "host": ("node", filled),
    "container_image": ("container", filled),
    "feature": ("", _features),
    **dict.fromkeys(("ncpus", "procs"), ("cpus", count)),
    **dict.fromkeys(("ngpus", "gpus"), ("gpus", amount)),
    **{name: (name, parse_memory) for name in ("mem", "vmem", "pmem", "pvmem")},
}


def _resources(text: str) -> dict[str, Any]:
    return meaning.resources(text, _RESOURCES, ("qos", "software"), alone="")


def _attributes(text: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, _, value in (item.partition("=") for item in re.split(r",(?=\w+=)", text)):
        if name == "depend":
            found["after"] = [job for item in listed(value) for job in _dependency(item)]
        elif name == "block":
            found["wait"] = yes_or_no(value)
        elif name == "max_run_subjobs":
            found["max_running"] = count(value)
        elif name == "group_list":
            found[name] = IDLE
        else:
            raise UsageError(f"{name[:40]} cannot be honoured: rota has nothing like it")
    return found


def _dependency(item: str) -> list[str]:
    kind, *jobs = item.split(":")
    condition = _CONDITIONS.get(kind.removeprefix("after").removesuffix("array"))
    ids = [re.fullmatch(r"([0-9]{1,15})(?:\[([0-9]{0,15})\])?(?:\.[A-Za-z].*)?", job) for job in jobs]
    if not condition or not kind.startswith("after"):
        raise UsageError(f"{item[:40]} cannot be honoured: {NO_STARTS}")
    if not ids or not all(ids):
        raise UsageError(f"{item[:40]!r} is not a dependency", "write it like afterok:12:13")
    return [f"{'.'.join(filter(None, job.groups()))}:{condition}" for job in ids if job]


def _array(text: str) -> dict[str, Any]:
    numbers, percent, most = filled(text).partition("%")
    return {"array": meaning.checked_array(numbers)} | ({"max_running": count(most)} if percent else {})


OPTIONS = [
    Option("-N", "name", filled),
    Option("-q", "queue", lambda text: text.partition("@")[0] or None),
    Option("-l", "resources", _resources),
    Option("-W", "attributes", _attributes, adds=True),
    Option("-J -t", "array", _array),
    Option("-a", "begin", begin_times.of_pbs),
    Option("-p", "priority", integer),
    Option("-r", "rerun", yes_or_no),
    Option("-d", "cwd", meaning.directory),
    Option("-w", "cwd", lambda text: dict.fromkeys(("cwd", "submit_dir"), meaning.directory(text))),
    Option("-S", "shell", lambda text: filled(text).partition("@")[0]),
    Option("-o", "stdout", meaning.without_host),
    Option("-e", "stderr", meaning.without_host),
    Option("-j", "joined", one_of("oe", "eo", "n")),
    Option("-v", "variables", meaning.settings, adds=True),
    flag("-V", "environment"),
    flag("-h", "hold"),
    flag("-n", "exclusive"),
    flag("-z", "quiet"),
    Option("-A", "account", filled),
    Option("-P", "project", filled),
    Option("-m", "notify_on", mail.of_qsub),
    Option("-M", "mail", mail.recipients),
    *idle("-k, -u, -c, -R"),
    *refused("-I, -X, -x", "`rota shell` gives an interactive job"),
    *refused("-C, -D, -F, -T, -G", "rota has nothing like it"),
]
TABLE = Table(OPTIONS, gnu=True)


def settle(said: Said, name: str, chosen: Chosen, numbers: list[range]) -> Meaning:
    found = Meaning(said=said)
    found.copy("array", "max_running", "queue", "node", "priority", "cwd", "hold", "exclusive")
    found.copy("after", "rerun", "begin", "container")
    found.charge()
    mail.settle(found)
    if "select" in said and "nodes" in said:
        raise said.error("nodes", "select= and nodes= cannot both be given")
    found.variables = meaning.of_submitter("PBS_O_") | meaning.variables_of(said.get("variables", []))
    processes = _settle_request(found, said, chosen)
    if cpu_s := [said.get(key) for key in ("cput", "pcput") if key in said]:
        found.rlimits["CPU"] = min(cpu_s)
    stdout, stderr = (
        said.get(stream, default_output(Dialect.PBS, stream[3], bool(numbers)))
        for stream in ("stdout", "stderr")
    )
    found.batch_compat = BatchCompat(
        Dialect.PBS,
        found.named(name),
        os.path.abspath(said.get("submit_dir", ".")),
        array=bool(numbers),
        at_home=not said.get("cwd"),
        shell=said.get("shell"),
        login="environment" not in said,
        stdout=stderr if said.get("joined") == "eo" else stdout,
        stderr=stderr,
        joined=said.get("joined", "n") != "n",
        account=said.get("account"),
        cpus=found.options["cpus"] if said.get("exclusive") and not found.spread else None,
        processes=processes,
    )
    return found


def _settle_request(found: Meaning, said: Said, chosen: Chosen) -> int:
    """Gives the number of lines in its file of nodes."""
    key = "select" if "select" in said else "nodes"
    chunks: _Chunks = said.get(key, _Chunks(1, 1))
    is_open = (
        key == "select" and chunks.nodes > 1 and not (said.get("scattered") or chunks.hosts or chosen.cpus)
    )
    nodes = chosen.nodes or (1 if said.get("packed") or is_open else chunks.nodes)
    is_spread = is_open and not (chosen.nodes or said.get("packed"))
    if len(chunks.kinds) > 1 and (nodes > 1 or is_spread):
        raise said.error(
            key,
            "its chunks differ, and a task's nodes are all alike",
            "make them alike, or add -l place=pack",
        )

    def share(amount: int) -> int:
        """Of the node that gets the most chunks."""
        parts = max(chunks.nodes, nodes)
        return -(-amount * math.ceil(parts / nodes) // parts)

    cpus = chosen.cpus or share(max(chunks.cpus, said.get("cpus", 1)))
    each = said.get("pmem") or said.get("pvmem")
    in_all = chunks.memory_bytes or said.get("mem")
    memory_bytes = (in_all and share(in_all)) or (each and each * cpus) or share(said.get("vmem", 0))
    sizes = (key,) if chunks.memory_bytes else ("mem", "pmem", "pvmem", "vmem")
    found.ask_for(cpus, memory_bytes or None, said.get("time"), *sizes, key, "cpus")
    found.ask("gpus", share(max(chunks.gpus, said.get("gpus", 0))) or None, key, "gpus")
    found.ask_for_disk(share(said.get("disk", 0)))
    found.ask("node", list(chunks.hosts) or None, key)
    processes = max(chunks.processes, nodes) if key == "select" and not chosen.cpus else cpus * nodes
    # Torque's ppn is as often a count of threads, and so is no reason to set MPI up.
    found.ask_for_nodes(
        nodes, min(processes, cpus * nodes) if key == "select" and not chosen.cpus else nodes, key
    )
    if is_spread:
        found.spread = Spread(chunks.nodes, prefers_apart=True)
    found.variables["PBS_NP"] = str(processes)
    if chunks.threads or (key == "select" and chunks.processes > 1):
        found.variables["OMP_NUM_THREADS"] = str(chunks.threads or max(cpus * nodes // chunks.processes, 1))
    return processes
