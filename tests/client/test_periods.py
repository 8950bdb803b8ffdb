import time
from datetime import datetime

import pytest

from rota import UsageError
from rota.client.api import periods


@pytest.fixture(autouse=True)
def stockholm(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "start", "end"),
    [
        ("2026", (2026, 1, 1), (2027, 1, 1)),
        ("2026-12", (2026, 12, 1), (2027, 1, 1)),
        (" 2026/3/9 ", (2026, 3, 9), (2026, 3, 10)),
    ],
)
def test_a_date_covers_all_of_itself(text, start, end):
    assert periods.span(text, text) == (datetime(*start).timestamp(), datetime(*end).timestamp())


def test_days_follow_the_local_calendar_through_a_change_of_the_clocks():
    (first, start), (_, middle), (_, last) = periods.split(
        *periods.span("2026-03-28 9:00", "2026-03-30"), "day"
    )
    assert (first, middle - start, last - middle) == ("2026-03-28", 15 * 3_600, 23 * 3_600)
    weeks = periods.split(*periods.span("2026-12-25", "2027-01-05"), "week")
    assert [name for name, _ in weeks] == ["2026-W52", "2026-W53", "2027-W01"]


@pytest.mark.parametrize(
    ("text", "said"), [("03/04/2026", "ambiguous"), ("2026-02-30", "not a date"), ("7", "unit")]
)
def test_an_unclear_moment_is_refused(text, said):
    with pytest.raises(UsageError, match=said):
        periods.span(text, None)
