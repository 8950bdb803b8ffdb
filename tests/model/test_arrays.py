import pytest
from hypothesis import given
from hypothesis import strategies as st

from rota import UsageError
from rota.model.jobs.arrays import Numbering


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
