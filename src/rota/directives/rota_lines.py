"""The options of `#ROTA` lines, which are those of `rota submit`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from rota.directives.options import Option, Said, Table, filled, flag, refused
from rota.errors import UsageError
from rota.model.jobs import submissions
from rota.model.options import kinds, storing, table
from rota.model.options.option import Option as JobOption


def read_words(said: Said) -> None:
    """Turn the words that the lines have collected into values, as `Client.submit` takes them."""
    said.values = {name: table.OPTIONS[name].kind.read(words) for name, words in said.values.items()}


def _checked(option: JobOption, text: str) -> Any:
    """The word itself, since the client parses it later. It is tried now so that an error has its line."""
    kind = option.kind
    if kind is kinds.JOBS:  # on the command line an empty one is an unset variable, but none is expanded here
        text = ",".join(job for job in text.split(",") if job.strip())
    words = [filled(text)] if kind.repeats else filled(text)
    if not kind.lists_hosts:
        value = kind.parse(kind.read(words))
        submissions.check_options(storing.store(storing.PLAIN, {option.name: value}))
    elif text.startswith("!"):
        raise UsageError("reading a script runs no command", "give these hosts on the command line")
    return words


def _spellings(option: JobOption) -> Iterator[Option]:
    if option.not_in_scripts:
        yield Option(option.flag, refusal=option.not_in_scripts)
    elif option.kind.metavar:
        yield Option(option.flag, option.name, partial(_checked, option), adds=option.kind.repeats)
    else:
        yield flag(option.flag, option.name)
        if option.kind.negated:
            yield flag(option.negation, option.name, False)


OPTIONS = [
    *(each for option in table.OPTIONS.values() if not option.python_only for each in _spellings(option)),
    *refused("--dry-run, --json", "it is for the command line"),
]
TABLE = Table(OPTIONS, gnu=False)
