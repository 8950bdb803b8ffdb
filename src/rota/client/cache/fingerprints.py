"""A digest of a function or of arguments that is the same in the next run of the program.

The pickle that a worker gets will not do: it has line numbers, the order of sets, and the ids of futures. This one is
never loaded. Writing it also gathers the words in the value, which show what code and settings it may reach.
"""

import concurrent.futures
import dis
import hashlib
import re
import types
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

from rota.client.pickling.by_value import Call, Carried, Carry, Pickler, names_in
from rota.client.pickling.script_definitions import ScriptPickler
from rota.inside import definitions, generators, objects

WORD = re.compile(r"\w+")

_LONGEST_NAMING_TEXT = 100_000
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]
_OF_CODE = (
    *("co_name", "co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags", "co_exceptiontable"),
)


@dataclass
class Fingerprint:
    digest: bytes = b""
    words: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)  # the words of code that has an import statement
    script_imports: set[str] = field(default_factory=set)  # which a worker repeats
    runs_text: bool = False  # with `exec` or `eval`
    changes_sys_path: bool = False
    is_opaque: bool = False  # it has a file, a future or a value of `put`, in which no words can be seen
    has_generator: bool = False  # among its globals, from which each call draws differently


def of(
    value: object, carry: Carry, inputs: Collection[concurrent.futures.Future[Any]], *, is_function: bool
) -> Fingerprint:
    """A future counts by its place among `inputs`. The server adds what its result is."""
    found = Fingerprint()

    def seed_of(generator: Any) -> bytes:
        found.has_generator = True
        return generators.state_of(generator)

    def carry_noting(each: object) -> Carried | None:
        carried = carry(each)
        found.is_opaque |= carried is not None
        return carried

    places = {id(future): place for place, future in enumerate(inputs)}
    pickler = ScriptPickler(
        carry=carry_noting, make_pickler=partial(_Canonical, found, places), seed_of=seed_of
    )
    own, reached = pickler.apart(value, with_changes=is_function)
    parts = sorted((key, each.fingerprint) for key, each in reached.items())
    found.digest = hashlib.sha256(repr((own.fingerprint, parts)).encode()).digest()
    return found


def _may_change_sys_path(code: types.CodeType) -> bool:
    if "path" not in code.co_names:
        return "addsitedir" in code.co_names
    operands = [instruction.argval for instruction in dis.get_instructions(code)]
    return ("sys", "path") in pairwise(operands) or "addsitedir" in code.co_names


class _Canonical(Pickler):
    def __init__(self, found: Fingerprint, places: dict[int, int], *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._found = found
        self._places = places
        self._sibling = partial(_Canonical, found, places, *arguments, **keywords)

    def persistent_id(self, value: Any) -> object:
        """What to write in place of a value, if anything. Pickle asks this of every object."""
        kind = type(value)
        if kind is str:
            return self._text(value)
        if kind is set or kind is frozenset:
            return kind.__name__, sorted(map(self._digest_alone, value))
        if kind is types.CodeType:
            self._found.runs_text |= not {"exec", "eval"}.isdisjoint(names_in(value).globals)
            self._found.changes_sys_path |= _may_change_sys_path(value)
            if _IMPORT_NAME in value.co_code[::2]:
                self._found.imports.update(WORD.findall(" ".join(value.co_names)))
            return "code", *(getattr(value, name) for name in _OF_CODE)
        if kind is dict and "__firstlineno__" in value and "__module__" in value:
            return "class", *(item for item in value.items() if item[0] != "__firstlineno__")
        if kind is Call and value.__reduce__()[0] is objects.import_all:
            [names] = value.__reduce__()[1]
            self._found.script_imports.update(name.partition(".")[0] for name in names)
            return "imports", " ".join(names).encode()  # as bytes, which give no words
        if id(value) in self._places:
            self._found.is_opaque = True
            return "input", self._places[id(value)]
        return None

    def _text(self, text: str) -> bytes:
        """As new bytes, since pickle shortens a repeat only if it is the very same object."""
        if len(text) <= _LONGEST_NAMING_TEXT:
            self._found.words.update(WORD.findall(text))
        if len(text) < 100 and not isinstance(definitions.by_token.get(text, type), type):
            return b"the token of a cached function"
        return b"text " + text.encode(errors="surrogatepass")

    def _digest_alone(self, value: object) -> bytes:
        pickler = self._sibling()
        pickler.dump(value)
        self.needs |= pickler.needs
        return bytes.fromhex(pickler.parts.finish().fingerprint)
