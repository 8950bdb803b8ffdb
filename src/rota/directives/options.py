"""The one parser for the options of every dialect, and the tables that drive it.

A dialect lists its options in a `Table`. Parsing words against it fills a `Said`: each option sets a key there, and
notes the line that it came from. The dialect's `settle` then turns those keys into rota's own job options.
"""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rota.errors import UsageError

OPTIONAL = -1  # as `takes`: a value only after = or joined to the letter


@dataclass(frozen=True)
class Option:
    names: str
    key: str | None = None  # what it sets; with none, it has no effect
    parse: Callable[..., Any] = str  # gives a dict where one option sets several things
    takes: int = 1
    adds: bool = False  # a repeat adds to a list, and does not replace it
    refusal: str | None = None
    variable: str | None = None  # in which the job finds the value as it was written
    dashed: bool = False  # its value may look like an option
    only_kept: bool = False  # the value is shown and filtered by, and has no other effect


def flag(names: str, key: str, value: object = True) -> Option:
    return Option(names, key, lambda: value, takes=0)


def idle(names: str, takes: int = 1) -> list[Option]:
    """Options that do not affect the result, with a comma between one and the next."""
    return [Option(each.strip(), takes=takes) for each in names.split(",")]


def refused(names: str, because: str) -> list[Option]:
    return [Option(each.strip(), refusal=because) for each in names.split(",")]


@dataclass
class Said:
    """What some options have set, and where each did."""

    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    idle: dict[str, None] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def put(self, key: str, value: object, place: str) -> None:
        self.values[key] = value
        self.places[key] = place

    def overrule(self, other: "Said") -> None:
        self.values |= other.values
        self.places |= other.places
        self.idle |= other.idle
        self.variables |= other.variables

    def error(self, key: str, message: str, hint: str | None = None) -> UsageError:
        return located(self.places.get(key, ""), UsageError(message, hint))


def located(place: str, error: UsageError) -> UsageError:
    return UsageError(f"{place}: {error.message}", error.hint) if place else error


class Table:
    def __init__(self, options: Iterable[Option], *, gnu: bool, abbreviates: bool = False) -> None:
        """With `gnu`, a value may be joined to its letter, and letters to each other."""
        self.options = {name: option for option in options for name in option.names.split()}
        self._gnu = gnu
        self._abbreviates = abbreviates

    def parse(self, words: Sequence[str], said: Said, place: str = "", *, mixed: bool = False) -> list[str]:
        """Gives the words from the first that is no option; or, if they are `mixed`, all those that are none."""
        left = list(reversed(words))
        others = []
        while left:
            word = left.pop()
            if word == "--":
                break
            if word.startswith("-") and word != "-":
                name, option, values = self._take(word, left)
                self._apply(name, option, values, said, place)
                continue
            others.append(word)
            if not mixed:
                break
        return others + left[::-1]

    def parse_variables(self, names: Mapping[str, str], said: Said) -> None:
        """`names` are of environment variables, each with the option that it stands for."""
        for name, option in names.items():
            if (value := os.environ.get(name)) is None:
                continue
            is_on = re.fullmatch(r"|yes|true|0*[1-9][0-9]*", value.lower())
            takes = self.options[option].takes
            if value and (takes > 0 or (takes == OPTIONAL and not is_on)):
                word = f"{option}={value}"
            elif takes <= 0 and is_on:
                word = option
            else:
                continue
            try:
                self.parse([word], said, name)
            except UsageError as error:
                raise located(name, error) from None

    def _take(self, word: str, left: list[str]) -> tuple[str, Option, list[str]]:
        name = word
        joined = None
        if word.startswith("--") and "=" in word:
            name, joined = word.split("=", 1)
        elif (
            self._gnu and not word.startswith("--") and word not in self.options and word[:2] in self.options
        ):
            name = word[:2]
            joined = word[2:]
        name = self._whole(name)
        option = self.options[name]
        if option.refusal:
            raise UsageError(f"{name} cannot be honoured: {option.refusal}")
        values = [] if joined is None else [joined]
        if values and not option.takes:
            if name.startswith("--"):
                raise UsageError(f"{name} takes no value")
            left.append(f"-{values.pop()}")
        while len(values) < option.takes:
            if not left or (not option.dashed and left[-1].partition("=")[0] in self.options):
                raise UsageError(
                    f"{name} needs {'a value' if option.takes == 1 else f'{option.takes} values'}"
                )
            values.append(left.pop())
        return name, option, values

    def _whole(self, name: str) -> str:
        if name in self.options:
            return name
        longer = [known for known in self.options if known.startswith(name)]
        if self._abbreviates and name.startswith("--") and longer:
            meant = {id(self.options[known]) for known in longer}
            shortest = min(longer, key=len)
            if len(meant) == 1 or (len(shortest) == len(name) + 1 and shortest.endswith("s")):
                return shortest
            raise UsageError(f"{name} could be {' or '.join(longer[:5])}")
        close = difflib.get_close_matches(name[:100], self.options, n=1, cutoff=0.7) if len(name) > 2 else []
        raise UsageError(f"there is no option {name[:100]}", f"did you mean {close[0]}?" if close else None)

    @staticmethod
    def _apply(name: str, option: Option, values: list[str], said: Said, place: str) -> None:
        if option.variable:
            said.variables[option.variable] = values[0]
        if option.key is None or option.only_kept:
            said.idle[name] = None
        if option.key is None:
            return
        try:
            value = option.parse(*values)
        except UsageError as error:
            raise located(name, error) from None
        for key, each in value.items() if isinstance(value, dict) else [(option.key, value)]:
            if each is IDLE:
                said.idle[f"{name} {key}"] = None
            elif option.adds and isinstance(each, list):
                said.put(key, [*said.get(key, []), *each], place)
            else:
                said.put(key, each, place)


IDLE = object()  # in a parser's dict, for a part that has no effect


def count(text: str, least: int = 1) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,15}", text) or int(text) < least:
        bound = f" of at least {least}" if least >= 0 else ""
        raise UsageError(f"{text[:40]!r} is not a whole number{bound}")
    return int(text)


def amount(text: str) -> int:
    return count(text, 0)


def integer(text: str) -> int:
    return count(text, -(10**15))


def yes_or_no(text: str) -> bool:
    if text.lower() not in ("y", "yes", "true", "n", "no", "false"):
        raise UsageError(f"{text[:40]!r} is neither y nor n")
    return text.lower()[0] in "yt"


def filled(text: str) -> str:
    if not text:
        raise UsageError("its value is empty", "put no space after =")
    return text


def listed(text: str) -> list[str]:
    return [part.strip() for part in filled(text).split(",") if part.strip()]


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise UsageError(f"{text[:40]!r} is not one of {', '.join(choices)}")
        return text.lower()

    return parse
