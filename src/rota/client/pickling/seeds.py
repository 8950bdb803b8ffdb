"""The seeds from which calls derive theirs, for the generators behind `random.random()` and the like.

One that was never seeded is left alone: each worker's own is as good, and costs a call nothing.

Two Executors must not start their calls from one state, unless the program has seeded the generator again between
them. To tell, without changing what the program itself draws, a mark is left in the 31 bits of a Mersenne Twister's
state that it never reads again: the low ones of its first word. Seeding wipes the mark.
"""

import functools
import sys
from typing import Any

from rota.inside import generators

_UNREAD_BITS = 0x7FFF_FFFF
_WORDS = 624
_LEAST_RANDOM_SEED = 1 << 40

_marks: dict[str, int] = {}  # the first word as it was last left
_seedings: dict[str, int] = {}  # how often the mark was found gone
_fresh_states: dict[str, tuple[int, ...]] = {}  # as they were before their marks


def is_chosen(library: str) -> bool:
    """Whether the program may have seeded that generator with a value of its own."""
    if library == "torch":
        return bool(sys.modules["torch"].default_generator.initial_seed() < _LEAST_RANDOM_SEED)
    return library not in _fresh_states or not _is_of_entropy(_fresh_states[library])


@functools.lru_cache(maxsize=1)
def _is_of_entropy(state: tuple[int, ...]) -> bool:
    """Seeding repeats its key until the state is full, and only the system's entropy is too long to repeat.

    This undoes the two passes with which a Mersenne Twister takes the key in. That works until the first draw.
    """
    if state[0] != 1 << 31 or state[-1] != _WORDS:
        return False

    def spread(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor & 0xFFFF_FFFF

    start = [19_650_218]
    for index in range(1, _WORDS):
        start.append(spread(start[-1], 1_812_433_253) + index & 0xFFFF_FFFF)
    mixed = {
        at: (state[at] + at & 0xFFFF_FFFF) ^ spread(state[at - 1], 1_566_083_941) for at in range(3, _WORDS)
    }
    key = [
        mixed[at] - (start[at] ^ spread(mixed[at - 1], 1_664_525)) & 0xFFFF_FFFF for at in range(4, _WORDS)
    ]
    return key[0] not in key[1:]


def is_numpy_seeded() -> bool:
    """`numpy.random.seed` drops the entropy that the generator was made from."""
    if "numpy.random.mtrand" not in sys.modules:
        return False
    generator = getattr(sys.modules["numpy.random.mtrand"], "_rand", None)
    return generator is not None and generator._bit_generator._seed_seq is None


class Seeds:
    def __init__(self, salt: bytes) -> None:
        self.values: dict[str, bytes] = {}  # replaced when it changes
        self._salt = salt
        self._seedings: dict[str, int] = {}

    def refresh(self, may_seed: bool) -> None:
        """numpy knows whether it was seeded. For the others there is only whether the program speaks of seeds."""
        if is_numpy_seeded():
            numpy = sys.modules["numpy.random.mtrand"]._rand
            may_seed = True
            state = numpy._bit_generator.state
            if state["bit_generator"] == "MT19937":
                words = state["state"]["key"]
                if (mark := self._follow("numpy.random", numpy, int(words[0]))) and state["state"]["pos"]:
                    words[0] = mark
                    numpy._bit_generator.state = state
        if not may_seed:
            return
        if plain := getattr(sys.modules.get("random"), "_inst", None):
            version, words, gauss = plain.getstate()
            if words[0] != _marks.get("random"):
                _fresh_states["random"] = words
            if (mark := self._follow("random", plain, words[0])) and words[-1]:
                plain.setstate((version, (mark, *words[1:]), gauss))
        if torch := getattr(sys.modules.get("torch"), "default_generator", None):
            self._set("torch", generators.digest(torch.initial_seed(), self._salt))

    def _follow(self, library: str, generator: Any, first_word: int) -> int | None:
        """Take a new seed if this Executor has none since the last seeding, and then give the mark to leave."""
        if first_word != _marks.get(library):
            _seedings[library] = _seedings.get(library, 0) + 1
        elif self._seedings.get(library) == _seedings[library]:
            return None
        self._seedings[library] = _seedings[library]
        seed = generators.state_of(generator)
        self._set(library, seed)
        _marks[library] = first_word & ~_UNREAD_BITS | int.from_bytes(seed) & _UNREAD_BITS
        return _marks[library]

    def _set(self, library: str, seed: bytes) -> None:
        if self.values.get(library) != seed:
            self.values = self.values | {library: seed}
