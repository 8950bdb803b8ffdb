"""What directives come to, in rota's terms, and the parts of that which the dialects share."""

import math
import os
import re
import socket
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from rota.directives import site_resources
from rota.directives.options import IDLE, Said, listed, located
from rota.errors import UsageError
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.dialects import BatchCompat
from rota.model.jobs.job import Resources, Spread
from rota.model.jobs.submissions import JOB_ID, check_request
from rota.model.units import counted

NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
NO_DEADLINES = "rota does not plan for a job to end by a given time"
NO_STARTS = "a job can wait only for another to end"

# The key that each sets, and its parser. One with no key gives a dict.
ResourceTable = Mapping[str, tuple[str, Callable[[str], Any]]]


class Chosen(NamedTuple):
    """What rota's own options say, which wins over the script."""

    cpus: int | None = None  # on each node
    nodes: int | None = None


@dataclass
class Meaning:
    options: dict[str, Any] = field(default_factory=dict)  # as `Client.submit` takes them
    places: dict[str, str] = field(default_factory=dict)  # where each of those was asked for
    batch_compat: BatchCompat | None = None
    variables: dict[str, str] = field(default_factory=dict)
    overrides: dict[str, str] = field(default_factory=dict)  # variables that win over the node's own
    spread: Spread | None = None
    excluded: list[str] = field(default_factory=list)  # by all its lines, where `options` has the last word
    rlimits: dict[str, int | None] = field(default_factory=dict)  # as in `TaskSpec`
    submitters_rlimits: list[str] | None = None  # which of those go with the job, if not all
    label_resources: dict[str, str] = field(default_factory=dict)  # the site's name for each of its labels
    every_gpu: bool = False
    unlimited: list[str] = field(default_factory=list)  # as in `JobPolicy`
    # Ids, or patterns for the names of one's own jobs.
    after_unfinished: list[str] = field(default_factory=list)
    after_each_unfinished: list[str] = field(default_factory=list)  # the same, task by task
    for_site: dict[str, Any] = field(default_factory=dict)  # settings for the pool of --on
    notes: list[str] = field(default_factory=list)
    said: Said = field(default_factory=Said)

    def ask(self, option: str, value: object, *keys: str) -> None:
        """Set an option, unless the value is None. `keys` are what it was worked out from."""
        if value is not None:
            self.options[option] = value
            self.places[option] = next(filter(None, map(self.said.places.get, keys or [option])), "")

    def copy(self, *options: str) -> None:
        for option in options:
            self.ask(option, self.said.get(option))

    def ask_for(self, cpus: int, memory_bytes: int | None, time_s: float | None, *keys: str) -> None:
        """Zero asks for no limit, and None for the default. `keys` are those of the CPUs and of the memory."""
        amounts = {"memory_bytes": memory_bytes, "time_s": time_s}
        self.unlimited = [name for name, amount in amounts.items() if amount == 0]
        try:
            check_request(Resources(cpus, memory_bytes or None))
        except UsageError as error:
            place = next(filter(self.said.__contains__, keys), "")
            raise self.said.error(place, error.message, error.hint) from None
        self.ask("cpus", cpus, *keys)
        self.ask("mem", f"{memory_bytes}B" if memory_bytes else None, *reversed(keys))
        self.ask("time", f"{time_s:f}s" if time_s else None)

    def ask_for_disk(self, disk_bytes: int | None) -> None:
        """On each node."""
        self.ask("disk", f"{disk_bytes}B" if disk_bytes else None)

    def ask_for_nodes(self, nodes: int, processes: int, *keys: str) -> None:
        """After `ask_for`. With several processes even one node is asked for, so that `mpirun` is told of them."""
        cpus = self.options["cpus"]
        if (each := math.ceil(processes / nodes)) > cpus:
            place = next(filter(self.said.__contains__, keys), "")
            raise self.said.error(
                place,
                f"the script starts {each:,} processes on a node, and has {counted(cpus, 'CPU')} there",
                f"give --cpus {each} or more --nodes, or ask for fewer processes",
            )
        if max(nodes, processes) > 1:
            self.ask("nodes", nodes, *keys)

    def charge(self) -> None:
        """To the project of -P, or else to the account of -A."""
        key = "project" if self.said.get("project") else "account"
        self.ask("project", self.said.get(key) or None, key)

    def named(self, default: str) -> str:
        name: str = self.said.get("name", default)
        self.ask("name", own_name(name))
        return name


def own_name(name: str) -> str:
    """Other schedulers allow a name that rota would take for an id."""
    return f"job-{name}" if JOB_ID.fullmatch(name) else name


def size(number: str, unit: int) -> int:
    """Rounded up, since zero means no limit."""
    return math.ceil(Decimal(number) * unit)


def checked_array(array: str) -> str:
    Numbering(array)
    return array


def directory(text: str) -> str:
    path = os.path.expanduser(text)
    if not os.path.isdir(path):
        raise UsageError(f"there is no directory {text[:200]}")
    return path


def resources(text: str, known: ResourceTable, idle: Collection[str], *, alone: str) -> dict[str, Any]:
    """The list of qsub's -l. `alone` is the value of a name that has none."""
    found: dict[str, Any] = {}
    for name, equals, value in (item.partition("=") for item in listed(text)):
        if name in idle:
            found[name] = IDLE
            continue
        if name not in known:
            found |= site_resources.collected(name, [site_resources.of_qsub(name, value)])
            continue
        key, parse = known[name]
        try:
            found |= {key: parse(value if equals else alone)} if key else parse(value)
        except UsageError as error:
            raise located(name, error) from None
    return found


def settings(text: str) -> list[str]:
    """A list like A=1,B="x,y",C."""
    found = re.findall(r"""(?:[^,'"]|'[^']*'|"[^"]*"|['"])+""", text)
    for setting in found:
        if not re.match(r"\s*[^\s=]+\s*(=|$)", setting):
            raise UsageError(f"{setting[:40]!r} is no variable", "write NAME or NAME=VALUE")
    return [setting.strip() for setting in found]


def variables_of(given: Iterable[str]) -> dict[str, str]:
    """A name alone takes the submitter's value."""
    found = {}
    for name, equals, value in (setting.partition("=") for setting in given):
        if equals:
            found[name] = value[1:-1] if re.fullmatch(r"""'[^']*'|"[^"]*\"""", value) else value
        elif name in os.environ:
            found[name] = os.environ[name]
    return found


def of_submitter(prefix: str) -> dict[str, str]:
    """As Grid Engine and PBS pass on where a job came from."""
    names = ("HOME", "LOGNAME", "MAIL", "PATH", "SHELL", "TZ")
    found = {prefix + name: os.environ[name] for name in names if name in os.environ}
    return found | {f"{prefix}HOST": socket.gethostname()}


def without_host(path: str) -> str:
    """Grid Engine and PBS take host:path."""
    if not (bare := re.sub(r"^[\w.-]*:", "", path)):
        raise UsageError("it names no file")
    return bare


def extent(numbers: list[range]) -> tuple[int, int, int]:
    """The lowest and the highest of an array's numbers, and its step."""
    step = numbers[0].step if len(numbers) == 1 else 1
    return min(each[0] for each in numbers), max(each[-1] for each in numbers), step
