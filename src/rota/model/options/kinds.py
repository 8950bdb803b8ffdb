"""The types of value that job options take: how each is read, parsed and shown."""

import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from rota.errors import UsageError
from rota.model.cluster.clouds import PerCloud, parse_arch, parse_money
from rota.model.jobs import begin_times, notifying
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.dialects import Dialect, Reach, WarningSignal
from rota.model.jobs.job import MAX_EXIT_CODE, Condition, ExitCodes, exit_codes
from rota.model.jobs.tasks import parse_signal
from rota.model.options import grids
from rota.model.options.option import Kind
from rota.model.units import format_duration, format_size, parse_duration, parse_gpus, parse_load, parse_size
from rota.model.views import JobView

FilePath = str | os.PathLike[str]
JobRef = int | str | JobView  # an id, "id.task", a name, or what `submit` returned
Names = str | Iterable[str]
Codes = int | str | Iterable[int]  # text is like "75,80-85"
Duration = str | timedelta
Choices = str | Iterable[str] | Mapping[str, str]  # VALUE or CLOUD=VALUE, or values by cloud
On = str | Mapping[str, Any]  # a pool, a kind, "KIND:KEY=VALUE,...", or a table as in rota.toml

_CONDITIONS = {"ok": Condition.SUCCESS, "failed": Condition.FAILURE} | {c.value: c for c in Condition}
_REACHES = {Reach.ALL: "", Reach.SHELL: " to the shell", Reach.STEPS: " to what srun started"}


class Awaited(NamedTuple):
    """One --after. Only a cluster can turn a name into an id."""

    job: JobRef
    on: Condition = Condition.SUCCESS
    each: bool = False

    def __str__(self) -> str:
        return f"{self.job}{':each' * self.each}:{self.on}"


def text_of(value: object) -> str:
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)


def texts_of(value: Any) -> tuple[str, ...]:
    """Of one value or of several."""
    if isinstance(value, Mapping):  # whose values would be dropped
        raise UsageError(f"{str(value)[:40]} is a dict, where a string or a list of strings is needed")
    is_several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    return tuple(map(text_of, value if is_several else [value]))


def _words(value: Any) -> tuple[str, ...]:
    """Commas separate them too."""
    words = (word.strip() for text in texts_of(value) for word in text.split(","))
    return tuple(filter(None, words))


def names_in(value: Names) -> tuple[str, ...]:
    """With commas or spaces between them, or one in each text. Each is given once."""
    return tuple(dict.fromkeys(name for text in texts_of(value) for name in text.replace(",", " ").split()))


def _switch(value: object) -> bool:
    if value not in (True, False):
        raise UsageError(f"{str(value)[:40]!r} is neither True nor False")
    return bool(value)


def _read_whole_number(word: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,30}", word.strip()):
        raise UsageError(f"{word[:40]!r} is not a whole number")
    return int(word)


def _whole_number(value: Any) -> Any:
    """numpy's integers become plain ones. `submissions.check` refuses the rest, and knows the range."""
    return operator.index(value) if type(value).__name__.startswith(("int", "uint")) else value


def _read_node_count(word: str) -> int:
    try:
        return _read_whole_number(word)
    except UsageError as error:
        raise UsageError(error.message, "--nodes says how many, and --node which") from None


def _duration_or_zero(value: object) -> float:
    return 0 if str(value) in ("0", "0s", "0m", "0:00:00") else parse_duration(value)


def _warning(value: Duration | WarningSignal) -> WarningSignal:
    if isinstance(value, WarningSignal):  # from another scheduler's directive, which also says who gets it
        return value
    if isinstance(value, timedelta):
        return WarningSignal("SIGUSR1", parse_duration(value))
    name, at, time = str(value).rpartition("@")
    if not at and time[:1].isalpha():
        raise UsageError(f"{time[:40]!r} does not say when to warn", "write it like 5m or TERM@5m")
    signal = parse_signal(name.strip()) if at else "SIGUSR1"
    if signal in ("SIGKILL", "SIGSTOP"):
        raise UsageError(f"no program can catch {signal}, so it is no warning", "use USR1, or TERM")
    return WarningSignal(signal, parse_duration(time))


def _show_warning(warning: WarningSignal) -> str:
    return (
        f"{warning.signal.removeprefix('SIG')}@{format_duration(warning.before_s)}{_REACHES[warning.reach]}"
    )


def _exit_codes(value: Codes) -> ExitCodes:
    words = _words(value)
    if words == ("none",):  # which overrules a script's
        return None
    codes: set[int] = set()
    for word in words:
        match = re.fullmatch(r"([0-9]{1,3})(?:-([0-9]{1,3}))?", word)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or span[0] < 1 or span[-1] > MAX_EXIT_CODE:
            raise UsageError(
                f"{word[:40]!r} is no exit code of a failure",
                f"write numbers from 1 to {MAX_EXIT_CODE}, like 75 or 75,80-85",
            )
        codes.update(span)
    return codes.pop() if len(codes) == 1 else tuple(sorted(codes)) or None


def node_patterns(nodes: Names | None) -> tuple[str, ...]:
    """Ranges like ws[01-40] are spelt out here, and the server matches * and ?."""
    patterns: list[str] = []
    for text in texts_of(nodes or ()):
        if "[" in text:
            from rota.model.cluster import host_patterns

            patterns += host_patterns.expand(text)
        else:
            patterns += names_in(text)
    return tuple(patterns)


def _excluded_nodes(nodes: Names) -> tuple[str, ...]:
    for text in texts_of(nodes):
        if text.startswith(("@", "!")) or "/" in text.partition("[")[0]:
            raise UsageError(
                f"{text[:40]!r} is no pattern of nodes, and only --hosts are listed by a file or a command",
                "write it like 'ws[01-09]' or 'gpu*'",
            )
    return node_patterns(nodes)


def _cpus_by_node(given: object) -> tuple[tuple[str, int], ...]:
    if not isinstance(given, Mapping):
        raise UsageError("cpus_on is a dict of patterns and CPUs", 'write it like {"gpu*": 4, "*": -1}')
    return tuple((pattern, cpus) for text, cpus in given.items() for pattern in node_patterns(text))


def _labels(labels: Names | Mapping[str, str]) -> tuple[str, ...]:
    if isinstance(labels, Mapping):
        return tuple(f"{key}={value}" for key, value in labels.items())
    return tuple(label for text in texts_of(labels or ()) for label in text.split(","))


def _arch_labels(arches: Names) -> tuple[str, ...]:
    return tuple(f"arch={parse_arch(arch)}" for arch in texts_of(arches))


def _per_cloud(given: Choices) -> PerCloud:
    if isinstance(given, Mapping):
        return tuple(sorted((str(cloud), str(value)) for cloud, value in given.items()))
    parts = (word.rpartition("=") for word in _words(given))
    return tuple(sorted({(cloud, value) for cloud, _, value in parts}))


def _show_per_cloud(chosen: PerCloud) -> list[str]:
    return [f"{cloud}={value}".removeprefix("=") for cloud, value in chosen]


def _container(image: FilePath) -> str:
    """Apptainer's users write a name as docker://NAME."""
    if isinstance(image, os.PathLike):
        return os.path.join(os.curdir, text_of(image))
    return text_of(image).removeprefix("docker://")


def _array(array: str | range) -> str:
    if not isinstance(array, range):
        Numbering(str(array))
        return str(array)
    if not array:
        raise UsageError("the array is empty, so there would be no tasks")
    return f"{array[0]}-{array[-1]}:{array.step}"


def _dependencies(after: JobRef | Iterable[JobRef]) -> list[Awaited]:
    return list(map(_dependency, [after] if isinstance(after, JobRef) else after))


def _dependency(after: JobRef) -> Awaited:
    """A name may hold colons too."""
    if not isinstance(after, str):
        return Awaited(after)
    job, *words = after.split(":")
    condition = None
    each = False
    while words:
        if words[-1].lower() == "each" and not each:
            each = True
        elif words[-1].lower() in _CONDITIONS and not condition:
            condition = _CONDITIONS[words[-1].lower()]
        else:
            break
        words.pop()
    if words and re.fullmatch(r"[0-9]+(\.[0-9]+)?", job):
        raise UsageError(
            f"{words[-1][:40]!r} is no way for a job to end",
            f"write {job}, {job}:failure, {job}:any or {job}:each",
        )
    return Awaited(":".join([job, *words]), condition or Condition.SUCCESS, each)


def _read_jobs(words: Sequence[str]) -> list[str]:
    """An empty word stays, to be refused: it is a variable that a failed submit left unset."""
    return [job.strip() for word in words for job in word.split(",")]


def _read_variables(words: Sequence[str]) -> dict[str, str]:
    """A name alone takes the submitter's value."""
    variables = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals and name not in os.environ:
            raise UsageError(f"{name[:40]} gives no value, and is not set here", f"write {name[:40]}=VALUE")
        variables[name] = value if equals else os.environ[name]
    return variables


def _variables(variables: Mapping[str, str] | Names) -> dict[str, str]:
    if not isinstance(variables, Mapping):
        return _read_variables(texts_of(variables))
    return {text_of(name): text_of(value) for name, value in variables.items()}


def _urls(urls: Names) -> tuple[str, ...]:
    """The word none overrules a default."""
    return tuple(url for url in map(str.strip, texts_of(urls)) if url != "none")


def _notify_on(value: Names) -> tuple[notifying.NotifyOn, ...]:
    words = [word.lower() for word in _words(value)]
    for word in set(words).difference(notifying.NotifyOn):
        raise UsageError(f"{word[:40]!r} is not one of {', '.join(notifying.NotifyOn)}")
    return tuple(event for event in notifying.NotifyOn if event in words)


def text(metavar: str) -> Kind:
    return Kind(metavar, text_of)


def texts(metavar: str) -> Kind:
    return Kind(metavar, texts_of, list, repeats=True)


def file(metavar: str) -> Kind:
    """Whoever opens it also judges the value."""
    return Kind(metavar, is_path=True)


SWITCH = Kind(None, _switch)
YES_OR_NO = Kind(None, _switch, negated=True)
NUMBER = Kind("N", _whole_number, read=_read_whole_number)
NODE_COUNT = Kind("N", _whole_number, read=_read_node_count)
SIZE = Kind("SIZE", parse_size, format_size)
DURATION = Kind("DURATION", parse_duration, format_duration)
DURATION_OR_ZERO = Kind("DURATION", _duration_or_zero, format_duration)
BEGIN = Kind("TIME", begin_times.parse, begin_times.show)
WARNING = Kind("[SIGNAL@]TIME", _warning, _show_warning)
EXIT_CODES = Kind("CODES", _exit_codes, lambda codes: list(exit_codes(codes)), repeats=True)
GPUS = Kind("N", parse_gpus)
LOAD = Kind("CPUS", parse_load)
MONEY = Kind("AMOUNT", parse_money)
ARRAY = Kind("RANGES", _array)
GRID = Kind("NAME=A,B,...", grids.parse, grids.show, repeats=True)
JOBS = Kind("JOB", _dependencies, read=_read_jobs, repeats=True)
# Only the names are shown, since a value may be a secret.
VARIABLES = Kind("NAME=VALUE", _variables, list, _read_variables, repeats=True)
PATHS = Kind("PATH", texts_of, list, repeats=True, is_path=True)
COMMAND = Kind("COMMAND")
DIALECT = Kind("NAME", choices=(*map(str, Dialect), "rota", "none"))
NODES = Kind("PATTERN", node_patterns, list, repeats=True)
EXCLUDED = Kind("PATTERN", _excluded_nodes, list, repeats=True, lists_hosts=True)
CPUS_BY_NODE = Kind("DICT", _cpus_by_node, dict)
LABELS = Kind("KEY[=VALUE]", _labels, list, repeats=True)
ARCH = Kind("NAME", _arch_labels)
ENGINE = Kind("ENGINE")
HOSTS = Kind("HOSTS", texts_of, repeats=True, lists_hosts=True)
POOLS = Kind("POOLS", _words, list, repeats=True)
IMAGES = Kind("[CLOUD=]ID", _per_cloud, _show_per_cloud, repeats=True)
CONTAINER = Kind("IMAGE", _container, is_path=True)
INSTANCE_TYPES = Kind("[CLOUD=]TYPE", _per_cloud, _show_per_cloud, repeats=True)
URLS = Kind("URL", _urls, lambda urls: list(map(notifying.service, urls)), repeats=True)
ADDRESSES = Kind("ADDRESS", _words, list, repeats=True)
NOTIFY_ON = Kind("WHEN", _notify_on, list, repeats=True)
