"""The options of `#ROTA` lines, which are those of `rota submit`."""

import os
from collections.abc import Callable
from typing import Any

from rota.directives import meaning
from rota.directives.options import Option, Table, amount, count, filled, flag, integer, listed, refused
from rota.errors import UsageError
from rota.model.units import parse_duration, parse_gpus, parse_load, parse_size


def _checked(check: Callable[[str], object]) -> Callable[[str], str]:
    """The client parses it again. An error here has the line."""

    def parse(text: str) -> str:
        check(text)
        return text

    return parse


def _variable(text: str) -> list[str]:
    if "=" not in text and text not in os.environ:
        raise UsageError(f"{text[:40]} has no value, and is not set here", f"write {text[:40]}=VALUE")
    return [text]


def _hosts(text: str) -> list[str]:
    if text.startswith("!"):
        raise UsageError("reading a script runs no command", "give these hosts on the command line")
    return [filled(text)]


def _named(names: str, parse: Callable[[str], Any], *, adds: bool = False) -> list[Option]:
    return [Option(f"--{name}", name.replace("-", "_"), parse, adds=adds) for name in names.split()]


OPTIONS = [
    *_named("name queue pool on arch each params stdin stdout stderr credential network max-price", filled),
    *_named("cpus max-running per-host max-hosts", count),
    *_named("retries nice", amount),
    *_named("priority", integer),
    *_named("mem gpu-mem min-free-mem disk", _checked(parse_size)),
    *_named("time keep-alive credential-lifetime", _checked(parse_duration)),
    *_named("gpus", _checked(parse_gpus)),
    *_named("max-load", _checked(parse_load)),
    *_named("array", meaning.checked_array),
    *_named("node label send collect image instance-type cloud", lambda text: [filled(text)], adds=True),
    *_named("hosts exclude", _hosts, adds=True),
    *_named("after", listed, adds=True),
    *_named("env", _variable, adds=True),
    Option("--with", "packages", lambda text: [filled(text)], adds=True),
    *(
        flag(f"--{name}", name.replace("-", "_"))
        for name in ("exclusive", "alone", "urgent", "hold", "keep-files")
    ),
    flag("--snapshot", "snapshot"),
    flag("--no-snapshot", "snapshot", False),
    flag("--no-rerun", "rerun", False),
    *refused("--renew", "reading a script runs no command, so give it on the command line"),
    *refused("--dry-run, --json, --dialect", "it is for the command line"),
]
TABLE = Table(OPTIONS, gnu=False)
