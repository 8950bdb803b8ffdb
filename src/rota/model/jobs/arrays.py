"""Task numbers. Inside rota a task is a position from zero; its number is what the user sees."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from rota.errors import UsageError
from rota.model.input_limits import MAX_ARRAY_PARTS, MAX_ID, MAX_TASKS, check_count
from rota.model.jobs.tasks import joined

_PART = re.compile(r"([0-9]{1,15})(?:\s*-\s*([0-9]{1,15})(?:\s*:\s*([0-9]{1,15}))?)?")
_HINT = "write it like 1-100, 0-90:10 or 1,5,9-12"
_MAX_INTERLEAVED = 100


class _Part(NamedTuple):
    numbers: range
    first: int  # its position


class Pair(NamedTuple):
    """The positions of the same numbers in two jobs. Either may have a step."""

    own: range
    other: range


class Numbering:
    """The numbers of a job's tasks: those of its array, or else 1, 2, 3 and so on."""

    def __init__(self, array: str | None, total: int = MAX_ID - 1) -> None:
        """`total` counts only without an array."""
        self._parts = [range(1, total + 1)] if array is None else _parse(array)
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
        return next((positions[0] for _, positions in self._find(range(number, number + 1))), None)

    def pairs(self, span: range, other: "Numbering") -> Iterator[Pair]:
        """Those of these tasks whose numbers the other job has too."""
        first = span.start
        for numbers in self.ranges(span.start, span.stop):
            for shared, positions in other._find(numbers):
                yield Pair(_positions(shared, _Part(numbers, first)), positions)
            first += len(numbers)

    def counterparts(self, spans: Iterable[range], other: "Numbering") -> list[range]:
        """The positions that the numbers of these tasks have in the other job, as spans."""
        return joined(
            part for span in spans for pair in self.pairs(span, other) for part in unstepped(pair.other)
        )

    def first_missing_from(self, other: "Numbering") -> int | None:
        found = [pair.own for pair in self.pairs(range(self.total), other)]

        def has_gap_up_to(last: int) -> bool:
            return sum(bisect_right(positions, last) for positions in found) <= last

        if not has_gap_up_to(self.total - 1):
            return None
        return self.number(bisect_left(range(self.total), True, key=has_gap_up_to))

    def _find(self, numbers: range) -> Iterator[tuple[range, range]]:
        """Those of these numbers that it has, with their positions."""
        for lane in self._lanes:
            low = bisect_left(lane, numbers[0], key=lambda part: part.numbers[-1])
            high = bisect_right(lane, numbers[-1], key=lambda part: part.numbers[0])
            for part in lane[low:high]:
                if shared := _shared(part.numbers, numbers):
                    yield shared, _positions(shared, part)

    @cached_property
    def _lanes(self) -> list[list[_Part]]:
        """Its parts, in lists that can each be searched by halves. Only those that interleave need several."""
        lanes: list[list[_Part]] = []
        parts = (
            _Part(numbers, first) for numbers, first in zip(self._parts, self._firsts, strict=True) if numbers
        )
        for part in sorted(parts, key=lambda part: part.numbers[0]):
            lane = next((lane for lane in lanes if lane[-1].numbers[-1] < part.numbers[0]), None)
            if lane:
                lane.append(part)
            else:
                lanes.append([part])
        return lanes


def unstepped(positions: range) -> list[range]:
    return [positions] if positions.step == 1 else [range(position, position + 1) for position in positions]


def _positions(numbers: range, part: _Part) -> range:
    """Of some of its numbers."""
    first = part.first + part.numbers.index(numbers[0])
    step = numbers.step // part.numbers.step
    return range(first, first + step * (len(numbers) - 1) + 1, step)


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
            if shared := _shared(earlier, part):
                raise UsageError(f"the array names task {shared[0]} twice")
        open_parts.append(part)


def _shared(one: range, other: range) -> range:
    earlier, later = (one, other) if one.start <= other.start else (other, one)
    # Solves later.start + k * later.step = earlier.start (mod earlier.step) for the least k.
    divisor = math.gcd(earlier.step, later.step)
    gap, remainder = divmod(earlier.start - later.start, divisor)
    if remainder:
        return range(0)
    modulus = earlier.step // divisor
    number = later.start + gap * pow(later.step // divisor, -1, modulus) % modulus * later.step
    return range(number, min(earlier.stop, later.stop), modulus * later.step)
