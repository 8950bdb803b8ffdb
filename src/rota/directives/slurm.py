"""The options of sbatch, and what they mean."""

import math
import os
import re
import socket
from collections.abc import Callable
from typing import Any

from rota.directives import begin_times, mail, meaning, site_resources, slurm_request
from rota.directives.meaning import NO_DEADLINES, NO_STARTS, NUMBER, Chosen, Meaning
from rota.directives.options import (
    IDLE,
    OPTIONAL,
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
)
from rota.directives.site_resources import LABEL, NOTHING, Asked
from rota.errors import UsageError
from rota.model.cluster.site_resources import Target, Use
from rota.model.input_limits import MAX_PRIORITY
from rota.model.jobs import environment
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.dialects import SLURM_TASKS, BatchCompat, Dialect, Reach, WarningSignal, default_output
from rota.model.jobs.tasks import parse_signal
from rota.model.units import MAX_SECONDS

_CONDITIONS = {"afterok": "success", "afternotok": "failure", "afterany": "any", "aftercorr": "each"}


def parse_time(text: str) -> int:
    """In seconds, rounded up to a minute. Zero is no limit."""
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return 0
    match = re.fullmatch(r"(?:([0-9]{1,9})-)?((?:[0-9]{1,9}(?::[0-9]{1,9}){0,2})?)", text)
    if not match or not text:
        raise UsageError(
            f"{text[:40]!r} is not a time", "write minutes, m:s, h:m:s, or d-h with or without :m:s"
        )
    parts = [int(part or 0) for part in match[2].split(":")]
    units = (3_600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86_400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    if seconds > MAX_SECONDS:
        raise UsageError(f"{text} is more than 100 years")
    return math.ceil(seconds / 60) * 60


def parse_memory(text: str) -> int:
    match = re.fullmatch(rf"({NUMBER})(?:([KMGT])(?:I?B)?)?", text.upper())
    if not match:
        raise UsageError(f"{text[:40]!r} is not a size", "write megabytes, or a number with K, M, G or T")
    size_bytes = meaning.size(match[1], 1024 ** ("KMGT".index(match[2] or "M") + 1))
    return -(-size_bytes >> 20) << 20  # in whole megabytes, rounded up


def _array(text: str) -> dict[str, Any]:
    numbers, percent, most = filled(text).partition("%")
    numbers = numbers.strip("[]")
    numbering = Numbering(numbers)
    if meaning.extent(numbering.ranges(0, numbering.total))[1] >= SLURM_TASKS:
        raise UsageError(f"a task's number must be below {SLURM_TASKS:,}")
    return {"array": numbers, "max_running": (amount(most) or None) if percent else None}


def _nodes(text: str) -> int:
    least, _, most = text.partition("-")
    if count(most or least) < count(least):
        raise UsageError(f"the range {text} runs backwards")
    return count(least)


def _gpus(text: str) -> tuple[str | None, int]:
    """[TYPE:]COUNT, or a type alone."""
    kind, _, last = text.rpartition(":")
    return (kind or None, amount(last)) if kind or last.isdecimal() else (filled(last), 1)


def split_gres(item: str) -> tuple[str, str]:
    """Its name, and its type and count."""
    name, _, rest = item.removeprefix("gres:").removeprefix("gres/").partition(":")
    return name.lower(), rest


def parse_gres(text: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for item in listed(text):
        name, rest = split_gres(item)
        if name == "none":
            found["gpus_per_node"] = (None, 0)
        elif name != "gpu":
            found |= site_resources.collected(name, [Asked(filled(name), rest or "1", is_count=True)])
        elif "gpus_per_node" in found:
            raise UsageError(
                f"{item[:40]} cannot be honoured: rota counts GPUs of one kind",
                "with --on slurm it goes to Slurm",
            )
        else:
            found["gpus_per_node"] = _gpus(rest) if rest else (None, 1)
    return found


def _dependencies(text: str) -> dict[str, Any]:
    if "?" in text:
        raise UsageError("? cannot be honoured: a job waits for all of its dependencies")
    after = []
    singleton = False
    for item in filter(None, text.split(",")):
        kind, *jobs = ["afterany", *item.split(":")] if item[0].isdigit() else item.split(":")
        if kind == "singleton" and not jobs:
            singleton = True
        elif kind in ("after", "afterburstbuffer") or "+" in item:
            raise UsageError(f"{item[:40]} cannot be honoured: {NO_STARTS}")
        elif kind not in _CONDITIONS or not jobs:
            raise UsageError(f"{item[:40]!r} is not a dependency", "write it like afterok:12:13")
        else:
            after += [_dependency(job, _CONDITIONS[kind]) for job in jobs]
    return {"after": after, "singleton": singleton}


def _dependency(text: str, condition: str) -> str:
    """A task is named like 12_3, or by its SLURM_JOB_ID."""
    job, is_task, task = text.removesuffix("_*").partition("_")
    if is_task:
        named = f"{count(job)}.{amount(task)}"
    elif job.isdecimal() and len(str(SLURM_TASKS)) <= len(job) < 25:
        named = "{}.{}".format(*divmod(int(job), SLURM_TASKS))
    else:
        return f"{count(job)}:{condition}"
    return f"{named}:{'success' if condition == 'each' else condition}"


def _warning_signal(text: str) -> WarningSignal:
    match = re.fullmatch(r"(?:([BR]{1,2}):)?(\w+)(?:@([0-9]{1,5}))?", text, re.IGNORECASE)
    if not match:
        raise UsageError(f"{text[:40]!r} is not a warning", "write it like USR1@60 or B:USR1@60")
    reach = Reach.SHELL if "B" in (match[1] or "").upper() else Reach.STEPS
    return WarningSignal(parse_signal(match[2]), int(match[3] or 60), reach)


def _constraint(text: str) -> dict[str, Any]:
    """A node must have every label that a job names, so a choice among features means only what an admin says."""
    if re.search(r"[|*\[\]()!]", text):
        return site_resources.collected("--constraint", [Asked(text, likely=NOTHING)])
    names = listed(text.replace("&", ",")) if text else []
    return site_resources.collected("--constraint", (Asked(name, default=LABEL) for name in names))


def _licences(text: str) -> dict[str, Any]:
    items = (item.partition(":") for item in listed(text))
    asked = (Asked(name, number, is_count=True, likely=NOTHING) for name, _, number in items)
    return site_resources.collected("--licenses", asked)


def _tmp(text: str) -> dict[str, Any]:
    return site_resources.collected("--tmp", [Asked("tmp", f"{parse_memory(text)}B", Target(Use.DISK))])


def _unless_empty(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """sbatch takes `--output=` as if the option were left out."""
    return lambda text: parse(text) if text else {}


def _exclusive(among: str | None = None) -> dict[str, object]:
    """With `user` or `mcs`, a job shares its node, and gets only what it asks for."""
    return {"exclusive": True} if among in (None, "exclusive") else {one_of("user", "mcs")(among or ""): IDLE}


def _hosts(text: str) -> str:
    if "/" in filled(text):
        raise UsageError(f"{text[:40]} cannot be honoured: rota reads no file of nodes", "list their names")
    return text


def _output(text: str) -> str:
    """Slurm fails such a job, where rota would make a directory named ~ or $HOME."""
    directory = os.path.dirname(filled(text))
    if re.search(r"^~|\$[A-Za-z{]", directory) and not os.path.isdir(directory):
        raise UsageError(
            f"there is no directory {directory[:200]}: Slurm expands neither ~ nor variables",
            "write the path out",
        )
    return text


def _image(text: str) -> str:
    """Pyxis puts a # after the registry's name."""
    return filled(text).replace("#", "/", 1) if re.match(r"(docker://)?[\w.:-]+#", text) else filled(text)


def _memory(per: str) -> Any:
    """The three ways to ask exclude each other."""
    return lambda text: {"memory": (per, parse_memory(text)), f"memory_per_{per}": True}


OPTIONS = [
    Option("-J --job-name", "name", _unless_empty(str)),
    Option("-p --partition", "queue", filled),
    Option("-t --time", "time", parse_time),
    Option("-c --cpus-per-task", "cpus_per_task", count),
    Option("--cpus-per-gpu", "cpus_per_gpu", count, variable="SLURM_CPUS_PER_GPU"),
    Option("--mincpus", "least_cpus", count),
    Option("-n --ntasks", "tasks", count),
    Option("--ntasks-per-node --tasks-per-node", "tasks_per_node", count),
    Option("--ntasks-per-gpu", "tasks_per_gpu", count, variable="SLURM_NTASKS_PER_GPU"),
    Option("-N --nodes", "nodes", _nodes),
    Option("--mem", "memory", _memory("node")),
    Option("--mem-per-cpu", "memory", _memory("cpu")),
    Option("--mem-per-gpu", "memory", _memory("gpu")),
    Option("--gres", "gpus_per_node", parse_gres),
    Option("--gpus-per-node", "gpus_per_node", _gpus, variable="SLURM_GPUS_PER_NODE"),
    Option("--gpus-per-task", "gpus_per_task", _gpus, variable="SLURM_GPUS_PER_TASK"),
    Option("-G --gpus", "gpus", _gpus, variable="SLURM_GPUS"),
    Option("--exclusive", "exclusive", _exclusive, OPTIONAL),
    Option("-w --nodelist", "node", _hosts),
    Option("-x --exclude", "exclude", _hosts),
    Option("-C --constraint", "constraint", _constraint),
    Option("-L --licenses", "licences", _licences),
    Option("--tmp", "tmp", _tmp),
    Option("-a --array", "array", _array),
    Option("-d --dependency", "after", _dependencies, variable="SLURM_JOB_DEPENDENCY"),
    Option("-D --chdir --workdir", "cwd", meaning.directory),
    Option("-i --input", "stdin", filled),
    Option("-o --output", "stdout", _unless_empty(_output)),
    Option("-e --error", "stderr", _unless_empty(_output)),
    Option("--open-mode", "open_mode", one_of("append", "truncate")),
    Option("--export", "export", lambda text: meaning.settings(filled(text))),
    Option("--signal", "warn", _warning_signal),
    Option("--nice", "nice", lambda text="100": integer(text), OPTIONAL),
    Option("--container-image --container", "container", _image),
    Option("--comment", "comment"),
    Option("-A --account", "account", str.lower),
    Option("-q --qos", "qos", str.lower, only_kept=True),
    Option("-b --begin", "begin", begin_times.of_slurm),
    Option("--wrap", "wrap"),
    Option("--propagate", "propagate", lambda text="ALL": listed(text.upper()), OPTIONAL),
    flag("-H --hold", "hold"),
    flag("--requeue", "rerun"),
    flag("--no-requeue", "rerun", False),
    flag("--parsable", "terse"),
    flag("-Q --quiet", "quiet"),
    flag("-W --wait", "wait"),
    flag("--test-only", "verify"),
    flag("--ignore-pbs", "ignore_pbs"),
    Option("--mail-type", "notify_on", mail.of_slurm, adds=True),
    Option("--mail-user", "mail", _unless_empty(mail.recipients)),
    *idle("--wckey, -M --clusters, --reservation, --prefer"),
    *idle(
        "-m --distribution, --hint, --threads-per-core, --ntasks-per-core, --ntasks-per-socket, --mem-bind"
    ),
    *idle("--gpu-bind, --gres-flags, --cpu-freq, --gpu-freq, --switches, --network, --profile, --acctg-freq"),
    *idle(
        "--priority, --time-min, --wait-all-nodes, --kill-on-invalid-dep, --mcs-label, --delay-boot, --power"
    ),
    *idle("-v --verbose, -s --oversubscribe, --share, --contiguous, --spread-job, --use-min-nodes", takes=0),
    *idle("-k --no-kill, --get-user-env", takes=OPTIONAL),
    *refused("--deadline", NO_DEADLINES),
    *refused("--uid, --gid", "a job runs as its owner"),
    *refused("--container-mounts", "a container has your home and the node's data at their own paths"),
    *refused("--bb, --bbf, --reboot, --export-file, -F --nodefile", "rota has nothing like it"),
    *refused(
        "-B --extra-node-info, --sockets-per-node, --cores-per-socket, --gpus-per-socket, -S --core-spec",
        "rota counts CPUs, and knows no sockets",
    ),
    *refused("-O --overcommit, --thread-spec, --batch, --cluster-constraint", "rota has nothing like it"),
]
TABLE = Table(OPTIONS, gnu=True, abbreviates=True)
# sbatch reads these too, over the script and under its command line.
_SBATCH_VARIABLES = {
    "ACCOUNT": "--account",
    "QOS": "--qos",
    "JOB_NAME": "--job-name",
    "PARTITION": "--partition",
    "TIMELIMIT": "--time",
    "ARRAY_INX": "--array",
    "MEM_PER_NODE": "--mem",
    "MEM_PER_CPU": "--mem-per-cpu",
    "MEM_PER_GPU": "--mem-per-gpu",
    "GRES": "--gres",
    "GPUS": "--gpus",
    "GPUS_PER_NODE": "--gpus-per-node",
    "GPUS_PER_TASK": "--gpus-per-task",
    "CPUS_PER_GPU": "--cpus-per-gpu",
    "EXCLUSIVE": "--exclusive",
    "REQUEUE": "--requeue",
    "NO_REQUEUE": "--no-requeue",
    "WAIT": "--wait",
    "CONTAINER": "--container",
    "IGNORE_PBS": "--ignore-pbs",
    "CONSTRAINT": "--constraint",
    "EXPORT": "--export",
    "SIGNAL": "--signal",
    "OPEN_MODE": "--open-mode",
    "OUTPUT": "--output",
    "ERROR": "--error",
    "INPUT": "--input",
    "CLUSTERS": "--clusters",
    "RESERVATION": "--reservation",
    "WCKEY": "--wckey",
}
VARIABLES = {f"SBATCH_{name}": option for name, option in _SBATCH_VARIABLES.items()}
_SET_BY_THE_NODE = ("HOME", "PATH", *environment.TEMPORARY)


def settle(said: Said, name: str, chosen: Chosen, numbers: list[range]) -> Meaning:
    found = Meaning(said=said)
    found.copy("array", "max_running", "after", "cwd", "hold", "rerun", "exclusive", "node", "queue")
    found.copy("exclude", "warn", "begin", "container")
    found.charge()
    mail.settle(found)
    found.ask_for_disk(said.get("disk"))
    if "nice" in said:
        found.ask("priority", max(min(-said.get("nice"), MAX_PRIORITY), -MAX_PRIORITY), "nice")
    name = found.named(name)
    if said.get("singleton"):  # it waits for its own name, in which no character is then a wildcard
        found.after_unfinished = [re.sub(r"[*?[]", r"[\g<0>]", found.options["name"])]
    tasks = slurm_request.settle(found, said, chosen)
    export = said.get("export", ["ALL"])
    words = {word.upper() for word in export}
    given = meaning.variables_of(word for word in export if word.upper() not in ("ALL", "NONE", "NIL"))
    found.variables |= given | said.variables | {"SLURM_SUBMIT_HOST": socket.gethostname()}
    found.overrides = {name: given[name] for name in _SET_BY_THE_NODE if name in given}
    if "ALL" not in words:  # Slurm's own always go with the job
        own = environment.of_submitter(os.environ).items()
        found.variables = {name: value for name, value in own if name.startswith("SLURM_")} | found.variables
    found.submitters_rlimits = None if "ALL" in said.get("propagate", ["ALL"]) else said.get("propagate")
    if numbers:
        names = (f"SLURM_ARRAY_TASK_{part}" for part in ("MIN", "MAX", "STEP", "COUNT"))
        values = (*meaning.extent(numbers), sum(map(len, numbers)))
        found.variables |= dict(zip(names, map(str, values), strict=True))
    if said.get("open_mode") == "append":  # for its steps
        found.variables["SLURM_OPEN_MODE"] = "a"
    stdout = said.get("stdout", default_output(Dialect.SLURM, "o", bool(numbers)))
    memory_per, memory_bytes = said.get("memory", ("node", None))
    found.every_gpu = is_exclusive = "exclusive" in said
    found.batch_compat = BatchCompat(
        Dialect.SLURM,
        name,
        os.getcwd(),
        array=bool(numbers),
        login="ALL" not in words,
        stdin=_file(said.get("stdin")),
        stdout=_file(stdout),
        stderr=_file(said.get("stderr")),
        joined=said.get("stderr", stdout) == stdout,
        append=said.get("open_mode") == "append",
        # Slurm multiplies by all of the node's CPUs or GPUs, which are not yet known.
        limits_memory=not is_exclusive or memory_per == "node",
        comment=said.get("comment"),
        account=said.get("account"),
        qos=said.get("qos"),
        cpus=found.options["cpus"] if memory_bytes == 0 and not is_exclusive else None,
        may_requeue=said.get("rerun", True),
        processes=tasks,
    )
    return found


def _file(pattern: str | None) -> str | None:
    return os.devnull if pattern and pattern.lower() == "none" else pattern
