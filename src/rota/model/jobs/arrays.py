"""Task numbers. Inside rota a task is a position from zero; its number is what the user sees."""

import math
import re
from bisect import bisect_left, bisect_right
from itertools import accumulate

from rota.errors import UsageError
from rota.model.input_limits import MAX_ARRAY_PARTS, MAX_ID, MAX_TASKS, check_count

_PART = re.compile(r"([0-9]{1,15})(?:\s*-\s*([0-9]{1,15})(?:\s*:\s*([0-9]{1,15}))?)?")
_HINT = "write it like 1-100, 0-90:10 or 1,5,9-12"
_MAX_INTERLEAVED = 100


class Numbering:
    """The numbers of a job's tasks: those of its array, or else 1, 2, 3 and so on."""

    def __init__(self, array: str | None) -> None:
        self._parts = [range(1, MAX_ID)] if array is None else _parse(array)
        *self._firsts, self.total = accumulate(map(len, self._parts), initial=0)

    def number(self, position: int) -> int:
        index = bisect_right(self._firsts, position) - 1
        return self._parts[index][position - self._firsts[index]]

    def ranges(self, first: int, stop: int) -> list[range]:
        """The numbers at these positions."""
        found = []
        for index in range(bisect_right(self._firsts, first) - 1, bisect_left(self._firsts, stop)):
            start = self._firsts[index]
            found.append(self._parts[index][max(first - start, 0) : stop - start])
        return found

    def position(self, number: int) -> int | None:
        for first, part in zip(self._firsts, self._parts, strict=True):
            if number in part:
                return first + part.index(number)
        return None


def _parse(array: str) -> list[range]:
    if "%" in array:
        raise UsageError("an array takes no % limit", "use --max-running to limit how many run at once")
    check_count("parts in the array", array.count(",") + 1, MAX_ARRAY_PARTS)
    parts = [_parse_part(text.strip()) for text in array.split(",")]
    check_count("tasks", sum(map(len, parts)), MAX_TASKS)
    _refuse_repeats(parts)
    return parts


def _parse_part(text: str) -> range:
    match = _PART.fullmatch(text)
    if not match:
        raise UsageError(f"{text[:40]!r} in the array is not a number or a range", _HINT)
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first:
        raise UsageError(f"the array range {text} runs backwards", f"write {last}-{first}")
    if step == 0:
        raise UsageError(f"the array range {text} has a step of zero", _HINT)
    return range(first, last + 1, step)


def _refuse_repeats(parts: list[range]) -> None:
    open_parts: list[range] = []
    for part in sorted(parts, key=lambda part: part.start):
        open_parts = [earlier for earlier in open_parts if earlier[-1] >= part.start]
        check_count("interleaved ranges in the array", len(open_parts), _MAX_INTERLEAVED)
        for earlier in open_parts:
            if (number := _first_shared(earlier, part)) is not None:
                raise UsageError(f"the array names task {number} twice")
        open_parts.append(part)


def _first_shared(earlier: range, later: range) -> int | None:
    # Solves later.start + k * later.step = earlier.start (mod earlier.step) for the least k.
    divisor = math.gcd(earlier.step, later.step)
    gap, remainder = divmod(earlier.start - later.start, divisor)
    if remainder:
        return None
    modulus = earlier.step // divisor
    number = later.start + gap * pow(later.step // divisor, -1, modulus) % modulus * later.step
    return number if number in earlier and number in later else None
