"""The options of Grid Engine's qsub, and what they mean."""

import math
import os
import re
from typing import Any

from rota.directives import begin_times, mail, meaning
from rota.directives.meaning import NO_DEADLINES, NUMBER, Chosen, Meaning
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
from rota.errors import UsageError
from rota.model.jobs.dialects import BatchCompat, Dialect, WarningSignal, default_output
from rota.model.jobs.job import Spread
from rota.model.units import MAX_SECONDS

_AGAIN = 99  # the exit code that requeues a job
_ERROR = 100  # and the one that also holds it
# A site defines its parallel environments, so only the name tells that one may span nodes.
_FOR_MPI = re.compile(r"mpi|orte|distrib|fill_?up|round_?robin", re.IGNORECASE)
_NOTIFY_S = 60  # from the soft limit to the kill, in a stock queue
# Limits on memory, each with whether it is for one slot. Nextflow gives h_rss for the whole task.
_LIMITS = {
    **dict.fromkeys(
        ("h_vmem", "s_vmem", "h_data", "s_data", "m_mem_free", "mem", "mem_per_core", "tmem"), True
    ),
    **dict.fromkeys(("h_rss", "s_rss"), False),
}
# Limits on each process. The soft one, which is the one in force, comes later.
_RLIMITS = {f"{kind}_{name}": name.upper() for kind in "hs" for name in ("stack", "core", "fsize", "cpu")}
_FOR_EACH_SLOT = ("STACK", "CPU")
_FILTERS = ("mem_free", "virtual_free", "ram_free")
MEMORY = {*_LIMITS, *_FILTERS}


def parse_time(text: str) -> int:
    """In seconds. Zero is no limit."""
    if text.upper() == "INFINITY":
        return 0
    match = re.fullmatch(rf"(?:({NUMBER})?:({NUMBER})?:)?({NUMBER})?", text)
    if not match or not text.strip(":"):
        raise UsageError(f"{text[:40]!r} is not a time", "write seconds, or hours:minutes:seconds")
    parts = zip(match.groups(), (3_600, 60, 1), strict=True)
    seconds = sum(meaning.size(part or "0", unit) for part, unit in parts)
    if not 0 < seconds <= MAX_SECONDS:
        raise UsageError(f"the time {text} must be above zero and at most 100 years")
    return seconds


def parse_memory(text: str) -> int:
    if text.upper() == "INFINITY":
        return 0
    match = re.fullmatch(rf"({NUMBER})([kmgtKMGT]?)", text)
    if not match:
        raise UsageError(f"{text[:40]!r} is not a size", "write bytes, or a number with K, M, G or T")
    power = " KMGT".index(match[2].upper() or " ")
    return meaning.size(match[1], (1_000 if match[2].islower() else 1_024) ** power)


def _rlimit(text: str) -> int | None:
    return None if text.upper() == "INFINITY" else parse_memory(text)


def _gpus(text: str) -> int:
    return amount(text) if text.isdecimal() else int(yes_or_no(text))


def _hosts(text: str) -> dict[str, list[str]]:
    """a|b, or !a&!b, or !(a|b)."""
    if inner := re.fullmatch(r"!\((.*)\)", text):
        text = "&".join(f"!{name}" for name in inner[1].split("|"))
    either = text.strip("()").split("|")
    each = text.split("&")
    if not re.search(r"[!&()@]", "".join(either)):
        return {"node": list(map(filled, either))}
    if all(re.fullmatch(r"![^!|()@]+", name) for name in each):
        return {"exclude": [name[1:] for name in each]}
    raise UsageError(f"{text[:40]} cannot be honoured", "name hosts like a|b, or leave them out like !a&!b")


RESOURCES: meaning.ResourceTable = {
    **{name: (name, parse_memory) for name in sorted(MEMORY)},
    **{name: (name, _rlimit) for name in _RLIMITS},
    **{name: (name, lambda text: parse_time(text) or None) for name in ("h_cpu", "s_cpu")},
    "mf": ("mem_free", parse_memory),
    "vf": ("virtual_free", parse_memory),
    "h_rt": ("time", parse_time),
    "s_rt": ("soft_time", parse_time),
    "slots": ("slots", count),
    **dict.fromkeys(("gpu", "gpus", "ngpus", "gpu_card"), ("gpus", _gpus)),
    **dict.fromkeys(("excl", "exclusive"), ("exclusive", yes_or_no)),
    **dict.fromkeys(("h", "hostname"), ("", _hosts)),
    **dict.fromkeys(("q", "qname"), ("queue", filled)),
    "gpu_type": ("gpu_type", filled),
}


def parse_resources(text: str) -> dict[str, Any]:
    """Within quotes, a space separates them as a comma does."""
    if of_pbs := re.search(r"(?:^|,)(walltime|select)=", text):  # no table could give them their meaning
        raise UsageError(
            f"{of_pbs[1]} cannot be honoured: it is PBS's, and the script has no #PBS line",
            "put it on such a line, or write Grid Engine's h_rt or -pe",
        )
    return meaning.resources(",".join(text.split()), RESOURCES, (), alone="true")


def _environment(name: str, slots: str) -> dict[str, Any]:
    """Of a range, the job gets the least, and NSLOTS tells it so."""
    least, dash, most = slots.removesuffix(";").partition("-")  # its ranges may end so
    if slots == "-" or (dash and least and most and count(most) < count(least)):
        raise UsageError(f"{slots} is no range of slots")
    count(most or least)
    return {"pe": name, "slots": count(least or "1")}


def _array(text: str) -> str:
    match = re.fullmatch(r"([0-9]+)(?:[-:]([0-9]+)(?::([0-9]+))?)?", text)
    if not match or not int(match[1]):
        raise UsageError(
            f"{text[:40]!r} is not an array", "write one range from 1 up, like 1-100 or 10-100:5"
        )
    return meaning.checked_array(f"{match[1].lstrip('0')}-{match[2] or match[1]}:{match[3] or 1}")


def _name(text: str) -> str:
    if re.search(r"[/:@\\*?]", filled(text)):
        raise UsageError(f"{text[:40]!r} cannot name a job: it holds one of / : @ \\ * ?")
    return text


def _queue(text: str) -> dict[str, Any]:
    """A list of queues, each perhaps with @host or @@group. The client chooses among those that this gives."""
    whole = []
    on_hosts = []
    for item in listed(text.replace("|", ",")):
        queue, _, host = re.sub(r"^@(?!@)", "@@", item).partition("@")  # a group alone has one @ or two
        if host in ("", "*", "@allhosts"):
            whole.append(queue or "*")
        elif host.startswith("@"):
            whole.append(host)
        else:
            on_hosts.append((queue or "*", host))
    # Nodes are named for the job and not for a queue, so a list that has both kinds keeps the wider.
    queues = dict.fromkeys(whole or [queue for queue, _ in on_hosts])
    found: dict[str, Any] = {"queue": None if "*" in queues else filled(",".join(queues))}
    return found if whole else found | {"node": [host for _, host in on_hosts]}


def _validation(text: str) -> dict[str, object]:
    """With v or p, the job is only checked."""
    return {"verify": True} if one_of("e", "w", "n", "v", "p")(text) in "vp" else {text: IDLE}


def _now(text: str) -> dict[str, object]:
    if yes_or_no(text):
        raise UsageError("y cannot be honoured: a job that finds no free node waits for one")
    return {text: IDLE}


OPTIONS = [
    Option("-N", "name", _name),
    Option("-q", "queue", _queue),
    Option("-l", "resources", parse_resources),
    Option("-pe", "slots", _environment, takes=2),
    Option("-t", "array", _array),
    Option("-tc", "max_running", lambda text: amount(text) or None),
    Option("-hold_jid", "after", listed, adds=True),
    Option("-hold_jid_ad", "after_each", listed, adds=True),
    Option("-a", "begin", begin_times.of_grid_engine),
    Option("-p", "priority", integer),
    Option("-r", "rerun", yes_or_no),
    Option("-wd", "cwd", lambda text: meaning.directory(os.path.expandvars(text))),
    flag("-cwd", "cwd", "."),
    Option("-S", "shell", meaning.without_host),
    Option("-i", "stdin", meaning.without_host),
    Option("-o", "stdout", meaning.without_host),
    Option("-e", "stderr", meaning.without_host),
    Option("-j", "joined", yes_or_no),
    Option("-v", "variables", meaning.settings, adds=True),
    flag("-V", "environment"),
    flag("-h", "hold"),
    flag("-notify", "notify"),
    flag("-terse", "terse"),
    flag("-verify", "verify"),
    flag("-soft", "soft"),
    flag("-hard", "soft", False),
    Option("-sync", "wait", yes_or_no),
    Option("-b", "binary", yes_or_no),
    Option("-shell", "through_shell", yes_or_no),
    Option("-now", "now", _now),
    Option("-w", "verify", _validation),
    Option("-A", "account", filled),
    Option("-P", "project", lambda text: None if text.upper() == "NONE" else filled(text)),
    Option("-m", "notify_on", mail.of_qsub),
    Option("-M", "mail", mail.recipients),
    *idle("-R, -js, -ac, -dc, -sc, -binding, -display, -ckpt, -c"),
    *refused("-dl", NO_DEADLINES),
    *refused("-ar, -masterq, -jsv, -C, -@, -clear, -pty", "rota has nothing like it"),
]


class _Table(Table):
    """After -soft, a resource or a queue is only a preference, so the result does not depend on it."""

    @staticmethod
    def _apply(name: str, option: Option, values: list[str], said: Said, place: str) -> None:
        if said.get("soft") and name in ("-l", "-q"):
            name, option = f"-soft {name}", Option(name)
        Table._apply(name, option, values, said, place)


def table(*more: Option) -> Table:
    """With options that replace those of the same name."""
    return _Table([*OPTIONS, *more], gnu=False)


TABLE = table()


def request_files() -> list[str]:
    """Those with the user's default options. The later wins, and a script wins over both."""
    paths = dict.fromkeys(os.path.abspath(os.path.expanduser(f"{place}/.sge_request")) for place in "~.")
    return list(filter(os.path.isfile, paths))


def settle(said: Said, name: str, chosen: Chosen, numbers: list[range]) -> Meaning:
    found = Meaning(said=said)
    found.ask("requeue_exit", _AGAIN)
    found.ask("requeue_exit_hold", _ERROR)
    found.copy("array", "max_running", "queue", "node", "exclude", "priority", "cwd", "hold", "exclusive")
    found.ask("gpus", said.get("gpus") or None)
    found.ask("rerun", said.get("rerun", False))
    found.ask("label", [f"gpu={said.get('gpu_type')}"] if "gpu_type" in said else None, "gpu_type")
    found.ask_for_disk(said.get("disk"))
    found.copy("begin")
    found.charge()
    mail.settle(found)
    found.after_unfinished = said.get("after", [])
    found.after_each_unfinished = said.get("after_each", [])
    name = found.named(name)
    nodes = chosen.nodes or 1
    slots = chosen.cpus or math.ceil(said.get("slots", 1) / nodes)  # on each node
    is_for_mpi = not chosen.cpus and bool(_FOR_MPI.search(said.get("pe", "")))
    limits = {key: said.get(key) * (slots if each else 1) for key, each in _LIMITS.items() if said.get(key)}
    wanted = limits or {key: said.get(key) for key in _FILTERS if said.get(key)}
    largest = max(wanted, key=wanted.__getitem__, default="")
    memory_bytes = wanted.get(largest, 0 if any(key in said for key in _LIMITS) else None)
    soft_s = said.get("soft_time")
    time_s = said.get("time") or (soft_s + _NOTIFY_S if soft_s else said.get("time"))
    found.ask_for(slots, memory_bytes, time_s, largest, "slots")
    if is_for_mpi:
        found.ask_for_nodes(nodes, said.get("slots"), "slots")
    if is_for_mpi and not chosen.nodes and slots > 1:
        found.spread = Spread(slots, memory=_LIMITS.get(largest, False), gpus=False)
    if soft_s and soft_s < time_s:
        found.ask("warn", WarningSignal("SIGUSR1", time_s - soft_s), "soft_time")
    for key in filter(said.__contains__, _RLIMITS):
        times = slots if _RLIMITS[key] in _FOR_EACH_SLOT else 1
        found.rlimits[_RLIMITS[key]] = said.get(key) and said.get(key) * times
    found.variables = meaning.of_submitter("SGE_O_") | meaning.variables_of(said.get("variables", []))
    extent = map(str, meaning.extent(numbers)) if numbers else ["undefined"] * 3
    found.variables |= dict(
        zip(("SGE_TASK_FIRST", "SGE_TASK_LAST", "SGE_TASK_STEPSIZE"), extent, strict=True)
    )
    found.variables |= {"PE": said.get("pe")} if "pe" in said else {}
    stdout, stderr = (default_output(Dialect.GRID_ENGINE, letter, bool(numbers)) for letter in "oe")
    found.batch_compat = BatchCompat(
        Dialect.GRID_ENGINE,
        name,
        os.getcwd(),
        array=bool(numbers),
        at_home="cwd" not in said,
        shell=said.get("shell"),
        login="environment" not in said,
        stdin=said.get("stdin"),
        stdout=said.get("stdout", stdout),
        stderr=said.get("stderr", stderr),
        joined=said.get("joined", False),
        append=True,
        stop_signal="SIGUSR2" if "notify" in said else "SIGKILL",
        limits_memory=bool(limits) or not wanted,
        account=said.get("account"),
        cpus=slots if said.get("exclusive") else None,
        processes=None if chosen.cpus else max(said.get("slots", 1), nodes),
    )
    return found
