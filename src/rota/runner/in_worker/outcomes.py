"""Pickling what a call returns or raises. It runs beside `worker.py`, and so imports only `inside`."""

import contextlib
import functools
import io
import os
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

from rota.inside import arrays, definitions, file_values, objects, paths, stored

INLINE_BYTES = 256 << 10  # a larger value is a blob


def pickle_result(result: object) -> bytes | stored.Result:
    """Bytes, unless it is to be a blob."""
    if result is None or type(result) in (bool, int, float, complex, bytes):
        pickled = pickle.dumps(result, 5)
    elif type(result) is str:
        pickled = paths.out_of_copy(pickle.dumps(result, 5))
    else:
        return _pickle_object(result)
    return pickled if len(pickled) <= INLINE_BYTES else stored.Result(pickled)


def _pickle_object(result: object) -> bytes | stored.Result:
    name = type(result).__qualname__
    written = io.BytesIO()
    buffers: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        memory = buffer.raw()
        if len(memory) < arrays.LARGE_BYTES or not definitions.is_understood:
            return True
        buffers.append(memory)
        return False

    pickler = _pickler()(written, 5, is_in_band)
    pickler.files = files = list[file_values.Source]()
    try:
        pickler.dump(result)
    except Exception as error:
        if isinstance(error, OSError) and error.filename:  # of a `rota.File`, which it names
            raise error.with_traceback(None) from None
        raise pickle.PicklingError(f"the call's result, a {name}, cannot be pickled: {error}") from error
    # Loading stops at the end of the pickle. The name after it is for the message if that fails.
    written.write(b"\n%b" % name.encode())
    pickled = paths.out_of_copy(written.getvalue())
    if not buffers and not files and len(pickled) <= INLINE_BYTES:
        return pickled
    whole = stored.Result(pickled, buffers, files)
    return b"".join(whole) if len(whole) <= INLINE_BYTES else whole


@functools.cache
def _pickler() -> Any:
    """Made on demand, since plain results need no cloudpickle."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        files: list[file_values.Source] | None = None  # where it notes those that are to go along

        def reducer_override(self, value: Any) -> Any:
            if self.files is not None and issubclass(type(value), file_values.File):
                self.files.append(file_values.source_of(value))
                return stored.file_at, (len(self.files) - 1,)
            if arrays.is_large(value):
                return arrays.reduce(value)
            if not issubclass(type(value), type):
                reduced = objects.reduce(value) if definitions.is_understood else NotImplemented
                return super().reducer_override(value) if reduced is NotImplemented else reduced
            # A class goes home as it came, without what calls have put in its globals.
            held = definitions.of_worker
            token = definitions.tokens.get(value) if held else None
            table = held.table_of(token) if held and token else None
            if table:
                return definitions.returned_class, (token, table)
            return super().reducer_override(value)

    return Pickler


def describe(error: BaseException) -> tuple[bytes, bytes | stored.Result]:
    """A label for the job's history, and the exception with a description that survives without it."""
    import traceback

    summary = traceback.TracebackException.from_exception(_without_own_frames(error))
    name = type(error).__qualname__
    message = str(summary)
    text = "".join(summary.format())
    with contextlib.suppress(OSError, ValueError):
        print(text, end="", file=sys.__stderr__)  # as a program would, so that `rota logs` shows it
    pickles = []
    trouble = None
    for bare in (False, True):  # a cause that cannot travel, or a very deep traceback, must not cost its type
        try:
            pickles.append(_pickle_exception(error, bare=bare))
        except Exception as failure:
            trouble = f"it cannot be pickled: {failure}"
        if pickles and not (error.__cause__ or error.__context__):
            break
    label = f"{name}\n{message[:500]}".encode(errors="backslashreplace")
    described = pickle.dumps((name, message, text, pickles, trouble), 5)
    return label, described if len(described) <= INLINE_BYTES else stored.Result(described)


def traceback_of(error: BaseException) -> str:
    import traceback

    return "".join(traceback.format_exception(_without_own_frames(error)))


def _pickle_exception(error: BaseException, *, bare: bool) -> bytes:
    """With its traceback and causes unless `bare`, and without changing how the user's own code pickles."""
    from tblib import pickling_support as tblib

    class Pickler(_pickler()):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, types.TracebackType):
                return tblib.pickle_traceback(value)
            if not isinstance(value, BaseException):
                return super().reducer_override(value)
            reduced: Any = value.__reduce_ex__(5)
            # Its __init__ sets SystemExit.code, slots and the like, so it runs wherever it takes `args` back.
            if not _rebuilds(value, *reduced[:2]):
                return tblib.pickle_exception(value)
            links = value.__cause__, value.__traceback__, value.__context__, value.__suppress_context__
            return tblib.unpickle_exception, (*reduced[:2], *links), *reduced[2:]

    if bare:
        error.__cause__ = error.__context__ = error.__traceback__ = None
    pickled = io.BytesIO()
    Pickler(pickled, 5).dump(error)
    return pickled.getvalue()


def _rebuilds(error: BaseException, make: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    try:
        return bool(make(*args).args == error.args)
    except Exception:
        return False


def _without_own_frames(error: BaseException) -> BaseException:
    runner = os.path.dirname(os.path.dirname(__file__)) + os.sep
    while error.__traceback__ and error.__traceback__.tb_frame.f_code.co_filename.startswith(runner):
        if error.__traceback__.tb_next is None:
            break
        error.__traceback__ = error.__traceback__.tb_next
    return error
