"""The file in which a command reports: $ROTA_RESULT."""

import os
import shutil
import stat
from typing import Any, NamedTuple

from msgspec import json

from rota.model.input_limits import MAX_COLUMNS, MAX_RESULT_BYTES
from rota.model.units import format_size

_SHOWN_BYTES = 200


class Report(NamedTuple):
    encoded: bytes  # as `Ended.reported` has it
    note: str | None = None  # for the task's log


def take(path: str) -> Report | None:
    """Read it and delete it, so that the next task starts without one."""
    if not os.access(path, os.F_OK, follow_symlinks=False):
        return None
    data = b""
    try:
        data = _read(path)
        return Report(_encoded(data))
    except (OSError, ValueError, RecursionError) as error:
        why = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else str(error)
        trouble = f"$ROTA_RESULT {'is nested too deeply' if isinstance(error, RecursionError) else why}"
        return Report(
            json.encode([trouble]), trouble + (f"; it began {data[:_SHOWN_BYTES]!r}" if data else "")
        )
    finally:
        _delete(path)


def _read(path: str) -> bytes:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ValueError("is not a regular file")
    with open(path, "rb") as file:
        return file.read(MAX_RESULT_BYTES + 1)


def _encoded(data: bytes) -> bytes:
    import json as lenient_json  # which reads NaN, as Python writes it

    from rota.inside import summaries

    if len(data) > MAX_RESULT_BYTES:
        raise ValueError(f"is larger than the limit of {format_size(MAX_RESULT_BYTES)}")
    if not data.strip():
        raise ValueError("is empty")
    try:
        given = lenient_json.loads(data)
    except ValueError as error:
        is_several = getattr(error, "msg", "") == "Extra data"
        raise ValueError("holds more than one value" if is_several else f"is not JSON: {error}") from None
    if not isinstance(given, dict | int | float):
        raise ValueError('is no JSON object, like {"loss": 0.1}')
    values = _flat(given if isinstance(given, dict) else {"result": given}, "")
    if len(values) > MAX_COLUMNS:
        raise ValueError(f"has {len(values):,} values, and the limit is {MAX_COLUMNS:,}")
    for name, value in values.items():
        if isinstance(value, list) or (type(value) is int and abs(value) > summaries.LARGEST):
            values[name] = lenient_json.dumps(value, ensure_ascii=False)
    encoded = summaries.as_json(values)
    try:
        json.decode(encoded)
    except ValueError:
        raise ValueError("has text that is not valid Unicode") from None
    return encoded


def _flat(given: dict[str, Any], prefix: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in given.items():
        if len(prefix + name) > _SHOWN_BYTES:
            raise ValueError(f"has a name of more than {_SHOWN_BYTES} characters")
        values |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return values


def _delete(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)
