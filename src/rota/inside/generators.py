"""Random generators that calls reach without being given them.

Copies of one generator would give every worker the same draws. So before each call, each is seeded from the state
that it had in the submitter and from the call's number. The draws then differ between calls, and depend neither on
which worker runs a call nor on what ran there before.
"""

import pickle
import sys
import types
from collections.abc import Iterable
from typing import Any

from rota.inside import definitions

Followed = tuple[Any, bytes]  # a generator, and the seed that each call's is derived from

_KINDS = (
    ("random", "Random"),
    ("numpy.random", "Generator"),
    ("numpy.random", "RandomState"),
    ("torch", "Generator"),
)
_SEARCH_DEPTH, _SEARCH_WIDTH = 4, 1_000


def kinds() -> tuple[type, ...]:
    found = (getattr(sys.modules.get(module), name, None) for module, name in _KINDS)
    return tuple(kind for kind in found if isinstance(kind, type))


def has_state(generator: Any) -> bool:
    """Not one that reads the system's entropy."""
    return not isinstance(generator, getattr(sys.modules.get("random"), "SystemRandom", ()))


def digest(*values: object) -> bytes:
    from hashlib import blake2b

    return blake2b(repr(values).encode(), digest_size=16).digest()


def state_of(generator: Any) -> bytes:
    if hasattr(generator, "getstate"):
        return digest(generator.getstate())
    if hasattr(generator, "initial_seed"):
        return digest(generator.get_state().tolist())
    is_new = hasattr(generator, "bit_generator")
    state = generator.bit_generator.state if is_new else generator.get_state(legacy=False)
    return digest(pickle.dumps(state, 5))


def seed(generator: Any, base: bytes, task: int) -> None:
    """The generators hash their seeds, so neighbouring numbers give unrelated streams."""
    number = int.from_bytes(base) << 64 | task
    if hasattr(generator, "getstate"):
        generator.seed(number)
    elif hasattr(generator, "manual_seed"):  # it uses only some bits of the seed
        generator.manual_seed(int.from_bytes(digest(number)[:8]))
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.__init__(number)  # which also renews what `spawn` derives children from
    elif (kind := type(generator._bit_generator)).__name__ == "MT19937":
        generator.seed(list(memoryview(number.to_bytes(24)).cast("I")))
    else:
        generator.set_state(kind(number).state)


def follow(generator: Any, base: bytes) -> Any:
    definitions.current.get().found_generators.append((generator, base))
    return generator


def find(values: Iterable[Any], module: str) -> list[Any]:
    """The generators among a module's globals, and in the containers, objects and classes there."""
    wanted, found, seen = kinds(), [], set()
    own = [getattr(sys.modules.get(name), attribute, None) for name, attribute in PROCESS_WIDE.values()]
    level = list(values) if wanted else []
    for _ in range(_SEARCH_DEPTH):
        below: list[Any] = []
        for value in level:
            if id(value) not in seen:
                seen.add(id(value))
                if not issubclass(type(value), wanted):
                    below += _parts(value, module)
                elif has_state(value) and not any(value is other for other in own):
                    found.append(value)
        level = below
    return found


# Those behind `random.random()` and the like, by the library that has them.
PROCESS_WIDE = {
    "random": ("random", "_inst"),
    "numpy.random": ("numpy.random.mtrand", "_rand"),
    "torch": ("torch", "default_generator"),
}


def _parts(value: Any, module: str) -> Iterable[Any]:
    """Without `isinstance` or `getattr`, which would wake a lazy proxy."""
    kind = type(value)
    if kind in (list, tuple, dict):
        return () if len(value) > _SEARCH_WIDTH else value.values() if kind is dict else value
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [value.__self__]
    if kind is types.FunctionType:
        return [value.__defaults__, value.__kwdefaults__] if value.__module__ == module else ()
    if issubclass(kind, type):
        return vars(value).values() if vars(value).get("__module__") == module else ()
    if issubclass(kind, types.ModuleType):
        return ()
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return ()
