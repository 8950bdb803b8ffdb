"""Writing one pickle, in which a function that cannot be imported is its code and only names its globals."""

import concurrent.futures
import dis
import enum
import functools
import hashlib
import itertools
import marshal
import math
import pickle
import re
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle

from rota.client.executor.futures import Future
from rota.errors import UsageError
from rota.inside import arrays, definitions, generators, objects, stored
from rota.inside.definitions import CLASSES, Key
from rota.inside.file_values import File

_ABOUT_MODULE = "__name__", "__package__", "__file__"
_OF_FUNCTION = "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__"
NEVER_SHARED = (
    *(str, bytes, tuple, frozenset, range, complex, type, enum.Enum),
    *(types.CodeType, types.ModuleType, types.MappingProxyType, types.BuiltinFunctionType),
)


_namesakes = defaultdict[bytes, Iterator[int]](itertools.count)  # numbers classes that look alike


class TooLargeError(Exception):
    pass


class Need(NamedTuple):
    value: Any
    is_optional: bool = False  # it is left out if it is large or cannot be pickled


class Parts(list[bytes]):
    """A stored value as it was written. A large `bytes` in it is the caller's own object, and was never copied.

    Nor was a large array, which the caller may change. So whatever is to outlast the submit must be `copied`.
    """

    size_bytes = 0
    most_bytes: float = math.inf
    blobs: tuple[str, ...] = ()  # those that it names
    needs: Mapping[Key, Need] = {}  # the definitions that it names, if it has no table of them
    buffers: Sequence[memoryview] = ()
    _digest = ""
    _fingerprint = ""

    def write(self, data: Any) -> None:
        self._count(memoryview(data).nbytes)
        # Anything else is memory that the caller may change before it is sent.
        self.append(data if type(data) is bytes else memoryview(data).tobytes("A"))

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        memory = buffer.raw()
        if len(memory) < arrays.LARGE_BYTES:
            return True
        self._count(len(memory))
        if not isinstance(self.buffers, list):
            self.buffers = []
        self.buffers.append(memory)
        return False

    def finish(self) -> "Parts":
        """Once the pickle is whole, the buffers follow it."""
        if self.buffers:
            self[:] = stored.lay_out(self, self.buffers)
            self.size_bytes = sum(map(len, self))
        return self

    def copied(self) -> "Parts":
        if not self.buffers:
            return self
        copy = Parts(map(bytes, self))
        copy.size_bytes = self.size_bytes
        copy._fingerprint = _hashed(_quick_hash(), copy)
        return copy

    @property
    def digest(self) -> str:
        if not self._digest:
            self._digest = _hashed(hashlib.sha256(), self)
        return self._digest

    @property
    def fingerprint(self) -> str:
        """It tells whether arrays have changed in a tenth of the time that their digest takes."""
        if not self._fingerprint:
            self._fingerprint = _hashed(_quick_hash(), self) if self.buffers else self.digest
        return self._fingerprint

    def _count(self, size_bytes: int) -> None:
        self.size_bytes += size_bytes
        if self.size_bytes > self.most_bytes:
            raise TooLargeError


def _quick_hash() -> Any:
    try:
        from xxhash import xxh3_128
    except ImportError:  # on a node that has only the agent's libraries
        return hashlib.sha256()
    return xxh3_128()


def _hashed(hashed: Any, parts: Parts) -> str:
    for part in parts:
        hashed.update(part)
    return str(hashed.hexdigest())


class Carried(NamedTuple):
    """What stands in a pickle for a value that is stored apart from it."""

    reduced: Any
    blobs: tuple[str, ...]
    needs: Mapping[Key, Need]


Carry = Callable[[object], Carried | None]


def carry_nothing(value: object) -> None:
    if issubclass(type(value), File):
        raise UsageError(f"{value!r} can go only into a call", "a setup gets its files with files=")


class Call:
    """Is pickled as a call of the function."""

    def __init__(self, *reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Any:
        return self._reduced


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes one pickle, and notes in `needs` the definitions that it leaves out."""

    def __init__(
        self,
        seed_of: Callable[[Any], bytes],
        carry: Carry,
        own: tuple[Key, ...] = (),
        most_bytes: float = math.inf,
    ) -> None:
        """`own` are the definitions that it is to write, if any."""
        self.parts = Parts()
        self.parts.most_bytes = most_bytes
        super().__init__(self.parts, 5, self.parts.is_in_band)
        self.needs: dict[Key, Need] = {}
        self.blobs: set[str] = set()
        self.lists_subclasses = False
        self._carry = carry
        self._seed_of = seed_of
        self._own = own
        self._generators = generators.kinds() if own else ()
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
        if arrays.is_large(value):
            if value.nbytes > self.parts.most_bytes:  # before a strided one is copied
                raise TooLargeError
            return arrays.reduce(value)
        if carried := self._carry(value):
            self.blobs.update(carried.blobs)
            self.needs |= carried.needs
            return carried.reduced
        if isinstance(value, concurrent.futures.Future):
            self._check_future(value)
        if (reduced := objects.reduce(value)) is not NotImplemented:
            self._not_shared.add(id(value))
            return reduced
        if not self._own:
            return NotImplemented
        if issubclass(kind, self._generators) and generators.has_state(value):
            return generators.follow, (Call(*value.__reduce_ex__(5)), self._seed_of(value))
        return objects.reduce_global(value)

    def _check_future(self, future: concurrent.futures.Future[Any]) -> None:
        if self._own:  # a global, which a worker keeps from call to call
            raise TypeError("a future can reach a call only as an argument, which is then its result")
        if not isinstance(future, Future):
            raise TypeError(
                "this future is not of a rota Executor, so it cannot be an argument; pass its `result()`"
            )

    def shareable(self) -> Iterator[int]:
        """The ids of the objects in it that a call could change."""
        never = (*NEVER_SHARED, getattr(sys.modules.get("numpy"), "dtype", type))
        for key, (_, value) in self.memo.copy().items():
            if not issubclass(type(value), never) and key not in self._not_shared:
                yield key

    def _reduce_function(self, function: types.FunctionType) -> Any:
        if _travels_as_name(function):
            self._not_shared.add(id(function))
            return NotImplemented
        names = function.__globals__
        code = function.__code__
        namespace = _namespace_of(names)
        if objects.is_of_script(function):
            self.needs["__main__", function.__name__] = Need(function)  # plain pickle looks for it there
            if not self._own:
                return definitions.find_global, ("__main__", function.__name__)
        used, mentioned, reads_any_global = names_in(code)
        if namespace == "__main__" and reads_any_global:
            for name in names.keys() - {"In", "Out"}:  # a notebook's history
                if not name.startswith("_"):
                    self.needs.setdefault((namespace, name), Need(names[name], is_optional=True))
        self.needs |= {(namespace, name): Need(names[name]) for name in used if name in names}
        self.lists_subclasses |= "__subclasses__" in mentioned
        contents = _contents(function)
        held = [*contents.values(), *(names[name] for name in used if name in names)]
        submodules = [
            name for value in held if type(value) is types.ModuleType for name in _below(value, code)
        ]
        if not self._own:
            contents = {index: self._follow(value) for index, value in contents.items()}
        attributes = {name: getattr(function, name) for name in _OF_FUNCTION}
        attributes |= {"__annotations__": _annotations(function), "__dict__": dict(vars(function))}
        about = {name: names[name] for name in _ABOUT_MODULE if name in names}
        made = code, namespace, about, function.__closure__ or ()
        state = attributes, contents, submodules
        return definitions.make_function, made, state, None, None, definitions.fill_function

    def _follow(self, value: Any) -> Any:
        """To its function, a generator in a closure is as good as a global."""
        if issubclass(type(value), generators.kinds()) and generators.has_state(value):
            return Call(generators.follow, (value, self._seed_of(value)))
        return value

    def _need_annotated(self, kind: type) -> None:
        """What `typing.get_type_hints` looks up for annotations that are text."""
        names = vars(sys.modules["__main__"]) if kind.__module__ == "__main__" else {}
        hints = vars(kind).get("__annotations__")  # in `type` and its subclasses, a descriptor
        texts = [hint for hint in hints.values() if isinstance(hint, str)] if isinstance(hints, dict) else []
        for word in re.findall(r"\w+", " ".join(texts)):
            value = names.get(word)
            if isinstance(value, type | types.ModuleType) or type(value).__module__ in ("typing", "types"):
                self.needs.setdefault(("__main__", word), Need(value, is_optional=True))

    def _reduce_class(self, kind: type) -> Any:
        if not (token := definitions.tokens.get(kind)):
            reduced = super().reducer_override(kind)
            if reduced is NotImplemented or len(reduced) == 2:  # by its name, or a type without one
                return reduced
            token = definitions.tokens.setdefault(kind, _token_for(kind))
            definitions.by_token[token] = kind
        if objects.is_of_script(kind):
            self.needs["__main__", kind.__name__] = Need(kind)
        if (CLASSES, token) not in self._own:
            self.needs[CLASSES, token] = Need(kind)
            return definitions.find_class, (token,)
        self._need_annotated(kind)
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


def _token_for(kind: type) -> str:
    """The same when the program runs again, so that a result from the cache is of the class that it then has."""
    members = sorted(
        (str(name), value.__code__.co_code if type(value) is types.FunctionType else b"")
        for name, value in vars(kind).items()
        if name != "__slotnames__"  # which pickling an instance adds
    )
    main_file = getattr(sys.modules.get("__main__"), "__file__", None)
    shape = generators.digest(main_file, kind.__module__, kind.__qualname__, members)
    while (token := generators.digest(shape, next(_namesakes[shape])).hex()) in definitions.by_token:
        continue
    return token


def _travels_as_name(function: types.FunctionType) -> bool:
    by_value = cloudpickle.list_registry_pickle_by_value()
    if by_value and any(f"{function.__module__}.".startswith(f"{name}.") for name in by_value):
        return False
    return objects.is_importable(function)


def _namespace_of(names: dict[str, Any]) -> str:
    name = str(names.get("__name__"))
    return name if getattr(sys.modules.get(name), "__dict__", None) is names else f"{name}@{id(names)}"


def _annotations(function: types.FunctionType) -> dict[str, Any]:
    try:
        return dict(function.__annotations__)
    except (
        NameError
    ):  # from Python 3.14 they are evaluated only now, and may name what only a type checker imports
        return {}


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
