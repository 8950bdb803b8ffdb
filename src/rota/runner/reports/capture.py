"""A slot's standard output and error, read into the journal up to a limit for each attempt."""

import os
import time
from typing import NamedTuple

from msgspec import Struct

from rota.model.jobs.tasks import Stream
from rota.model.units import format_size
from rota.runner.reports.error_lines import END_BYTES
from rota.runner.reports.journal import Journal
from rota.wire.slots import Wrote

_READ_BYTES = 1 << 16
_SMALL_READ_BYTES = 1 << 12
_TAIL_BYTES = 1 << 16
_PAUSE_S = 0.02  # after a small read, so that a chatty task makes few pieces
_CONGESTED_PAUSE_S = 0.2
_MOST_READS = 32  # of one drain, in case something still writes; a pipe holds at most 1 MiB


class Attempt(NamedTuple):
    batch: int
    task: int


class _Written(Struct):
    size_bytes: int = 0
    line_open: bool = False
    tail: bytes = b""  # the end of what came after the limit
    end: bytes = b""  # of all that it wrote


class Capture:
    def __init__(self, journal: Journal, limit_bytes: int) -> None:
        self.paused_until = 0.0
        self.readers: dict[int, Stream] = {}
        self._writers: dict[Stream, int] = {}
        for stream in Stream:
            reader, self._writers[stream] = os.pipe()
            os.set_blocking(reader, False)
            self.readers[reader] = stream
        self._journal = journal
        self._limit_bytes = limit_bytes
        self._attempt: Attempt | None = None
        self._written: dict[Stream, _Written] = {}

    def writer(self, stream: Stream) -> int:
        os.set_blocking(self._writers[stream], True)  # whatever the last task made of it
        return self._writers[stream]

    def is_paused(self, now: float) -> bool:
        if self.paused_until <= now and self._journal.is_congested:
            self.paused_until = now + _CONGESTED_PAUSE_S
        return self.paused_until > now

    def read(self, reader: int, attempt: Attempt | None) -> bool:
        """Read once. What is written between attempts is dropped."""
        try:
            data = os.read(reader, _READ_BYTES)
        except BlockingIOError:
            return False
        self.paused_until = time.monotonic() + _PAUSE_S if len(data) < _SMALL_READ_BYTES else 0.0
        if attempt:
            self._turn_to(attempt)
            self._keep(self.readers[reader], data)
        return True

    def drain(self, attempt: Attempt | None) -> None:
        for reader in self.readers:
            for _ in range(_MOST_READS):
                if not self.read(reader, attempt):
                    break

    def finish_before(self, stop: int) -> None:
        """Write out what is held back for a task before `stop`, whose ending comes next."""
        if self._attempt and self._attempt.task < stop:
            self._finish()

    def end_of(self, stream: Stream) -> bytes:
        """The last that the present attempt has written."""
        return self._written[stream].end if stream in self._written else b""

    def note(self, attempt: Attempt, text: str) -> None:
        """Tell the user something about an attempt, in its standard error."""
        self._turn_to(attempt)
        self._note(text)

    def add(self, attempt: Attempt, data: bytes) -> None:
        """Output that did not come through the pipes."""
        self._turn_to(attempt)
        for first in range(0, len(data), _READ_BYTES):
            self._keep(Stream.STDOUT, data[first : first + _READ_BYTES])

    def _turn_to(self, attempt: Attempt) -> None:
        if attempt != self._attempt:
            self._finish()
            self._attempt = attempt

    def _keep(self, stream: Stream, data: bytes) -> None:
        written = self._written.setdefault(stream, _Written())
        left_bytes = max(self._limit_bytes - written.size_bytes, 0)
        written.size_bytes += len(data)
        written.end = (written.end + data[-END_BYTES:])[-END_BYTES:]
        if left_bytes:
            self._add(stream, data[:left_bytes])
        if len(data) > left_bytes:
            if not written.tail:
                limit = format_size(self._limit_bytes)
                self._note(f"{stream} passed the limit of {limit}, so only its end is kept from here on")
            written.tail = (written.tail + data[left_bytes:])[-_TAIL_BYTES:]

    def _finish(self) -> None:
        for stream, written in list(self._written.items()):
            if written.tail:
                self._add(stream, written.tail)
                if left_out := written.size_bytes - self._limit_bytes - len(written.tail):
                    hint = f"--{stream} FILE keeps all of it"
                    self._note(f"{format_size(left_out)} of {stream} was left out over the limit; {hint}")
        for stream, written in self._written.items():
            if written.line_open:
                self._add(stream, b"")
        self._attempt = None
        self._written = {}

    def _note(self, text: str) -> None:
        newline = "\n" if self._written.get(Stream.STDERR, _Written()).line_open else ""
        self._add(Stream.STDERR, f"{newline}[rota: {text}]\n".encode(errors="backslashreplace"))

    def _add(self, stream: Stream, data: bytes) -> None:
        assert self._attempt
        self._written.setdefault(stream, _Written()).line_open = not data.endswith(b"\n")
        self._journal.add(Wrote(*self._attempt, stream, data))
