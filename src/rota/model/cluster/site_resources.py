"""What the resources that a site invented mean here: the table `[resources]` of `rota.toml`.

A key is a name that scripts use, or `name=value` for one of its values. Letter case does not count.
"""

import re
from enum import StrEnum
from typing import NamedTuple

from rota.errors import UsageError
from rota.model.cluster.nodes import parse_label
from rota.model.input_limits import check_count

_MOST = 1_000
_FORMS = (
    'write "gpus", "disk", "mem", "label" or "nothing"; "disk:G" gives a unit, and "label:ssd" another label'
)


class Use(StrEnum):
    GPUS = "gpus"
    DISK = "disk"
    MEMORY = "mem"  # for each CPU
    LABEL = "label"
    NOTHING = "nothing"


class Target(NamedTuple):
    use: Use
    detail: str = ""  # the unit of a bare number for a size, or the label in place of the resource's own name

    def __str__(self) -> str:
        return f"{self.use}:{self.detail}" if self.detail else self.use


def parse_target(value: object) -> Target:
    match = re.fullmatch(r"\s*([A-Za-z]+)\s*(?::\s*(\S+)\s*)?", str(value))
    uses = {use.value: use for use in Use} | {"gpu": Use.GPUS}
    if not match or match[1].lower() not in uses:
        raise UsageError(f"{str(value)[:40]!r} is not what a resource can mean", _FORMS)
    use = uses[match[1].lower()]
    detail = match[2] or ""
    if not detail:
        return Target(use)
    if use is Use.LABEL:
        parse_label(detail)
        return Target(use, detail)
    if use not in (Use.DISK, Use.MEMORY):
        raise UsageError(f"nothing may follow {use}", _FORMS)
    if not re.fullmatch(r"B|[KMGT](I?B)?", detail.upper()):
        raise UsageError(f"{detail[:40]!r} is not a unit", "the units are B, K, M, G and T")
    return Target(use, detail[0].upper())


def parse_table(given: object) -> dict[str, str]:
    """With each key and value in one spelling."""
    if not isinstance(given, dict):
        raise UsageError("it is not a table", 'write [resources], and under it lines like cuda = "gpus"')
    check_count("resources", len(given), _MOST)
    table: dict[str, str] = {}
    for name, value in given.items():
        key = name.strip().lower()
        if isinstance(value, dict):
            raise UsageError(f"{name[:40]} is a table", "put a name that has a dot in quotes")
        if key in table:
            raise UsageError(f"{name[:40]} is there twice, since letter case does not count")
        try:
            table[key] = str(parse_target(value))
        except UsageError as error:
            raise UsageError(f"{name[:40]}: {error.message}", error.hint) from None
    return table
