"""Finding a script's directives, and splitting each into words."""

import difflib
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rota.errors import UsageError
from rota.model.input_limits import MAX_ARGUMENT_BYTES, MAX_DIRECTIVES, check_count
from rota.model.jobs.dialects import Dialect

OWN = "rota"
PREFIXES = {Dialect.SLURM: "#SBATCH", Dialect.GRID_ENGINE: "#$", Dialect.PBS: "#PBS", OWN: "#ROTA"}
_DIALECTS = {prefix: dialect for dialect, prefix in PREFIXES.items()}
# A directive, or something that looks like one, goes on with a dash. `#$HOME` is a disabled command.
_CANDIDATE = re.compile(r"([ \t]*)(#\$|#[A-Za-z]{3,7}(?![A-Za-z]))([ \t\xa0]*)(.*)")
_DASHES = ("-", "\N{EN DASH}", "\N{EM DASH}", "\N{MINUS SIGN}")
_HERE_DOCUMENT = re.compile(r"""(?<![<(])<<-?[ \t]*['"\\]?([A-Za-z_]\w{0,99})""")
_NO_COMMENT = r"""[^#'"\\]|\\.?|'[^']*'|"(?:[^"\\]|\\.)*\""""
_BEFORE_COMMENT = re.compile(rf"(?:{_NO_COMMENT}|(?<=[^ \t])#)*+")
_BEFORE_ANY_HASH = re.compile(rf"(?:{_NO_COMMENT})*+")  # Slurm's comments start within a word too
_OPEN_QUOTE = r"""'[^']*'?|"[^"]*"?"""


class Line(NamedTuple):
    number: int
    text: str  # after the prefix
    dialect: str
    quoted: bool = False  # in a here-document, where it is probably meant for another job

    def words(self) -> list[str]:
        if len(self.text) > MAX_ARGUMENT_BYTES:
            raise UsageError(f"the line has over {MAX_ARGUMENT_BYTES:,} characters")
        # A comment may hold an odd quote, so it goes first.
        text = self.text.replace("\N{NO-BREAK SPACE}", " ")
        if self.dialect is Dialect.GRID_ENGINE:
            return _words_of_grid_engine(text)
        is_slurms = self.dialect is Dialect.SLURM
        kept = (_BEFORE_ANY_HASH if is_slurms else _BEFORE_COMMENT).match(text)
        assert kept
        if text[kept.end() :].startswith(("'", '"')):
            raise UsageError("a quote is not closed")
        try:
            return shlex.split(re.sub(r"(?<=\s)\\$", "", kept[0]) if is_slurms else kept[0])
        except ValueError:
            raise UsageError(
                "the line ends with a backslash", "a directive cannot go on in the next line"
            ) from None


def _words_of_grid_engine(text: str) -> list[str]:
    """Any # starts a comment, a quote is closed by the end of the line, and a backslash is like any character."""
    words = re.findall(rf"""(?:[^\s'"]|{_OPEN_QUOTE})+""", text.partition("#")[0].rstrip())
    return [re.sub(_OPEN_QUOTE, lambda quote: quote[0].strip(quote[0][0]), word) for word in words]


@dataclass
class Found:
    lines: dict[str, list[Line]] = field(default_factory=dict)  # by dialect
    ignored: list[tuple[str, int, str]] = field(default_factory=list)  # the dialect, the line and why


def find(script: str) -> Found:
    found = Found()
    first_command = 0
    closer = None
    count = 0
    numbered = enumerate(script.split("\n"), 1)
    for number, line in numbered:
        stripped = line.strip()
        if closer and stripped == closer:
            closer = None
        elif not stripped.startswith("#"):
            first_command = first_command or (number if stripped else 0)
            if not closer and "<<" in line and (opening := _HERE_DOCUMENT.search(line)):
                closer = opening[1]
        elif match := _CANDIDATE.fullmatch(line.rstrip()):
            dialect = _DIALECTS.get(match[2], OWN)
            goes_on = dialect is Dialect.PBS and not first_command
            text = _continued(match[4], numbered) if goes_on else match[4]
            count += _file(found, match, Line(number, text, dialect, closer is not None), first_command)
            check_count("directives", count, MAX_DIRECTIVES)
    return found


def _continued(text: str, numbered: Iterator[tuple[int, str]]) -> str:
    """With the lines that a backslash joins to it, as PBS has it."""
    parts = [text]
    while parts[-1].endswith("\\"):
        parts[-1] = parts[-1][:-1]
        parts.append(next(numbered, (0, ""))[1].rstrip())
    return "".join(parts)


def _file(found: Found, match: re.Match[str], line: Line, first_command: int) -> bool:
    """Says whether it is a directive, or was meant for one."""
    indent, prefix, gap, text = match.groups()
    has_dash = text.startswith(_DASHES)
    dialect = _DIALECTS.get(prefix)
    if prefix == "#BSUB" and has_dash and not line.quoted:
        found.ignored.append((OWN, line.number, "#BSUB is LSF's, which rota does not read"))
        return True
    if dialect is None:
        close = has_dash and difflib.get_close_matches(prefix.upper(), _DIALECTS, n=1, cutoff=0.75)
        if close and not line.quoted:
            found.ignored.append((_DIALECTS[close[0]], line.number, f"{prefix} is not {close[0]}"))
        return bool(close)
    if text.startswith(":") and text[1:].lstrip().startswith(_DASHES) and not line.quoted:
        found.ignored.append((dialect, line.number, f"{prefix} is followed by a colon"))
        return True
    if not has_dash and (dialect is Dialect.GRID_ENGINE or not gap or text.startswith("#")):
        return False
    if dialect is Dialect.GRID_ENGINE and not indent:
        found.lines.setdefault(dialect, []).append(line)
    elif line.quoted:
        return False
    elif indent and dialect is not Dialect.PBS:
        found.ignored.append((dialect, line.number, f"{prefix} does not start the line"))
    elif first_command:
        why = f"{prefix} comes after the first command, which is on line {first_command}"
        found.ignored.append((dialect, line.number, why))
    else:
        found.lines.setdefault(dialect, []).append(line)
    return True
