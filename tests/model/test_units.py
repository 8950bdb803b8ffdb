import pytest
from hypothesis import given
from hypothesis import strategies as st

from rota import UsageError
from rota.model.units import format_duration, format_size, parse_duration, parse_size


@pytest.mark.parametrize("text", ["4G", "4g", "4GB", "4GiB", "4Gi", " 4 gb ", "4096M", "4.0G"])
def test_spellings_of_a_size_agree(text):
    assert parse_size(text) == 4 << 30


@pytest.mark.parametrize(
    "text", ["90m", "1h30m", "1:30:00", "1.5h", "5400s", "1H 30M", "90 minutes", "0-1:30:00"]
)
def test_spellings_of_a_duration_agree(text):
    assert parse_duration(text) == 5400


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (parse_size, "4", "ambiguous"),
        (parse_size, 4096, "ambiguous"),
        (parse_size, "0G", "above zero"),
        (parse_size, "-1G", "not a size"),
        (parse_size, "1,5G", "not a size"),
        (parse_size, "99999P", "at most"),
        (parse_duration, "30", "ambiguous"),
        (parse_duration, "1:30", "ambiguous"),
        (parse_duration, "2h30", "not a duration"),
        (parse_duration, "1:75:00", "not a duration"),
        (parse_duration, "0s", "above zero"),
        (parse_duration, "infs", "not a duration"),
    ],
)
def test_refusals_name_the_cause(parse, text, cause):
    with pytest.raises(UsageError, match=cause):
        parse(text)


@given(st.text("0123456789.:- kmgbhsd", max_size=12) | st.text())
def test_any_text_is_a_positive_amount_or_a_usage_error(text):
    for parse in (parse_size, parse_duration):
        try:
            assert parse(text) > 0
        except UsageError as error:
            assert error.hint


@given(st.integers(1, 2**60), st.floats(0.1, 1e8))
def test_what_is_shown_reads_back_nearly_the_same(size, seconds):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.06)
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.06)
