"""The time before which a job does not start, as people write it, in this machine's time zone.

It is a delay, or a day and a time of day. A time alone, a weekday and a date without its year mean the next such.
"""

import re
from datetime import date, datetime, time, timedelta

from rota.errors import UsageError
from rota.model.units import MAX_SECONDS, parse_duration

Begin = str | date | time | timedelta

HINT = "write it like 22:00, 2h, 'tomorrow 9am' or 2027-01-05T10:00"
NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}  # Slurm's
_LATE_S = 300  # a time that a script has just worked out may have passed. One further back is a slip
_WEEKDAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_DELAY = re.compile(r"(?:now ?\+|\+|in ) ?(.+)")
_TIME = re.compile(
    r"(?:^|(?<=[ ,])|(?<=[0-9])[t_-])(?:at )?(?:"
    rf"(?P<named>{'|'.join(NAMED_HOURS)})"
    r"|(?P<hour>[0-9]{1,2})(?=:| ?[ap]m)(?::(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2})(?:\.[0-9]+)?)?)?"
    r" ?(?P<half>[ap]m)?(?: ?(?P<zone>z|utc|[+-][0-9]{2}(?::?[0-9]{2})?))?"
    r")(?= |$)"
)
_ISO_DATE = re.compile(r"([0-9]{4})[-/.]([0-9]{1,2})[-/.]([0-9]{1,2})")
_NAMED_DATE = re.compile(r"(?:([0-9]{1,2})\.? ([a-z]{3,9})|([a-z]{3,9}) ([0-9]{1,2}))(?:,? ([0-9]{4}))?")


def parse(given: Begin, now: datetime | None = None) -> float | None:
    """In Unix time. None means at once."""
    now = now or datetime.now()
    ahead_s = delay_s(given, now)
    if ahead_s < -_LATE_S:
        raise UsageError(f"{str(given)[:40]} is in the past", "to start at once, write now")
    if ahead_s > MAX_SECONDS:
        raise UsageError(f"{str(given)[:40]} is more than 100 years away")
    return round(now.timestamp() + ahead_s, 3) if ahead_s > 0 else None


def delay_s(given: Begin, now: datetime) -> float:
    """Below zero if it has passed."""
    if isinstance(given, timedelta):
        return given.total_seconds()
    text = " ".join(str(given).lower().split())
    if text in ("now", "today") or re.fullmatch(r"(now ?\+ ?)?0+ ?[a-z]{0,7}(?<![ap]m)", text):
        return 0
    try:
        return _as_delay_s(text) or _moment(text, now).timestamp() - now.timestamp()
    except UsageError:
        raise
    except (ValueError, OverflowError) as error:
        raise UsageError(f"{text[:40]!r} is not a time: {error}", HINT) from None


def show(at: float) -> str:
    return datetime.fromtimestamp(at).astimezone().isoformat(timespec="seconds")


def _as_delay_s(text: str) -> float | None:
    if re.fullmatch(r"now ?\+ ?[0-9]+", text):  # seconds, as in Slurm
        text += "s"
    if match := _DELAY.fullmatch(text):
        try:
            return parse_duration(match[1])
        except UsageError as error:
            raise UsageError(error.message, "write a delay like 90m, 2h30m or +1:30:00") from None
    if re.fullmatch(r"[0-9]:[0-9]{2}:[0-9]{2}", text):
        raise UsageError(
            f"{text} is ambiguous: a time of day, or a delay",
            f"write 0{text} for the one, +{text} for the other",
        )
    if re.fullmatch(r"[0-9]{1,11}", text):
        raise UsageError(f"{text} is ambiguous: a time of day, a date or a delay", HINT)
    try:
        return None if ":" in text else parse_duration(text)
    except UsageError:
        return None


def _moment(text: str, now: datetime) -> datetime:
    if re.fullmatch(r"[0-9]{12}(\.[0-9]{2})?", text):  # as qsub -a has it
        return datetime.strptime(text, "%Y%m%d%H%M.%S" if "." in text else "%Y%m%d%H%M")
    match = _TIME.search(text) if len(text) < 100 else None
    day = (text[: match.start()] + text[match.end() :] if match else text).strip(" ,").removeprefix("on ")
    clock = _time_of_day(match) if match else time()
    if match and not day:
        return _next(clock, now)
    if match and match["named"] == "midnight":
        raise UsageError(
            f"{text[:40]!r} is ambiguous: the start of that day, or its end", "write 0:00 or 23:59"
        )
    if day in ("today", "tomorrow"):
        return datetime.combine(now.date() + timedelta(day == "tomorrow"), clock)
    if (weekday := _index(day, _WEEKDAYS)) is not None:
        return _next(clock, now, weekday)
    if iso := _ISO_DATE.fullmatch(day):
        return datetime.combine(date(*map(int, iso.groups())), clock)
    named = _NAMED_DATE.fullmatch(day)
    if named and (month := _index(named[2] or named[3], _MONTHS)) is not None:
        in_year = month + 1, int(named[1] or named[4])
        year = int(named[5] or now.year + (in_year < (now.month, now.day)))
        return datetime.combine(date(year, *in_year), clock)
    if re.fullmatch(r"[0-9]{1,2}[-/.][0-9]{1,2}(?:[-/.][0-9]{0,4})?", day):
        raise UsageError(f"{day} is ambiguous: day and month, month and day, or a time", HINT)
    raise UsageError(f"{text[:40]!r} is neither a time nor a delay", HINT)


def _time_of_day(match: re.Match[str]) -> time:
    if match["named"]:
        return time(NAMED_HOURS[match["named"]])
    hour = int(match["hour"])
    if match["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(f"with {match['half']}, the hour must be in 1..12")
        hour = hour % 12 + (12 if match["half"] == "pm" else 0)
    zone = (match["zone"] or "").replace("utc", "z").upper()
    return time.fromisoformat(f"{hour:02}:{match['minute'] or '00'}:{match['second'] or '00'}{zone}")


def _next(clock: time, now: datetime, weekday: int | None = None) -> datetime:
    """Within its own minute, a time still means today."""
    days = (now.date() + timedelta(ahead) for ahead in range(-1, 9))
    moments = (datetime.combine(day, clock) for day in days if weekday in (None, day.weekday()))
    return next(moment for moment in moments if moment.timestamp() > now.timestamp() - 60)


def _index(word: str, names: list[str]) -> int | None:
    """Three letters are enough."""
    return next((index for index, name in enumerate(names) if len(word) > 2 and name.startswith(word)), None)
