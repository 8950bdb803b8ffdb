import pytest
from hypothesis import given
from hypothesis import strategies as st

from rota import UsageError
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.tasks import spans_of, without


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 30), st.integers(1, 7)), min_size=1, max_size=4))
def test_an_array_is_its_numbers_in_order_unless_one_repeats(parts):
    text = ",".join(f"{first}-{first + length}:{step}" for first, length, step in parts)
    numbers = [n for first, length, step in parts for n in range(first, first + length + 1, step)]
    if len(set(numbers)) < len(numbers):
        with pytest.raises(UsageError, match="twice"):
            Numbering(text)
        return
    numbering = Numbering(text)
    assert list(map(numbering.number, range(numbering.total))) == numbers
    assert list(map(numbering.position, numbers)) == list(range(len(numbers)))
    assert numbering.position(99) is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a number"),
        ("1-", "not a number"),
        ("1..5", "not a number"),
        ("9-1", "backwards"),
        ("1-9:0", "step of zero"),
        ("1-9%2", "--max-running"),
        ("1-999999999999", "limit is 100,000,000"),
        ("1," * 30_000, "too many parts"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_name_the_cause(text, cause):
    with pytest.raises(UsageError, match=cause):
        Numbering(text)


_PARTS = st.lists(
    st.tuples(st.integers(0, 40), st.integers(0, 25), st.integers(1, 6)), min_size=1, max_size=5
)


def _array_of(parts):
    """Without those that would repeat a number."""
    kept = []
    for first, length, step in parts:
        part = range(first, first + length + 1, step)
        if not any(set(part) & set(other) for other in kept):
            kept.append(part)
    return Numbering(",".join(f"{p.start}-{p.stop - 1}:{p.step}" for p in kept)), [n for p in kept for n in p]


@given(_PARTS, _PARTS, st.integers(0, 10))
def test_tasks_of_two_arrays_are_paired_by_number(own_parts, other_parts, first):
    (own, numbers), (other, others) = _array_of(own_parts), _array_of(other_parts)
    span = range(min(first, own.total - 1), own.total)
    found = sorted(each for pair in own.pairs(span, other) for each in zip(*pair, strict=True))
    assert found == [(at, others.index(numbers[at])) for at in span if numbers[at] in others]
    assert own.first_missing_from(other) == next((n for n in numbers if n not in others), None)


@given(st.sets(st.integers(0, 20)), st.sets(st.integers(0, 20)))
def test_spans_without_others(kept, taken):
    assert without(spans_of(kept), spans_of(taken)) == spans_of(kept - taken)
