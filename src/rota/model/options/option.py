"""What is declared about a job option.

A value has three forms. It is typed as words, on the command line or in a `#ROTA` line. Those are read into the
value that the Python keyword takes. That is parsed into what a `Submission` stores: `"4G"` becomes bytes.
"""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from rota.errors import UsageError


def _same(value: Any) -> Any:
    return value


class Kind(Struct, frozen=True):
    """The type of an option's value."""

    metavar: str | None  # None for a switch, which takes no word
    parse: Callable[[Any], Any] = _same  # from the keyword's value to the stored one
    show: Callable[[Any], Any] = _same  # and back, for people to read
    # From the word, or if it repeats from all the words, to the keyword's value.
    read: Callable[[Any], Any] = _same
    repeats: bool = False
    negated: bool = False  # a switch that also has a --no- form
    is_path: bool = False
    lists_hosts: bool = False  # it may be @FILE or '!COMMAND'
    choices: tuple[str, ...] = ()


class Option(Struct, frozen=True):
    name: str  # the Python keyword
    kind: Kind
    help: str
    # The path of its field in a `Submission`. With none, client/submit/drafts.py works out what it means.
    stored: str | None = None
    fixed: str | None = None  # why `alter` cannot change it
    live: bool = False  # altering it also counts for tasks that already run
    not_for_calls: str | None = None  # why an Executor refuses it
    not_in_scripts: str | None = None  # why a #ROTA line cannot give it
    python_only: bool = False
    spelt: str | None = None  # its flag, if that is not its name

    def read(self, words: Any) -> Any:
        return self._naming_errors(self.kind.read, words)

    def parse(self, value: Any) -> Any:
        return self._naming_errors(self.kind.parse, value)

    def _naming_errors(self, convert: Callable[[Any], Any], value: Any) -> Any:
        try:
            return convert(value)
        except UsageError as error:
            label = self.name if self.python_only else self.flag
            raise UsageError(f"{label}: {error.message}", error.hint) from None

    @property
    def flag(self) -> str:
        return self.spelt or "--" + self.name.replace("_", "-")

    @property
    def negation(self) -> str:
        return "--no-" + self.flag.removeprefix("--")

    @property
    def field(self) -> str:
        """The name of its stored field, which is also its key in a request to alter a job."""
        assert self.stored
        return self.stored.rpartition(".")[2]


class Group(Struct, frozen=True):
    """A section of the help and of the reference page."""

    title: str
    options: list[Option]
    with_terminal: bool = True  # `rota shell` takes these
