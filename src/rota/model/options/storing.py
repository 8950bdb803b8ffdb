"""Putting options into a submission, and reading them back, by the paths that the table gives."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

from msgspec.structs import replace

from rota.model.jobs.submissions import Submission
from rota.model.jobs.task_spec import Command, TaskSpec
from rota.model.options.option import Option
from rota.model.options.table import OPTIONS

PLAIN = Submission("", "job", TaskSpec(Command(("true",)), "/"))  # a job that was given no option


def check_names(keywords: Mapping[str, object], known: Collection[str]) -> None:
    """As Python refuses a keyword that a function does not have."""
    if unknown := keywords.keys() - known:
        import difflib

        name = min(unknown)
        close = difflib.get_close_matches(name, known, n=1)
        advice = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(known)}"
        raise TypeError(f"there is no option {name!r}; {advice}")


def parse(keywords: Mapping[str, object]) -> dict[str, Any]:
    return {name: OPTIONS[name].parse(value) for name, value in keywords.items()}


def store(submission: Submission, values: Mapping[str, object]) -> Submission:
    """The submission with these parsed values, by option. Those that have no field are passed over."""
    for name, value in values.items():
        if path := OPTIONS[name].stored:
            submission = replace_at(submission, path.split("."), value)
    return submission


def replace_at(holder: Any, path: list[str], value: object) -> Any:
    field, *rest = path
    if rest:
        value = replace_at(getattr(holder, field), rest, value)
    return replace(holder, **{field: value})


def stored_value(submission: Submission, option: Option) -> Any:
    """None where the job has no such field, as calls have no `stdout`."""
    assert option.stored
    value: Any = submission
    for field in option.stored.split("."):
        value = getattr(value, field, None)
    return value


def type_of(option: Option) -> Any:
    """The annotation of the option's field."""
    assert option.stored
    annotation: Any = Submission
    for field in option.stored.split("."):
        annotation = annotation.__annotations__[field]
    return annotation


def default_of(option: Option) -> Any:
    return stored_value(PLAIN, option)


def describe(submission: Submission) -> dict[str, Any]:
    """The stored options that differ from their defaults, written as one would give them."""
    values = ((option, stored_value(submission, option), default) for option, default in _defaults())
    is_command = isinstance(submission.spec.program, Command)
    return {
        option.name: option.kind.show(value)
        for option, value, default in values
        if value != default and (is_command or not option.not_for_calls)
    }


@cache
def _defaults() -> list[tuple[Option, Any]]:
    return [(option, default_of(option)) for option in OPTIONS.values() if option.stored]
