"""The functions, classes and globals of a script or a notebook, as a worker holds them.

A worker has one `__main__`, which all its calls share, as in a process pool. Each pickled call begins with a table
of the definitions that it can reach. A definition is loaded only if the worker does not hold that very version. So
what calls have done to a global lasts until the submitter changes it.
`client/pickling/script_definitions.py` writes the tables.
"""

import builtins
import contextlib
import functools
import io
import mmap
import os
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from importlib import import_module
from typing import IO, Any, NamedTuple

from rota.inside import file_values, paths, stored

CLASSES = "<classes>"  # in place of a namespace, where the name is a class's token
IN_CONTEXT = b"C"  # begins a function that comes with modules, settings or seeds other than its job's
_CARRIED_BYTES = 32 << 10

Key = tuple[str, str]  # a namespace and a name
OpenBlob = Callable[[str], AbstractContextManager[IO[bytes]]]


class Definition(NamedTuple):
    """One global or class, or several that share an object and so were pickled together."""

    keys: tuple[Key, ...]
    versions: tuple[bytes, ...]
    pickled: bytes | str  # a tuple with a value for each key, or the digest of that blob
    needs: tuple[Key, ...]


# A token names one class, or one cached function, in every process that has it.
by_token: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
tokens: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
current: "ContextVar[Definitions]" = ContextVar("definitions")  # of the thread that is unpickling
of_worker: "Definitions | None" = None
is_understood = False  # whether the job's client can load a result that names this package


class Definitions:
    def __init__(self, open_blob: OpenBlob, main: dict[str, Any] | None = None) -> None:
        """Without `main` it is a client's, for one result, and changes nothing that the client has."""
        self.is_a_workers = main is not None
        self.pinned: set[Key] = set()  # made by the job's setup, and never replaced
        self.changes = 0  # how often something that it held has been replaced
        self.generators: dict[Key, list[Any]] = {}  # the random generators in each, with their seeds
        self.found_generators: list[Any] = []  # in what is being loaded
        self._open_blob = open_blob
        self._namespaces: dict[str, dict[str, Any]] = {} if main is None else {"__main__": main}
        self._held: dict[Key, Definition] = {}
        self._made: set[str] = set()  # the tokens of what it has made
        self._tables: dict[str, bytes] = {}
        self._carried: dict[tuple[Key, ...], bytes | mmap.mmap] = {}  # the content of held definitions' blobs
        self._pending: dict[Key, Definition] = {}
        self._visited: set[Key] = set()
        self._loading: set[Key] = set()
        self._is_for_result = False

    def namespace(self, name: str) -> dict[str, Any]:
        return self._namespaces.setdefault(name, {})

    def define(self, table: list[tuple[Any, ...]], *, for_result: bool = False) -> None:
        """A result's table may be old, so it only adds what is missing. A global that is being loaded may hold one."""
        holds = self._holds_any_version if for_result else self._holds
        outer = self._pending, self._visited, self._loading, self._is_for_result
        self._pending = {
            key: new for new in map(Definition._make, table) if not holds(new) for key in new.keys
        }
        self._visited, self._loading, self._is_for_result = set(), set(), for_result
        try:
            while self._pending:
                self.require(next(iter(self._pending)))
        finally:
            self._pending, self._visited, self._loading, self._is_for_result = outer

    def require(self, key: Key) -> None:
        """Load it now, after what it needs: its `__setstate__`, say, may use other globals."""
        if definition := self._pending.get(key):
            self._visited.update(definition.keys)
            for need in definition.needs:
                if need not in self._visited:
                    self.require(need)
            if key in self._pending:
                self._load(definition)

    def find_class(self, token: str) -> type:
        key = CLASSES, token
        if key not in self._loading or token not in by_token:  # else classes refer to each other
            self.require(key)
        found: type = by_token[token]
        return found

    def note_made(self, token: str, made: Any) -> None:
        self._made.add(token)
        self.namespace(CLASSES)[token] = by_token[token] = made
        tokens[made] = token

    def pin(self, names: dict[str, Any], made: Iterable[str]) -> None:
        for namespace, held in self._namespaces.items():
            if held is names:
                self.pinned.update((namespace, name) for name in made)

    def may_set(self, kind: type) -> bool:
        return tokens[kind] in self._made

    def table_of(self, token: str) -> bytes | None:
        """What a class came with, pickled, for a client that lacks the class."""
        if token not in self._tables and (CLASSES, token) in self._held:
            found, keys = {}, [(CLASSES, token)]
            while keys:
                if (definition := self._held.get(keys.pop())) and definition.keys not in found:
                    found[definition.keys] = tuple(self._for_result(definition))
                    keys += definition.needs
            self._tables[token] = pickle.dumps(list(found.values()), 5)
        return self._tables.get(token)

    def _for_result(self, definition: Definition) -> Definition:
        """A result outlives the job's blobs, so it names one only for a large global, which it can do without."""
        data = self._carried.get(definition.keys)
        return definition if data is None else definition._replace(pickled=data[:])

    def _keep_for_results(self, definition: Definition) -> None:
        """The node has a blob only while a call names it, and a later call may return what it did not make."""
        self._carried.pop(definition.keys, None)
        if isinstance(definition.pickled, bytes) or not self.is_a_workers:
            return
        with self.open(definition.pickled) as file:
            data = file.read(_CARRIED_BYTES + 1)
            if len(data) <= _CARRIED_BYTES:
                self._carried[definition.keys] = data
            elif any(namespace == CLASSES for namespace, _ in definition.keys):
                self._carried[definition.keys] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def forget(self) -> None:
        """The user's modules have changed, and anything here may refer to the old ones."""
        for token in self._made:
            by_token.pop(token, None)
        for namespace in self._namespaces.values():
            for name in [name for name in namespace if not name.startswith("__")]:
                del namespace[name]
        for held in (self.pinned, self.generators, self._held, self._made, self._tables, self._carried):
            held.clear()
        self.changes += 1

    def _holds_any_version(self, definition: Definition) -> bool:
        return all(key in self._held for key in definition.keys)

    def _holds(self, definition: Definition) -> bool:
        """A group counts only if it was loaded together, or its members would not share their objects."""
        held = self._held.get(definition.keys[0])
        if held is None:
            return False
        if held.versions == definition.versions and len(held.keys) == 1:
            return True
        versions = dict(zip(held.keys, held.versions, strict=True))
        return all(
            self._held.get(key) is held and versions[key] == version
            for key, version in zip(definition.keys, definition.versions, strict=True)
        )

    def _load(self, definition: Definition) -> None:
        self._loading.update(definition.keys)
        outer, self.found_generators = self.found_generators, []
        try:
            values = self.load(definition.pickled)
            self._keep_for_results(definition)
        except Exception:
            if not self._is_for_result or any(namespace == CLASSES for namespace, _ in definition.keys):
                raise
            # The result's data is whole without this global. Only a method that uses it will fail.
            for key in definition.keys:
                self._pending.pop(key, None)
            return
        finally:
            generators, self.found_generators = self.found_generators, outer
        for key, value in zip(definition.keys, values, strict=True):
            self._pending.pop(key, None)
            if key in self._held and self._is_for_result:
                continue
            self.changes += key in self._held
            self._held[key] = definition
            if key not in self.pinned:
                self.namespace(key[0])[key[1]] = value
                if generators:
                    self.generators[key] = generators
                else:
                    self.generators.pop(key, None)
        self._tables.clear()

    def load(self, pickled: bytes | str, unpickler: type[pickle.Unpickler] = pickle.Unpickler) -> Any:
        """A new value, from its stored bytes or from the blob with this digest."""
        with self.open(pickled) as file:
            is_on_node = self.is_a_workers and isinstance(pickled, str)
            contents = stored.mapped(file) if is_on_node else stored.read(file)
            in_copy = paths.into_copy(contents.pickled, contents.pickle_bytes)
            return contents._replace(pickled=in_copy).load(unpickler)

    def open(self, pickled: bytes | str) -> AbstractContextManager[IO[bytes]]:
        return io.BytesIO(pickled) if isinstance(pickled, bytes) else self._open_blob(pickled)


def new_token() -> str:
    return os.urandom(12).hex()


def define(table: list[tuple[Any, ...]]) -> None:
    current.get().define(table)


def find_global(namespace: str, name: str) -> Any:
    return current.get().namespace(namespace)[name]


def find_class(token: str) -> type:
    return current.get().find_class(token)


def returned_class(token: str, table: bytes) -> type:
    if token not in by_token:
        current.get().define(pickle.loads(table), for_result=True)
    return find_class(token)


def load_shared(pickled: bytes | str) -> Any:
    """What `put` has stored."""
    return current.get().load(pickled)


def copy_file(content: bytes | str, name: str, mode: int) -> file_values.File:
    """A `rota.File` from the client: its bytes, or the digest of that blob."""
    with current.get().open(content) as file:
        return file_values.new_copy(name, mode, iter(functools.partial(file.read, 1 << 20), b""))


def make_function(
    code: types.CodeType, namespace: str, about: dict[str, Any], cells: tuple[types.CellType, ...]
) -> types.FunctionType:
    """`about` has its module's `__name__` and the like."""
    return types.FunctionType(code, described(current.get().namespace(namespace), about), None, None, cells)


def described(names: dict[str, Any], about: dict[str, Any]) -> dict[str, Any]:
    for name, value in (about | {"__builtins__": builtins}).items():
        if names.get(name) is None:
            names[name] = value
    return names


def make_cell() -> types.CellType:
    return types.CellType()


def fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    attributes, contents, submodules = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for index, value in contents.items():
        (function.__closure__ or ())[index].cell_contents = value
    for name in submodules:
        import_module(name)


def make_class(token: str, qualname: str, bases: tuple[type, ...], make: Any, args: tuple[Any, ...]) -> type:
    """Still without attributes, which may refer to it."""
    if (kind := by_token.get(token)) is None:
        with _without_subclass_hooks(bases):
            kind = make(*args)
        kind.__qualname__ = qualname
        current.get().note_made(token, kind)
    made: type = kind
    return made


def fill_class(kind: Any, state: tuple[Any, ...]) -> None:
    fill, attributes, members = state
    if current.get().may_set(kind):
        fill(kind, attributes)
        for name, (member, own) in members.items():  # of an enum, with its aliases
            vars(member).update(own)
            if name not in kind._member_map_:
                setattr(kind, name, member)
                kind._member_map_[name] = member


@contextlib.contextmanager
def _without_subclass_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    """The script's own ran in the submitter, and what they did arrives with the class or its registry."""
    ancestors = {ancestor for base in bases for ancestor in base.__mro__ if ancestor in tokens}
    hooks = {kind: hook for kind in ancestors if (hook := vars(kind).get("__init_subclass__"))}
    for kind in hooks:
        del kind.__init_subclass__
    try:
        yield
    finally:
        for kind, hook in hooks.items():
            kind.__init_subclass__ = hook  # type: ignore[method-assign]


def make_cached(token: str, function: Any, parameters: dict[str, Any], attributes: dict[str, Any]) -> Any:
    """However a call reaches it, a worker has one cache."""
    if (cached := by_token.get(token)) is None:
        cached = functools.lru_cache(**parameters)(function)
        vars(cached).update(attributes)
        current.get().note_made(token, cached)
    return cached


def made_by(recipe: Callable[[], Any]) -> Any:
    """For a global that cannot be pickled, like a connection: each worker makes its own, as the script did."""
    return recipe()


def imported(module: str, path: str) -> Any:
    found: Any = sys.modules.get(module) or import_module(module)
    for name in path.split("."):
        found = getattr(found, name)
    return found
