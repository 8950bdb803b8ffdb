"""What one task of a sweep is given: `{}` and `{column}` in its arguments and in --env, and its variables.

Replacement is one pass over one argument, so a value is never split, quoted or replaced again.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

from rota.errors import UsageError
from rota.model.jobs.task_spec import Command, TaskSpec

_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]*)\}")
OUTPUT_WORDS = ("job", "name", "task", "attempt")


def words(texts: Iterable[str]) -> set[str]:
    """Everything that stands in braces, in lower case; `{}` gives the empty word."""
    return {word.casefold() for text in texts for word in _PLACEHOLDER.findall(text)}


def fill(text: str, values: Mapping[str, str]) -> str:
    if "{" not in text:
        return text
    return _PLACEHOLDER.sub(lambda match: values.get(match[1].casefold(), match[0]), text)


def column_names(columns: Sequence[str]) -> dict[str, int]:
    """The position of the column that each placeholder names."""
    positions = {name: index for index, name in enumerate(columns)}
    return {spelling.casefold(): positions[name] for spelling, name in spellings(columns)}


def spellings(names: Sequence[str]) -> list[tuple[str, str]]:
    """A header like `#SampleID` also names its first column without the #. A real name comes later, and wins."""
    bare = names[0].lstrip("# ") if names and names[0].startswith("#") else ""
    return ([(bare, names[0])] if bare else []) + [(name, name) for name in names]


def arguments(command: Command, values: Mapping[str, str]) -> list[str]:
    return [argument if command.verbatim else fill(argument, values) for argument in command.argv]


def variable_templates(spec: TaskSpec) -> dict[str, str]:
    """The values of --env that have braces to replace. One that is only passed on from the submitter has none."""
    if not isinstance(spec.program, Command) or spec.program.verbatim:
        return {}
    return {
        name: text for name, text in spec.env_overrides.items() if "{" in text and text != spec.env.get(name)
    }


def output_path(pattern: str, values: Mapping[str, str], job: int, name: str, task: int, attempt: int) -> str:
    """`values` are the task's own placeholders, which win over the other words."""
    own = {"": str(task), "job": str(job), "name": name, "task": str(task), "attempt": str(attempt)}
    return fill(pattern, {**own, **values})


def variable_name(column: str) -> str:
    return "ROTA_PARAM_" + re.sub(r"\W", "_", column)


def check_placeholders(command: Command, variables: Iterable[str] = ()) -> None:
    """Refuse a misspelt name, which would otherwise reach every task as it stands."""
    columns = {name.casefold(): name for name, _ in spellings(command.names)}
    patterns = [pattern for pattern in (command.stdout, command.stderr) if pattern]
    argv = () if command.verbatim else (*command.argv, *variables)
    for texts, known in ((argv, columns), (patterns, {w: w for w in OUTPUT_WORDS} | columns)):
        for word in sorted(words(texts) - {"", *known}):
            if known and re.fullmatch(r"[\w .-]{1,100}", word):
                import difflib  # rarely needed, and `rota submit` should start fast

                for close in difflib.get_close_matches(word.strip(), known, n=1, cutoff=0.75):
                    raise UsageError(f"{{{word}}} names no column", f"did you mean {{{known[close]}}}?")
