"""Sizes and durations, as people write and read them. Sizes are binary: 1K is 1,024 bytes."""

import re
from datetime import timedelta
from decimal import Decimal

from rota.errors import UsageError

_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})"
_PREFIXES = "KMGTP"
MAX_BYTES = 2**62
MAX_SECONDS = 100 * 365 * 86_400
_SECONDS: dict[str, float] = {
    name: seconds
    for names, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3_600),
        ("d day days", 86_400),
        ("w week weeks", 604_800),
    )
    for name in names.split()
}


def parse_size(size: object) -> int:
    text = str(size).strip()
    hint = "write it like 512M or 4G"
    if re.fullmatch(_NUMBER, text):
        if float(text) >= 1 << 20:  # too many megabytes to be meant
            hint = f"if that is in bytes, write {text}B"
        elif float(text):
            hint = f"write {text}M or {text}G"
        raise UsageError(f"the size {text} has no unit, so it is ambiguous", hint)
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([{_PREFIXES}])(?:I?B|I)?|B)", text.upper())
    if not match:
        raise UsageError(f"{text[:40]!r} is not a size", hint)
    count = int(Decimal(match[1]) * 1024 ** (_PREFIXES.index(match[2]) + 1 if match[2] else 0))
    if not 0 < count <= MAX_BYTES:
        raise UsageError(f"the size {text} must be above zero and at most {format_size(MAX_BYTES)}", hint)
    return count


def parse_duration(duration: object) -> float:
    text = (
        f"{duration.total_seconds():f}s" if isinstance(duration, timedelta) else str(duration).strip().lower()
    )
    hint = "write it like 45s, 90m, 2h30m or 1:30:00"
    if re.fullmatch(_NUMBER, text):
        if float(text):
            hint = f"write {text}s or {text}m"
        raise UsageError(f"the duration {text} has no unit, so it is ambiguous", hint)
    if re.fullmatch(r"[0-9]+:[0-9]+", text):
        raise UsageError(f"the duration {text} is ambiguous: hours and minutes, or minutes and seconds", hint)
    seconds = _seconds(text) if len(text) < 100 else None
    if seconds is None:
        raise UsageError(f"{text[:40]!r} is not a duration", hint)
    if not 0 < seconds <= MAX_SECONDS:
        raise UsageError(f"the duration {text} must be above zero and at most 100 years", hint)
    return int(seconds) if seconds == int(seconds) else seconds


def _seconds(text: str) -> float | None:
    if clock := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+):([0-5]?[0-9]):([0-5]?[0-9])", text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return days * 86_400 + hours * 3_600 + minutes * 60 + seconds
    term = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
    terms = term.findall(text)
    if not terms or term.sub("", text) or any(unit not in _SECONDS for _, unit in terms):
        return None
    return sum(float(number) * _SECONDS[unit] for number, unit in terms)


def parse_load(load: object) -> float:
    if not re.fullmatch(_NUMBER, str(load).strip()):
        raise UsageError(f"{str(load)[:40]!r} is not a load", "write a number of CPUs, like 1 or 0.5")
    return float(str(load))


def parse_gpus(gpus: object) -> float | None:
    """A number like 2 or 0.5, or a fraction like 1/3. None for none."""
    match = re.fullmatch(rf"({_NUMBER})(?:/([1-9][0-9]{{0,3}}))?", str(gpus).strip())
    if not match:
        raise UsageError(f"{str(gpus)[:40]!r} is no amount of GPUs", "write it like 2, 0.5 or 1/3")
    count = float(match[1]) / int(match[2] or 1)
    return (int(count) if count == int(count) else count) or None


def format_size(size_bytes: int) -> str:
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, len(_PREFIXES))
    number = f"{size_bytes / 1024**power:.1f}".removesuffix(".0")
    return number + ("B" + _PREFIXES)[power]


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    day, hour = divmod(hours, 24)
    parts = [(day, "d"), (hour, "h"), (minute, "m"), (second, "s")]
    largest = next(index for index, (count, _) in enumerate(parts) if count)
    return "".join(f"{count}{unit}" for count, unit in parts[largest : largest + 2] if count)


def format_hours(hours: float) -> str:
    """For a report of usage, without the unit."""
    return f"{hours:,.{4 if 0 < hours < 0.1 else 2}f}"


def format_roughly(seconds: float) -> str:
    """In whole seconds, and at least one."""
    return format_duration(max(round(seconds), 1))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def format_gpus(gpus: float) -> str:
    return f"{gpus:g} GPU" + ("" if 0 < gpus <= 1 else "s")
