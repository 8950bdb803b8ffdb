"""From a script to what its directives ask for.

Later wins over earlier: the other scheduler's files of defaults, its lines, its variables, its command line,
`#ROTA` lines, and rota's own command line, which the client applies.
"""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rota.directives import gridengine, lines, pbs, rota_lines, site_resources, sites, slurm
from rota.directives.lines import OWN, PREFIXES, Found, Line
from rota.directives.meaning import Chosen, Meaning
from rota.directives.options import Said, Table, located
from rota.directives.site_resources import GetTable, Mapped
from rota.errors import UsageError
from rota.model.cluster.site_resources import Use
from rota.model.jobs.dialects import Dialect
from rota.model.options.kinds import texts_of

TABLES = {Dialect.SLURM: slurm.TABLE, Dialect.GRID_ENGINE: gridengine.TABLE, Dialect.PBS: pbs.TABLE}
_SETTLERS: dict[Dialect, Callable[[Said, str, Chosen, list[range]], Meaning]] = {
    Dialect.SLURM: slurm.settle,
    Dialect.GRID_ENGINE: gridengine.settle,
    Dialect.PBS: pbs.settle,
}
_UNNAMED = {Dialect.SLURM: "sbatch", Dialect.GRID_ENGINE: "STDIN", Dialect.PBS: "STDIN"}
_SHOWN_WARNINGS = 10
_FALSE_COMMENT = re.compile(r"""[^#'"]*(\s;|(;|\s(//|%|!))(\s|$))""")
_NO_COMMENT = "only # starts a comment, here as on Slurm, Grid Engine and PBS"


@dataclass
class Directives:
    dialect: Dialect | None
    said: Said  # in that dialect
    own: Said
    path: str | None
    notes: list[str]
    site: str | None = None  # the kind of pool that --on leads to, if it takes a script's account and queue

    def settle(self, given: Mapping[str, Any], numbers: list[range], get_table: GetTable = dict) -> Meaning:
        """`given` are the caller's options, and `numbers` are those of the array that is to run."""
        found = Meaning()
        if self.dialect:
            name = os.path.basename(self.path) if self.path else _UNNAMED[self.dialect]
            own = self.own.values | dict(given)
            counts = (own.get(key) for key in Chosen._fields)
            chosen = Chosen._make(count if isinstance(count, int) and count > 0 else None for count in counts)
            said = sites.apart(self.said) if self.site else self.said
            mapped = site_resources.map_all(said, get_table)
            said = site_resources.with_amounts(said, mapped, self.dialect)
            found = _SETTLERS[self.dialect](said, name, chosen, numbers)
            if self.site:
                sites.settle(found, self.said, self.site)
            _settle_labels(found, mapped, get_table)
        found.excluded = [*texts_of(found.options.get("exclude", ())), *self.own.get("exclude", ())]
        found.options |= self.own.values
        found.places |= self.own.places
        found.notes = self.notes + found.notes
        if found.said.idle:
            found.notes.append(f"without effect here: {', '.join(found.said.idle)}")
        if self.said.get("wait"):
            found.notes.append(
                f"{self.said.places['wait']}: to wait for the job, use `rota run` or `rota wait`"
            )
        return found


def _settle_labels(found: Meaning, mapped: Mapped, get_table: GetTable) -> None:
    """The only label that a dialect gives by itself is the type of its GPUs, which an admin may map too."""
    for label in found.options.pop("label", []):
        site_resources.add(mapped, site_resources.of_gpu_type(label), found.places["label"], get_table())
    if mapped.labels:
        found.options["label"] = list(mapped.labels)
        found.label_resources = mapped.labels
        found.places["label"] = mapped.places[Use.LABEL]
    found.said.idle |= dict.fromkeys(mapped.idle)
    if mapped.unchecked:
        found.notes.append(f"only a cluster can say what these mean: {', '.join(mapped.unchecked[:20])}")


def read(
    script: str,
    path: str | None,
    dialect: str | None = None,
    typed: Said | None = None,
    kind_of_pool: Callable[[Said], str | None] = lambda own: None,
) -> Directives:
    """With no `dialect`, the content decides. `typed` is that dialect's command line.

    `kind_of_pool` is given the #ROTA lines, and says where --on leads.
    """
    found = lines.find(script)
    label = os.path.basename(path) if path else "the script"
    chosen = _choose(found, label) if dialect is None else None if dialect == OWN else Dialect(dialect)
    own_said = Said()
    _parse(rota_lines.TABLE, found.lines.get(OWN, []), f"{label}, line ", own_said)
    rota_lines.read_words(own_said)
    kind = kind_of_pool(own_said) if chosen else None
    site = kind if kind in sites.KINDS else None
    said = Said()
    if chosen:
        table = sites.TABLES.get((site or "", chosen), TABLES[chosen])
        for file in gridengine.request_files() if chosen is Dialect.GRID_ENGINE else ():
            _parse(table, _lines_of(file), f"{file}:", said)
        _parse(table, found.lines.get(chosen, []), f"{label}, line ", said)
    if "wrap" in said:
        raise said.error("wrap", "--wrap takes the place of a script, so it cannot stand in one")
    if "verify" in said and not typed:
        raise said.error(
            "verify", "the script asks only to be checked", "remove that; --dry-run checks a job"
        )
    if chosen is Dialect.SLURM and script:  # srun has no script, and variables of its own
        table.parse_variables(slurm.VARIABLES, said)
    if typed:
        for key in {"variables"} & typed.values.keys() & said.values.keys():
            typed.values[key] = said.get(key) + typed.get(key)
        said.overrule(typed)
    warnings = [
        f"{label}, line {number} is ignored: {why}"
        for whose, number, why in found.ignored
        if whose in (chosen, OWN) or not (chosen or dialect)
    ]
    more = len(warnings) - _SHOWN_WARNINGS
    if more > 0:
        warnings[_SHOWN_WARNINGS:] = [f"so are {more:,} more lines"]
    return Directives(chosen, said, own_said, path, warnings, site)


def dialects_in(script: str) -> set[Dialect]:
    return set(_firsts(lines.find(script)))


def _firsts(found: Found) -> dict[Dialect, int]:
    numbers = {d: [line.number for line in found.lines.get(d, []) if not line.quoted] for d in Dialect}
    return {dialect: each[0] for dialect, each in numbers.items() if each}


def _choose(found: Found, label: str) -> Dialect | None:
    firsts = _firsts(found)
    if len(firsts) > 1:
        kinds = " and ".join(f"{PREFIXES[dialect]} on line {number}" for dialect, number in firsts.items())
        raise UsageError(
            f"{label} has {kinds}", f"choose with {' or '.join(f'--dialect {d}' for d in firsts)}"
        )
    return next(iter(firsts), None)


def _lines_of(path: str) -> list[Line]:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return [Line(number, text.strip(), Dialect.GRID_ENGINE) for number, text in enumerate(file, 1)]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _parse(table: Table, found: list[Line], before_number: str, said: Said) -> None:
    for line in found:
        place = f"{before_number}{line.number}"
        try:
            words = line.words()
            if rest := table.parse(words, said, place):
                before = words[: -len(rest)]
                raise UsageError(f"{rest[0][:40]!r} is not an option", _hint(before, rest, line.dialect))
        except UsageError as error:
            hint = _NO_COMMENT if _FALSE_COMMENT.match(line.text) else error.hint
            raise located(place, UsageError(error.message, hint)) from None


def _hint(before: list[str], rest: list[str], dialect: str) -> str:
    """For words that are left over, which every scheduler refuses. `before` are those that were understood."""
    last = before[-1] if before else ""
    if rest[0].startswith(("\N{EN DASH}", "\N{EM DASH}", "\N{MINUS SIGN}")):
        return "its dash is not a plain -"
    if rest[0].startswith(";") or last.endswith(";"):
        return _NO_COMMENT
    if last.endswith(("=", ",")) or rest[0].startswith(("=", ",")):
        return "put no space beside = or a comma"
    if dialect in (Dialect.GRID_ENGINE, Dialect.PBS) and before[-2:-1] == ["-N"]:
        return f"write the name as one word, like {'_'.join([last, rest[0]])[:80]}; a comment starts with #"
    return "quote a value that has spaces; a comment starts with #"
