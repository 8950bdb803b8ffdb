"""Finding the line in which a command said why it failed."""

import re

END_BYTES = 8 << 10  # of its output, in which that line is looked for

_LAST_LINES = 10
_LONGEST = 300
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_EXCEPTION = re.compile(r"(?:\[\w+\]: )?(?:[\w.$]+(?:Error|Exception)|Exception|ERROR|Error|fatal|panic)\b")
_ERROR = re.compile(r"\b(?:error|fatal|cannot|can't|failed|no such|not found|denied)\b", re.IGNORECASE)
# Open MPI frames each of its messages with dashes, and ends with advice on messages.
_FRAMED = re.compile(r"^-{74}\n(.*?)\n-{74}$", re.MULTILINE | re.DOTALL)
# This comes before any cause. It stands alone if a rank dies before mpirun has seen all of them start.
_ABORT_NOTICE = re.compile(r"^-{74}\nPrimary job +terminated normally.*\n.*\n-{74}$", re.MULTILINE)
_ADVICE = re.compile(r"^.*(?:sent help message|to see all help / error messages).*", re.MULTILINE)


def find(end: bytes, *, is_mixed: bool) -> str | None:
    """`is_mixed` says that ordinary output is among it, so that a line must be plainly an error."""
    text = _ADVICE.sub("", _ESCAPES.sub("", end.decode(errors="replace")))
    text = _ABORT_NOTICE.sub("", text)
    framed = _FRAMED.findall(text)
    if not framed:
        return _last_error(text, is_mixed)
    first_paragraph = " ".join(framed[-1].partition("\n\n")[0].split())
    # A rank's own exception says more than that mpirun has seen it fail.
    exception = _last_error(_FRAMED.sub("", text), is_mixed=True)
    return exception or (None if is_mixed else first_paragraph[:_LONGEST])


def _last_error(text: str, is_mixed: bool) -> str | None:
    lines = [line for line in text.splitlines() if line.strip()]
    # What is indented is a stack, or a detail of the line above.
    unindented = [index for index, line in enumerate(lines) if not line[0].isspace()][-_LAST_LINES:]
    found = [index for index in unindented if _EXCEPTION.match(lines[index]) or _ends_traceback(lines, index)]
    if not found and not is_mixed:
        found = [index for index in unindented if _ERROR.search(lines[index])] or list(range(len(lines)))
    if not found:
        return None
    line, *rest = (each.strip() for each in lines[found[-1] :])
    if line.endswith(":") and rest:  # as R writes a long one
        line = f"{line} {rest[0]}"
    return line[:_LONGEST]


def _ends_traceback(lines: list[str], index: int) -> bool:
    above = next((line for line in reversed(lines[:index]) if not line[0].isspace()), "")
    return above.endswith("Traceback (most recent call last):")
