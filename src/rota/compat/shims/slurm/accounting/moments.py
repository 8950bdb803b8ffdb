"""The times that `sacct` takes. They look back, where those of --begin look ahead."""

import contextlib
import re
from datetime import date, datetime, timedelta

from rota.errors import UsageError
from rota.model.jobs import begin_times

_UNITS_S = {"": 1, "second": 1, "minute": 60, "hour": 3_600, "day": 86_400, "week": 604_800}
_FARTHEST_S = 10**9
_FROM_NOW = re.compile(rf"now(?:([+-][0-9]{{1,15}})({'|'.join(_UNITS_S)})s?)?")
_TIME_OF_DAY = rf"[0-9]{{1,2}}:[0-9:]+ ?(?:[ap]m)?|{'|'.join(begin_times.NAMED_HOURS)}"
_SEPARATED = r"([0-9]{1,2})[/.]([0-9]{1,2})(?:[/.]([0-9]{2}))?"  # MM/DD[/YY] or MM.DD[.YY]
_JOINED = r"([0-9]{2})([0-9]{2})([0-9]{2})?"  # MMDD[YY]
_MONTH_FIRST = re.compile(rf"(?:{_SEPARATED}|{_JOINED})(?:[-t ](?P<time>{_TIME_OF_DAY}))?")
_HINT = "write it like 2031-05-17T09:00, 05/17/31-09:00, 09:00 or now-2days"


def parse(given: str, now: datetime | None = None) -> datetime:
    now = now or datetime.now()
    text = given.strip().lower()
    if match := _FROM_NOW.fullmatch(text):
        ahead_s = int(match[1] or 0) * _UNITS_S[match[2] or ""]
        return now + timedelta(seconds=max(min(ahead_s, _FARTHEST_S), -_FARTHEST_S))
    with contextlib.suppress(ValueError, UsageError):
        if text in ("today", "tomorrow"):
            return _at(now.date() + timedelta(text == "tomorrow"), "00:00")
        if re.fullmatch(_TIME_OF_DAY, text):
            return _at(now.date(), text)
        if match := _MONTH_FIRST.fullmatch(text):
            month, day, *year = (int(part) for part in match.groups()[:-1] if part)
            whole_year = 2000 + year[0] if year else now.year - (month > now.month)
            return _at(date(whole_year, month, day), match["time"] or "00:00")
        return datetime.fromisoformat(text.upper())
    raise UsageError(f"{given[:40]!r} is not a time", _HINT)


def _at(day: date, time_of_day: str) -> datetime:
    start = datetime(day.year, day.month, day.day)
    delay_s = begin_times.delay_s(f"{day} {time_of_day.replace('midnight', '00:00')}", start)
    return datetime.fromtimestamp(start.timestamp() + delay_s)
