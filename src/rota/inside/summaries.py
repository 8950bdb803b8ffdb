"""A call's arguments and its result in short, for people: numbers and brief texts, by name.

No `repr` of the user's own runs here, since one may be slow, huge or full of secrets.
"""

import types
from collections.abc import Iterator, Mapping
from typing import Any

Scalar = bool | int | float | str | None

MOST_REPORTED = 200  # values of one result
LONGEST_BYTES = 200
LARGEST = 2**63 - 1

_DEEPEST = 3
_SHOWN_ITEMS = 5
_WITH_ARRAYS = ("numpy", "torch", "jax", "jaxlib", "pandas", "polars", "xarray", "scipy")
_WITH_GOOD_TEXT = ("pathlib", "datetime", "decimal", "fractions", "uuid")
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_NO_SCALAR: Any = object()


def of_result(result: object) -> bytes:
    """As JSON: a number, or an object of a dict's plain values. Nothing for any other result."""
    if type(result) is int and -LARGEST <= result <= LARGEST:
        return b"%d" % result
    if type(result) is float and result - result == 0:  # so it is finite
        return b"%r" % result
    if result is None or type(result) in (str, bytes, list, tuple):
        return b""
    try:
        values = _reported(result)
    except Exception:  # the call has succeeded, whatever its result does when it is looked at
        return b""
    return as_json(values) if values else b""


def as_json(values: Mapping[str, Scalar]) -> bytes:
    import json

    return json.dumps(
        dict(zip(values, map(for_json, values.values()), strict=True)), separators=(",", ":")
    ).encode()


def for_json(value: Scalar) -> Scalar:
    if type(value) is float and value - value != 0:
        return _NOT_FINITE[repr(value)]
    return value


def of_arguments(named: Mapping[str, object], most: int) -> dict[str, Scalar]:
    """A small dict or dataclass gives each of its fields, as `config.rate`."""
    found: dict[str, Scalar] = {}
    for name, value in _leaves(named, "", most):
        if len(found) == most:
            break
        scalar = _scalar(value)
        found[name] = _cut(_text(value, _DEEPEST)) if scalar is _NO_SCALAR else scalar
    return found


def _reported(result: object) -> dict[str, Scalar]:
    fields = _fields(result, MOST_REPORTED)
    if fields is None:
        scalar = _scalar(result)
        return {"result": scalar} if isinstance(scalar, int | float) else {}
    found = {}
    for count, (name, value) in enumerate(_leaves(fields, "", MOST_REPORTED)):
        if count == MOST_REPORTED:
            return {}
        if (scalar := _scalar(value)) is not _NO_SCALAR:
            found[name] = scalar
    return found


def _leaves(
    fields: Mapping[str, object], prefix: str, most: int, depth: int = 0
) -> Iterator[tuple[str, object]]:
    for name, value in fields.items():
        inner = _fields(value, most) if depth < _DEEPEST else None
        if inner:
            yield from _leaves(inner, f"{prefix}{name}.", most, depth + 1)
        else:
            yield _cut(prefix + name), value


def _fields(value: Any, most: int) -> Mapping[str, object] | None:
    """By its type alone, since `isinstance` or `getattr` would wake a lazy proxy."""
    kind = type(value)
    if kind in (int, float, str, bool):
        return None
    if issubclass(kind, dict):
        fields = value
    elif issubclass(kind, tuple) and hasattr(kind, "_asdict"):
        fields = value._asdict()
    elif hasattr(kind, "__dataclass_fields__"):
        shown = (name for name, field in kind.__dataclass_fields__.items() if field.repr)
        fields = {name: getattr(value, name, None) for name in shown}
    elif kind is types.SimpleNamespace or kind.__module__ == "argparse":
        fields = vars(value)
    else:
        return None
    return fields if len(fields) <= most and all(issubclass(type(name), str) for name in fields) else None


def _scalar(value: Any) -> Scalar:
    kind = type(value)
    if value is None or kind in (bool, float):
        return value  # type: ignore[no-any-return]
    if type(kind).__module__ == "enum":
        return _cut(str(value.name))
    if issubclass(kind, str):
        return _cut(str.__str__(value))
    if issubclass(kind, int):
        if -LARGEST <= value <= LARGEST:
            return int(value)
        return (
            str(int(value))
            if value.bit_length() < 3 * LONGEST_BYTES
            else f"<int of {value.bit_length()} bits>"
        )
    library = str(kind.__module__).partition(".")[0]
    if library in _WITH_ARRAYS and getattr(value, "shape", None) == () and hasattr(value, "item"):
        item = value.item()
        return _cut(str(value)) if type(item) is kind else _scalar(item)
    if issubclass(kind, float):
        return float(value)
    if library in _WITH_GOOD_TEXT or kind is complex:
        return _cut(str(value))
    return _NO_SCALAR  # type: ignore[no-any-return]


def _text(value: Any, depth: int) -> str:
    kind = type(value)
    if (scalar := _scalar(value)) is not _NO_SCALAR:
        return repr(scalar)
    if kind in (list, tuple):
        items = [_text(item, depth - 1) for item in value[: _SHOWN_ITEMS if depth > 1 else 0]]
        listed = ", ".join(items + [f"... {len(value):,} in all"] * (len(value) > len(items)))
        return f"[{listed}]" if kind is list else f"({listed})"
    if kind in (dict, set, frozenset, bytes, bytearray):
        return f"<{kind.__name__} of {len(value):,}>"
    if kind is range:
        return repr(value)
    if issubclass(kind, type) or kind in (types.FunctionType, types.BuiltinFunctionType):
        return str(value.__qualname__)
    library = str(kind.__module__).partition(".")[0]
    if library == "rota" and hasattr(kind, "__fspath__"):
        return str(value.name)
    if library == "rota" and hasattr(kind, "task"):
        return f"<result of {value.task}>"
    if library in _WITH_ARRAYS and hasattr(kind, "shape"):
        return f"<{kind.__name__} {'x'.join(map(str, value.shape))}>"
    return f"<{kind.__name__}>"


def _cut(text: str) -> str:
    if len(text) <= LONGEST_BYTES and text.isascii():
        return text
    half = LONGEST_BYTES // 2
    if len(text) > 2 * LONGEST_BYTES:
        text = text[:LONGEST_BYTES] + text[-LONGEST_BYTES:]
    data = text.encode(errors="backslashreplace")
    if len(data) > LONGEST_BYTES:
        data = data[:half] + b"..." + data[-half:]
    return data.decode(errors="ignore")
