"""Moments and calendar periods as people give them, in this machine's time zone."""

import re
import time
from datetime import date, datetime, timedelta

from rota.errors import UsageError
from rota.model.input_limits import MAX_PERIODS, check_count
from rota.model.units import parse_duration

Moment = str | date | timedelta  # a date, or how long ago
UNITS = ("day", "week", "month", "year")
_NAMES = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m", "year": "%Y"}
_DATE = re.compile(
    r"([0-9]{4})(?:[-/.]([0-9]{1,2})(?:[-/.]([0-9]{1,2})(?:[ T]+([0-9].*))?)?)?", re.IGNORECASE
)
_HINT = "write a date like 2026-03-01, or an age like 7d"


def span(since: Moment | None, until: Moment | None) -> tuple[float | None, float | None]:
    """A date as `until` is included, as in "from March to May"."""
    start = None if since is None else _parse(since, end=False)
    end = None if until is None else _parse(until, end=True)
    if start is not None and end is not None and start >= end:
        raise UsageError(f"the time from {since} until {until} is empty")
    return start, end


def split(start: float, end: float | None, unit: str) -> list[tuple[str | None, float]]:
    """The name and the start of each period. The first starts no earlier than `start`."""
    last = time.time() if end is None else end
    periods: list[tuple[str | None, float]] = []
    while start < last or not periods:
        day = date.fromtimestamp(start)
        periods.append((day.strftime(_NAMES[unit]), start))
        check_count(f"{unit}s", len(periods), MAX_PERIODS)
        start = _midnight(_next(day, unit))
    return periods


def _parse(moment: Moment, *, end: bool) -> float:
    if isinstance(moment, datetime):
        return max(moment.timestamp(), 0)
    text = str(moment).strip()
    if days := {"today": 1, "yesterday": 2}.get(text.lower()):
        text = str(date.today() - timedelta(days - 1))
    if match := _DATE.fullmatch(text):
        try:
            day = date(int(match[1]), int(match[2] or 1), int(match[3] or 1))
            if match[4]:
                return max(datetime.fromisoformat(f"{day}T{match[4].zfill(5)}").timestamp(), 0)
            return _midnight(
                _next(day, "day" if match[3] else "month" if match[2] else "year") if end else day
            )
        except (ValueError, OverflowError) as error:
            raise UsageError(f"{text[:40]!r} is not a date: {error}", _HINT) from None
    if re.fullmatch(r"[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{2,4}", text):
        raise UsageError(f"the date {text} is ambiguous: day and month, or month and day", _HINT)
    try:
        return max(time.time() - parse_duration(moment), 0)
    except UsageError:
        raise UsageError(f"{text[:40]!r} is neither a date nor an age with its unit", _HINT) from None


def _next(day: date, unit: str) -> date:
    """The first day of the following period."""
    if unit == "year":
        return date(day.year + 1, 1, 1)
    if unit == "month":
        return date(day.year + day.month // 12, day.month % 12 + 1, 1)
    return day + timedelta(7 - day.weekday() if unit == "week" else 1)


def _midnight(day: date) -> float:
    return max(datetime(day.year, day.month, day.day).timestamp(), 0)
