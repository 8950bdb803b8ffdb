"""Each scheduler's way to write a begin time, as the text that `--begin` takes. One that has passed means now."""

import re
from datetime import datetime, timedelta

from rota.errors import UsageError
from rota.model.jobs import begin_times

_SLURM_DATE = re.compile(
    r"(?:(?P<full_year>[0-9]{4})-(?=[0-9]+-))?(?P<month>[0-9]{1,2})[-/.]?(?P<day>[0-9]{2})(?:[/.]?(?P<year>[0-9]{2}))?"
    r"(?:[-t ]|$)"
)
_DIGITS = re.compile(r"((?:[0-9]{2}){2,6})(?:\.([0-9]{2}))?")


def of_slurm(given: str) -> str:
    """Its dates have the month first, a time always is one of day, and midnight starts a day."""
    text = given.strip().lower()
    if text.startswith("now-"):
        return "now"
    text = re.sub(r"^(?=[0-9]:)", "0", text.replace("midnight", "00:00"))
    now = datetime.now()
    if match := _SLURM_DATE.match(text):
        month, day = int(match["month"]), int(match["day"])
        year = match["full_year"] or (match["year"] and f"20{match['year']}")
        year = year or now.year + ((month, day) < (now.month, now.day))
        text = f"{year}-{month:02}-{day:02} {text[match.end() :]}".strip()
    return _checked(text)


def of_grid_engine(text: str) -> str:
    match = _DIGITS.fullmatch(text)
    if not match or len(match[1]) < len("MMDDhhmm"):
        raise UsageError(f"{text[:40]!r} is not a time", "write [[CC]YY]MMDDhhmm[.SS]")
    return _checked(_filled_in(match, datetime.now()))


def of_pbs(text: str) -> str:
    """Without its day, month or year, it is the next such time."""
    match = _DIGITS.fullmatch(text)
    if not match:
        raise UsageError(f"{text[:40]!r} is not a time", "write [[[[CC]YY]MM]DD]hhmm[.SS]")
    now = datetime.now()
    following = {
        len("hhmm"): now + timedelta(1),
        len("DDhhmm"): now.replace(day=1) + timedelta(31),
        len("MMDDhhmm"): now.replace(day=1) + timedelta(366),
    }
    has_passed = _filled_in(match, now)[:12] < f"{now:%Y%m%d%H%M}"
    return _checked(_filled_in(match, following.get(len(match[1]), now) if has_passed else now))


def _filled_in(match: re.Match[str], day: datetime) -> str:
    """As CCYYMMDDhhmm.SS, with the front that it lacks taken from this day."""
    return f"{day:%Y%m%d}"[: 12 - len(match[1])] + f"{match[1]}.{match[2] or '00'}"


def _checked(text: str) -> str:
    return text if begin_times.delay_s(text, datetime.now()) > 0 else "now"
