"""Pickling a value together with the definitions that it can reach, which `inside/definitions.py` loads.

A function that cannot be imported travels as its code, and names the globals that it uses. Each of those, and each
class that cannot be imported, is pickled alone, so that its hash tells a worker whether it holds that version.
Those that share an object are then pickled again as a group, so that they still share it.
"""

import dis
import enum
import functools
import hashlib
import marshal
import math
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle

from rota.client import main_script, own_modules
from rota.inside import definitions, generators, objects
from rota.inside.definitions import CLASSES, Key
from rota.model.tasks import Blob, Value

SCALARS = frozenset({type(None), bool, int, float, complex})
_CHANGES = "<changes>"  # in place of a namespace, for what the script has changed in modules
_MOST_OPTIONAL_BYTES = 1 << 20
_USES_KEPT, _GROUPINGS_KEPT = 1_024, 16
_ABOUT_MODULE = "__name__", "__package__", "__file__"
_OF_FUNCTION = "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__"
_NEVER_SHARED = (
    *(str, bytes, tuple, frozenset, range, complex, type, enum.Enum),
    *(types.CodeType, types.ModuleType, types.MappingProxyType, types.BuiltinFunctionType),
)

# How many Executors have sent each generator in a state, so that the next one's calls draw differently.
_uses: dict[tuple[int, bytes], tuple[int, Any]] = {}


class TooLargeError(Exception):
    pass


class Parts(list[bytes]):
    """A pickle as it was written. A large `bytes` in it is the caller's own object, and was never copied."""

    size_bytes = 0
    most_bytes: float = math.inf
    blobs: tuple[str, ...] = ()  # those that its definitions are in

    def write(self, data: Any) -> None:
        self.size_bytes += memoryview(data).nbytes
        if self.size_bytes > self.most_bytes:
            raise TooLargeError
        # Anything else is memory that the caller may change before it is sent.
        self.append(data if type(data) is bytes else memoryview(data).tobytes("A"))

    @functools.cached_property
    def digest(self) -> str:
        hashed = hashlib.sha256()
        for part in self:
            hashed.update(part)
        return hashed.hexdigest()


class _Call:
    """Is pickled as a call of the function."""

    def __init__(self, *reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Any:
        return self._reduced


class _Need(NamedTuple):
    value: Any
    is_optional: bool = False  # it is left out if it is large or cannot be pickled


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes one pickle, and notes in `needs` the definitions that it leaves out."""

    def __init__(self, bundler: "Bundler", own: tuple[Key, ...] = (), most_bytes: float = math.inf) -> None:
        """`own` are the definitions that it is to write, if any."""
        self.parts = Parts()
        self.parts.most_bytes = most_bytes
        super().__init__(self.parts, protocol=5)
        self.needs: dict[Key, _Need] = {}
        self._bundler, self._own = bundler, own
        self._not_shared: set[int] = set()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            return self._reduce_function(value)
        if issubclass(kind, type):
            return self._reduce_class(value)
        if kind is types.CodeType:  # cloudpickle may drop the file's name, which tracebacks need
            return marshal.loads, (_marshalled(value, value.co_filename),)
        if kind is types.CellType:  # its functions fill it, since what it holds may refer to them
            return definitions.make_cell, ()
        if (reduced := objects.reduce(value)) is not NotImplemented:
            self._not_shared.add(id(value))
            return reduced
        if not self._own:
            return NotImplemented
        if issubclass(kind, self._bundler.generator_kinds) and generators.has_state(value):
            return generators.follow, (_Call(*value.__reduce_ex__(5)), self._bundler.seed_of(value))
        return objects.reduce_global(value)

    def shareable(self) -> Iterator[int]:
        """The ids of the objects in it that a call could change."""
        never = (*_NEVER_SHARED, getattr(sys.modules.get("numpy"), "dtype", type))
        for key, (_, value) in self.memo.copy().items():
            if not issubclass(type(value), never) and key not in self._not_shared:
                yield key

    def _reduce_function(self, function: types.FunctionType) -> Any:
        if _travels_as_name(function):
            self._not_shared.add(id(function))
            return NotImplemented
        names, code = function.__globals__, function.__code__
        namespace = _namespace_of(names)
        if objects.is_of_script(function):
            self.needs["__main__", function.__name__] = _Need(function)  # plain pickle looks for it there
            if not self._own:
                return definitions.find_global, ("__main__", function.__name__)
        used, mentioned, reads_any_global = names_in(code)
        if namespace == "__main__" and reads_any_global:
            for name in names.keys() - {"In", "Out"}:  # a notebook's history
                if not name.startswith("_"):
                    self.needs.setdefault((namespace, name), _Need(names[name], is_optional=True))
        self.needs |= {(namespace, name): _Need(names[name]) for name in used if name in names}
        self._bundler.lists_subclasses |= "__subclasses__" in mentioned
        contents = _contents(function)
        held = [*contents.values(), *(names[name] for name in used if name in names)]
        submodules = [
            name for value in held if type(value) is types.ModuleType for name in _below(value, code)
        ]
        if not self._own:
            contents = {index: self._follow(value) for index, value in contents.items()}
        attributes = {name: getattr(function, name) for name in _OF_FUNCTION}
        attributes |= {"__annotations__": dict(function.__annotations__), "__dict__": dict(vars(function))}
        about = {name: names[name] for name in _ABOUT_MODULE if name in names}
        made = code, namespace, about, function.__closure__ or ()
        state = attributes, contents, submodules
        return definitions.make_function, made, state, None, None, definitions.fill_function

    def _follow(self, value: Any) -> Any:
        """To its function, a generator in a closure is as good as a global."""
        if issubclass(type(value), generators.kinds()) and generators.has_state(value):
            return _Call(generators.follow, (value, self._bundler.seed_of(value)))
        return value

    def _reduce_class(self, kind: type) -> Any:
        if not (token := definitions.tokens.get(kind)):
            reduced = super().reducer_override(kind)
            if reduced is NotImplemented or len(reduced) == 2:  # by its name, or a type without one
                return reduced
            token = definitions.tokens.setdefault(kind, definitions.new_token())
            definitions.by_token[token] = kind
        if objects.is_of_script(kind):
            self.needs["__main__", kind.__name__] = _Need(kind)
        if (CLASSES, token) not in self._own:
            self.needs[CLASSES, token] = _Need(kind)
            return definitions.find_class, (token,)
        make, args, attributes, _, _, fill = super().reducer_override(kind)
        members = {}
        if issubclass(kind, enum.Enum):
            for name, member in kind.__members__.items():
                members[name] = member, {k: v for k, v in vars(member).items() if not k.startswith("_")}
                attributes[0].pop(name, None)
        elif "__slots__" in vars(kind) and not issubclass(kind, tuple):
            # Or its instances would have a `__dict__`, and not load at home.
            args[3]["__slots__"] = vars(kind)["__slots__"]
        untracked = *args[:-2], None, args[-1]  # or cloudpickle would bring back a class that a worker forgot
        made = token, kind.__qualname__, kind.__bases__, make, untracked
        return definitions.make_class, made, (fill, attributes, members), None, None, definitions.fill_class


class Bundler:
    """`share` gives a large pickle as a blob where that pays."""

    def __init__(self, share: Callable[[Parts, bool], Value] = lambda parts, reused: b"".join(parts)) -> None:
        self.generator_kinds: tuple[type, ...] = ()
        self.lists_subclasses = False
        self._share = share
        self._seeds: dict[tuple[int, bytes], bytes] = {}
        self._groups: dict[object, list[list[Key]]] = {}
        self._own_modules: tuple[int, dict[str, types.ModuleType]] = 0, {}

    def dumps(
        self, value: object, most_bytes: float = math.inf, *, with_changes: bool = False, reused: bool = False
    ) -> Parts:
        """`with_changes` adds what the script has changed in modules. `reused` says that many calls will use it."""
        pickler = _Pickler(self, most_bytes=most_bytes)
        pickler.dump(value)
        parts, needs = pickler.parts, (_changes() if with_changes else {}) | pickler.needs
        if not needs:
            return parts
        table = self._table(needs, reused)
        parts.blobs = tuple(sorted({pickled for _, _, pickled, _ in table if isinstance(pickled, str)}))
        # The table goes first in the same pickle. It is written without a memo, which the rest counts from zero.
        first = pickle.Pickler(written := Parts(), 3)
        first.fast = True
        first.dump(_Call(definitions.define, (table,)))
        parts.insert(0, b"".join(written).removesuffix(pickle.STOP) + pickle.POP)
        parts.size_bytes += len(parts[0])
        return parts

    def seed_of(self, generator: Any) -> bytes:
        key = id(generator), generators.state_of(generator)
        if key not in self._seeds:
            if len(_uses) >= _USES_KEPT:
                del _uses[next(iter(_uses))]
            earlier, _ = _uses.get(key, (0, None))
            _uses[key] = earlier + 1, generator  # kept, so that no other takes its id
            self._seeds[key] = generators.digest(key[1], earlier)
        return self._seeds[key]

    def _table(self, needs: dict[Key, _Need], reused: bool) -> list[tuple[Any, ...]]:
        self.generator_kinds = generators.kinds()
        pickled = self._pickle_each(needs)
        table = []
        for keys in self._grouped(pickled):
            versions = tuple(bytes.fromhex(pickled[key][1].parts.digest[:24]) for key in keys)
            pickler = pickled[keys[0]][1]
            if len(keys) > 1:
                pickler = _Pickler(self, tuple(keys))
                pickler.dump(tuple(pickled[key][0] for key in keys))
            value = self._share(pickler.parts, reused)
            needed = tuple(key for key in pickler.needs if key in pickled and key not in keys)
            table.append((tuple(keys), versions, value.digest if isinstance(value, Blob) else value, needed))
        return table

    def _pickle_each(self, needs: dict[Key, _Need]) -> dict[Key, tuple[Any, _Pickler]]:
        """All that is reachable, each with the value or whatever stands in for it."""
        pickled: dict[Key, tuple[Any, _Pickler]] = {}
        waiting, left_out = list(needs.items()), set()
        for key, need in waiting:
            if key in pickled or (need.is_optional and key in left_out):
                continue
            try:
                pickled[key] = self._pickle_one(key, need)
            except Exception as error:
                if not need.is_optional:
                    error.add_note(f"The call needs it for {_described(key, need.value)}.")
                    raise
                left_out.add(key)
                continue
            further = pickled[key][1].needs
            if key[0] == CLASSES and self.lists_subclasses:
                further |= {("__main__", c.__name__): _Need(c) for c in _subclasses_in_main(need.value)}
            waiting += ((k, _Need(n.value, n.is_optional or need.is_optional)) for k, n in further.items())
        return pickled

    def _pickle_one(self, key: Key, need: _Need) -> tuple[Any, _Pickler]:
        def attempt(value: Any) -> tuple[Any, _Pickler]:
            is_limited = need.is_optional and key[0] != _CHANGES
            pickler = _Pickler(self, (key,), _MOST_OPTIONAL_BYTES if is_limited else math.inf)
            pickler.dump((value,))
            return value, pickler

        value, home = need.value, self._module_with(key, need.value)
        if home and (isinstance(value, self.generator_kinds) or type(value).__module__ == "_thread"):
            return attempt(_Call(definitions.imported, (home, key[1])))
        try:
            is_shared = home and objects.can_overwrite(value)
            return attempt(_Call(objects.share, (home, key[1], value)) if is_shared else value)
        except Exception:
            if need.is_optional or not (stand_in := _made_again(key, value, home)):
                raise
        return attempt(stand_in)

    def _module_with(self, key: Key, value: Any) -> str | None:
        """The user's module from which a changeable global was imported."""
        if type(value) in SCALARS or isinstance(value, (*_NEVER_SHARED, types.FunctionType)):
            return None
        if self._own_modules[0] != len(sys.modules):
            self._own_modules = len(sys.modules), own_modules.imported()
        modules = self._own_modules[1].items()
        return next((n for n, m in modules if n != key[0] and vars(m).get(key[1]) is value), None)

    def _grouped(self, pickled: dict[Key, tuple[Any, _Pickler]]) -> list[list[Key]]:
        state = tuple((key, id(value), pickler.parts.digest) for key, (value, pickler) in pickled.items())
        if known := self._groups.get(state):  # the search takes longer than the pickling
            return known
        groups = {key: [key] for key in pickled}
        holders: dict[int, Key] = {}
        for key, (_, pickler) in pickled.items():
            for other in {holders.setdefault(shared, key) for shared in pickler.shareable()}:
                if groups[other] is not groups[key]:
                    joined = groups[other] + groups[key]
                    groups |= dict.fromkeys(joined, joined)
        found = list({id(group): sorted(group) for group in groups.values()}.values())
        if len(self._groups) >= _GROUPINGS_KEPT:
            self._groups.clear()
        self._groups[state] = found
        return found


def _made_again(key: Key, value: Any, home: str | None) -> _Call | None:
    """For a global that cannot be pickled. Not for what is there to share, of which each worker would get its own."""
    namespace, name = key
    library = type(value).__module__
    if library.startswith(("rota.", "multiprocessing.")) and not type(value).__name__.endswith("Lock"):
        return None
    if home or (namespace != "__main__" and namespace in sys.modules):
        return _Call(definitions.imported, (home or namespace, name))
    if namespace == "__main__" and (expression := main_script.current().expression_of(name)):
        return _Call(definitions.made_by, (expression,))
    return None


def changed_values() -> Iterator[tuple[main_script.Change, list[Any]]]:
    for change in main_script.current().changes:
        try:
            yield change, [objects.follow(sys.modules[change.module], path) for path, _ in change.targets]
        except (LookupError, AttributeError, TypeError):  # that statement has not run
            continue


def _changes() -> dict[Key, _Need]:
    needs = {}
    for change, values in changed_values():
        targets = [(*target, value) for target, value in zip(change.targets, values, strict=True)]
        call = _Call(objects.change_module, (change.module, change.first, targets))
        needs[_CHANGES, f"{change.module}{change.targets}"] = _Need(call, is_optional=True)
    if names := main_script.current().imports:
        needs[_CHANGES, "imports"] = _Need(_Call(objects.import_all, (names,)))
    return needs


def _described(key: Key, value: Any) -> str:
    return f"the class {value.__qualname__}" if key[0] == CLASSES else f"the global {key[1]!r}"


def _subclasses_in_main(kind: type) -> list[type]:
    subclasses: list[type] = type.__subclasses__(kind)
    return [below for below in subclasses if objects.is_of_script(below)]


def _travels_as_name(function: types.FunctionType) -> bool:
    by_value = cloudpickle.list_registry_pickle_by_value()
    if by_value and any(f"{function.__module__}.".startswith(f"{name}.") for name in by_value):
        return False
    return objects.is_importable(function)


def _namespace_of(names: dict[str, Any]) -> str:
    name = str(names.get("__name__"))
    return name if getattr(sys.modules.get(name), "__dict__", None) is names else f"{name}@{id(names)}"


def _contents(function: types.FunctionType) -> dict[int, Any]:
    contents = {}
    for index, cell in enumerate(function.__closure__ or ()):
        try:
            contents[index] = cell.cell_contents
        except ValueError:  # a variable that is not yet assigned
            continue
    return contents


def _below(package: types.ModuleType, code: types.CodeType) -> list[str]:
    """The submodules that the code may reach through a package, like `xml.etree`, which need their own import."""
    found = [package.__name__]
    for parent in found:
        found += (name for word in names_in(code).mentioned if (name := f"{parent}.{word}") in sys.modules)
    return found[1:]


class Names(NamedTuple):
    """In some code, and the code within it."""

    globals: tuple[str, ...]
    mentioned: tuple[str, ...]  # attributes too
    reads_any_global: bool  # by a name that it computes


@functools.lru_cache(maxsize=1_024)
def names_in(code: types.CodeType) -> Names:
    steps = dis.get_instructions(code)
    used = [step.argval for step in steps if step.opname.endswith(("_GLOBAL", "_GLOBALS", "LOAD_NAME"))]
    mentioned = list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            used += names_in(inner).globals
            mentioned += names_in(inner).mentioned
    reads_any = "globals" in used or "eval" in used or ("modules" in mentioned and "__name__" in used)
    return Names(tuple(dict.fromkeys(used)), tuple(dict.fromkeys(mentioned)), reads_any)


@functools.lru_cache(maxsize=1_024)
def _marshalled(code: types.CodeType, file_name: str) -> bytes:
    """Kept, because marshal's bytes vary from call to call. Code from two files may compare equal."""
    return marshal.dumps(code)
