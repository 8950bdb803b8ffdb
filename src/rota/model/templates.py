"""What one task of a sweep is given: `{}` and `{column}` in its arguments, and its variables.

Replacement is one pass over one argument, so a value is never split, quoted or replaced again.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

from rota.errors import UsageError
from rota.model.work import Command

_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]*)\}")
OUTPUT_WORDS = ("job", "name", "task", "attempt")


def words(texts: Iterable[str]) -> set[str]:
    """Everything that stands in braces, in lower case; `{}` gives the empty word."""
    return {word.casefold() for text in texts for word in _PLACEHOLDER.findall(text)}


def fill(text: str, values: Mapping[str, str]) -> str:
    if "{" not in text:
        return text
    return _PLACEHOLDER.sub(lambda match: values.get(match[1].casefold(), match[0]), text)


def task_values(command: Command, number: int, row: Sequence[str]) -> dict[str, str]:
    if command.columns:
        return {"": str(number)} | dict(zip(map(str.casefold, command.columns), row, strict=True))
    if row:
        return {"": row[0]}
    if command.array is None:
        return {}
    padded = re.match(r"\s*(0[0-9]+)", command.array)  # 001-100 counts as it was typed
    return {"": str(number).zfill(len(padded[1]) if padded else 0)}


def arguments(command: Command, values: Mapping[str, str]) -> list[str]:
    return [argument if command.verbatim else fill(argument, values) for argument in command.argv]


def task_variables(command: Command, row: Sequence[str]) -> dict[str, str]:
    if command.columns:
        return dict(zip(map(variable_name, command.columns), row, strict=True))
    return {"ROTA_ITEM": row[0]} if row else {}


def variable_name(column: str) -> str:
    return "ROTA_PARAM_" + re.sub(r"\W", "_", column)


def check_placeholders(command: Command) -> None:
    """Refuse a misspelt name, which would otherwise reach every task as it stands."""
    columns = {column.casefold(): column for column in command.columns}
    patterns = [pattern for pattern in (command.stdout, command.stderr) if pattern]
    argv = () if command.verbatim else command.argv
    for texts, known in ((argv, columns), (patterns, {w: w for w in OUTPUT_WORDS} | columns)):
        for word in sorted(words(texts) - {"", *known}):
            if known and re.fullmatch(r"[\w .-]{1,100}", word):
                import difflib  # rarely needed, and `rota submit` should start fast

                for close in difflib.get_close_matches(word.strip(), known, n=1, cutoff=0.75):
                    raise UsageError(f"{{{word}}} names no column", f"did you mean {{{known[close]}}}?")
