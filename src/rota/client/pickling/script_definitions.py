"""Pickling a value together with the definitions that it can reach, which `inside/definitions.py` loads.

A function that cannot be imported only names the globals that it uses (`by_value.py`). Each of those, and each
class that cannot be imported, is pickled alone, so that its hash tells a worker whether it holds that version.
Those that share an object are then pickled again as a group, so that they still share it.
"""

import io
import math
import operator
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cloudpickle

from rota.client.pickling import main_script, own_modules, rebuilt_globals
from rota.client.pickling.by_value import (
    NEVER_SHARED,
    Call,
    Carry,
    Need,
    Parts,
    Pickler,
    carry_nothing,
    names_in,
)
from rota.inside import definitions, generators, objects
from rota.inside.definitions import CLASSES, Key
from rota.model.jobs.tasks import Blob, Value

SCALARS = frozenset({type(None), bool, int, float, complex})
_CHANGES = "<changes>"  # in place of a namespace, for what the script has changed in modules
_MOST_OPTIONAL_BYTES = 1 << 20
_USES_KEPT = 1_024
_GROUPINGS_KEPT = 16
# How many Executors have sent each generator in a state, so that the next one's calls draw differently.
_uses: dict[tuple[int, bytes], tuple[int, Any]] = {}


class _Seeds:
    """Of the generators that one Executor has sent."""

    def __init__(self) -> None:
        self._seeds: dict[tuple[int, bytes], bytes] = {}

    def of(self, generator: Any) -> bytes:
        key = id(generator), generators.state_of(generator)
        if key not in self._seeds:
            if len(_uses) >= _USES_KEPT:
                del _uses[next(iter(_uses))]
            earlier, _ = _uses.get(key, (0, None))
            _uses[key] = earlier + 1, generator  # kept, so that no other takes its id
            self._seeds[key] = generators.digest(key[1], earlier)
        return self._seeds[key]


class ScriptPickler:
    """`share` gives a large pickle as a blob where that pays."""

    def __init__(
        self,
        share: Callable[[Parts, bool], Value] = lambda parts, reused: b"".join(parts),
        carry: Carry = carry_nothing,
        make_pickler: Callable[..., Pickler] = Pickler,
        seed_of: Callable[[Any], bytes] | None = None,
    ) -> None:
        self.class_blobs: set[str] = set()  # those that the methods of a class can reach
        self._lists_subclasses = False  # once any code has
        self._share = share
        self._new_pickler = partial(make_pickler, seed_of or _Seeds().of, carry)
        self._fixed: dict[Key, tuple[list[Any], tuple[Any, Pickler]]] = {}
        self._groups: dict[object, list[list[Key]]] = {}
        self._own_modules: tuple[int, dict[str, types.ModuleType]] = 0, {}

    def dumps(
        self, value: object, most_bytes: float = math.inf, *, with_changes: bool = False, reused: bool = False
    ) -> Parts:
        """`with_changes` adds what the script has changed in modules. `reused` says that many calls will use it."""
        if type(value) is types.FunctionType and objects.is_of_script(value):  # the usual case, in short
            key = "__main__", value.__name__
            parts = Parts()
            parts.write(pickle.dumps(Call(definitions.find_global, key), 5))
            needs = {key: Need(value)}
            blobs = set[str]()
        else:
            pickler = self._new_pickler(most_bytes=most_bytes)
            pickler.dump(value)
            parts = pickler.parts
            needs = pickler.needs
            blobs = pickler.blobs
            self._lists_subclasses |= pickler.lists_subclasses
        if with_changes:
            needs = _changes() | needs
        table = self._table(needs, reused, blobs) if needs else None
        parts.blobs = tuple(sorted(blobs))
        if table is None:
            return parts.finish()
        # The table goes first in the same pickle. It is written without a memo, which the rest counts from zero.
        written = io.BytesIO()
        first = pickle.Pickler(written, 3)
        first.fast = True
        first.dump(Call(definitions.define, (table,)))
        parts.insert(0, written.getvalue().removesuffix(pickle.STOP) + pickle.POP)
        parts.size_bytes += len(parts[0])
        return parts.finish()

    def without_definitions(self, value: object) -> Parts:
        """For a value that will be loaded inside a call, whose table is to have its `needs`."""
        pickler = self._new_pickler()
        pickler.dump(value)
        pickler.parts.blobs = tuple(sorted(pickler.blobs))
        pickler.parts.needs = pickler.needs
        return pickler.parts.finish()

    def apart(self, value: object, *, with_changes: bool) -> tuple[Parts, dict[Key, Parts]]:
        """The value, and each definition that it can reach."""
        own = self.without_definitions(value)
        self._lists_subclasses = True  # too many do no harm here
        reached = self._pickle_each((_changes() if with_changes else {}) | dict(own.needs))
        return own, {key: pickler.parts for key, (_, pickler) in reached.items()}

    def _table(self, needs: dict[Key, Need], reused: bool, blobs: set[str]) -> list[tuple[Any, ...]]:
        """Adds the blobs that it names to `blobs`."""
        pickled = self._pickle_each(needs)
        of_classes = _reachable_from_classes(pickled)
        table = []
        for keys in self._grouped(pickled):
            versions = tuple(bytes.fromhex(pickled[key][1].parts.fingerprint[:24]) for key in keys)
            pickler = pickled[keys[0]][1]
            if len(keys) > 1:
                pickler = self._new_pickler(tuple(keys))
                pickler.dump(tuple(pickled[key][0] for key in keys))
                pickler.parts.finish()
            value = self._share(pickler.parts, reused)
            blobs |= pickler.blobs
            if isinstance(value, Blob):
                blobs.add(value.digest)
            if not of_classes.isdisjoint(keys):
                self.class_blobs |= pickler.blobs
                if isinstance(value, Blob) and all(namespace != CLASSES for namespace, _ in keys):
                    self.class_blobs.add(value.digest)  # a class itself is in the result
            needed = tuple(key for key in pickler.needs if key in pickled and key not in keys)
            table.append((tuple(keys), versions, value.digest if isinstance(value, Blob) else value, needed))
        return table

    def _pickle_each(self, needs: dict[Key, Need]) -> dict[Key, tuple[Any, Pickler]]:
        """All that is reachable, each with the value or whatever stands in for it."""
        pickled: dict[Key, tuple[Any, Pickler]] = {}
        waiting = list(needs.items())
        left_out = set()
        for key, need in waiting:
            if key in pickled or (need.is_optional and key in left_out):
                continue
            try:
                pickled[key] = self._pickle_or_reuse(key, need)
            except Exception as error:
                if not need.is_optional:
                    error.add_note(
                        f"The call needs it for {_described(key, need.value)}; a `setup` could make that."
                    )
                    raise
                left_out.add(key)
                continue
            further = pickled[key][1].needs
            self._lists_subclasses |= pickled[key][1].lists_subclasses
            if key[0] == CLASSES and self._lists_subclasses:
                further = further | {
                    ("__main__", c.__name__): Need(c) for c in _subclasses_in_main(need.value)
                }
            waiting += ((k, Need(n.value, n.is_optional or need.is_optional)) for k, n in further.items())
        return pickled

    def _pickle_or_reuse(self, key: Key, need: Need) -> tuple[Any, Pickler]:
        """Most definitions are plain functions, modules and numbers, which are the same at each submit."""
        parts = _fixed_parts(need.value)
        if parts is None:
            return self._pickle_one(key, need)
        known = self._fixed.get(key)
        if not (known and len(known[0]) == len(parts) and all(map(operator.is_, known[0], parts))):
            known = self._fixed[key] = parts, self._pickle_one(key, need)
        return known[1]

    def _pickle_one(self, key: Key, need: Need) -> tuple[Any, Pickler]:
        def attempt(value: Any) -> tuple[Any, Pickler]:
            is_limited = need.is_optional and key[0] != _CHANGES
            pickler = self._new_pickler((key,), _MOST_OPTIONAL_BYTES if is_limited else math.inf)
            pickler.dump((value,))
            pickler.parts.finish()
            return value, pickler

        value = need.value
        home = self._module_with(key, need.value)
        if home and (isinstance(value, generators.kinds()) or type(value).__module__ == "_thread"):
            return attempt(Call(definitions.imported, (home, key[1])))
        try:
            is_shared = home and objects.can_overwrite(value)
            return attempt(Call(objects.share, (home, key[1], value)) if is_shared else value)
        except Exception:
            if need.is_optional or not (stand_in := _made_again(key, value, home)):
                raise
        return attempt(stand_in)

    def _module_with(self, key: Key, value: Any) -> str | None:
        """The user's module from which a changeable global was imported."""
        if type(value) in SCALARS or isinstance(value, (*NEVER_SHARED, types.FunctionType)):
            return None
        if self._own_modules[0] != len(sys.modules):
            self._own_modules = len(sys.modules), own_modules.imported()
        modules = self._own_modules[1].items()
        return next((n for n, m in modules if n != key[0] and vars(m).get(key[1]) is value), None)

    def _grouped(self, pickled: dict[Key, tuple[Any, Pickler]]) -> list[list[Key]]:
        state = tuple(
            (key, id(value), pickler.parts.fingerprint) for key, (value, pickler) in pickled.items()
        )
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


def _reachable_from_classes(pickled: dict[Key, tuple[Any, Pickler]]) -> set[Key]:
    found = set()
    waiting = [key for key in pickled if key[0] == CLASSES]
    while waiting:
        key = waiting.pop()
        if key in pickled and key not in found:
            found.add(key)
            waiting += pickled[key][1].needs
    return found


def _fixed_parts(value: Any) -> list[Any] | None:
    """The objects that its own pickle and its needs depend on, if none of them can change that in place."""
    if type(value) in SCALARS or type(value) in (str, bytes):
        return [value]
    if cloudpickle.list_registry_pickle_by_value():
        return None
    if type(value) is types.ModuleType:
        return [value] if value.__name__ in sys.modules else None
    if type(value) is not types.FunctionType or value.__closure__ or value.__kwdefaults__ or vars(value):
        return None
    names = value.__globals__
    uses = names_in(value.__code__)
    if uses.reads_any_global or not SCALARS.issuperset(map(type, value.__defaults__ or ())):
        return None
    return [value, value.__code__, value.__defaults__, *(names.get(name, names) for name in uses.globals)]


def _made_again(key: Key, value: Any, home: str | None) -> Call | None:
    """For a global that cannot be pickled. Not for what is there to share, of which each worker would get its own."""
    namespace, name = key
    library = type(value).__module__
    if library.startswith(("rota.", "multiprocessing.")) and not type(value).__name__.endswith("Lock"):
        return None
    if home or (namespace != "__main__" and namespace in sys.modules):
        return Call(definitions.imported, (home or namespace, name))
    if namespace == "__main__" and (maker := rebuilt_globals.maker_of(name)):
        return Call(definitions.made_by, (maker,))
    return None


def changed_values() -> Iterator[tuple[main_script.Change, list[Any]]]:
    for change in main_script.current().changes:
        try:
            yield change, [objects.follow(sys.modules[change.module], path) for path, _ in change.targets]
        except (LookupError, AttributeError, TypeError):  # that statement has not run
            continue


def _changes() -> dict[Key, Need]:
    needs = {}
    for change, values in changed_values():
        targets = [(*target, value) for target, value in zip(change.targets, values, strict=True)]
        call = Call(objects.change_module, (change.module, change.first, targets))
        needs[_CHANGES, f"{change.module}{change.targets}"] = Need(call, is_optional=True)
    if names := main_script.current().imports:
        needs[_CHANGES, "imports"] = Need(Call(objects.import_all, (names,)))
    return needs


def _described(key: Key, value: Any) -> str:
    return f"the class {value.__qualname__}" if key[0] == CLASSES else f"the global {key[1]!r}"


def _subclasses_in_main(kind: type) -> list[type]:
    subclasses: list[type] = type.__subclasses__(kind)
    return [below for below in subclasses if objects.is_of_script(below)]
