"""A slot's standard output and error, read into the journal up to a limit for each attempt."""

import os
import time
from dataclasses import dataclass

from rota.model.jobs.tasks import Stream
from rota.model.units import format_size
from rota.runner.reports.journal import Journal
from rota.wire.slots import Wrote

_READ_BYTES = 1 << 16
_TAIL_BYTES = 1 << 16
_PAUSE_S = 0.02  # after a small read, so that a chatty task makes few pieces
_MOST_READS = 32  # of one drain, in case something still writes; a pipe holds at most 1 MiB


@dataclass
class _Written:
    size_bytes: int = 0
    line_open: bool = False
    tail: bytes = b""  # the end of what came after the limit


class Capture:
    def __init__(self, journal: Journal, limit_bytes: int) -> None:
        self.paused_until = 0.0
        self.readers: dict[int, Stream] = {}
        self._writers: dict[Stream, int] = {}
        for stream in Stream:
            reader, self._writers[stream] = os.pipe()
            os.set_blocking(reader, False)
            self.readers[reader] = stream
        self._journal, self._limit_bytes = journal, limit_bytes
        self._attempt: tuple[int, int] | None = None  # batch and task
        self._written: dict[Stream, _Written] = {}

    def writer(self, stream: Stream) -> int:
        os.set_blocking(self._writers[stream], True)  # whatever the last task made of it
        return self._writers[stream]

    def is_paused(self, now: float) -> bool:
        if self.paused_until <= now and self._journal.is_congested:
            self.paused_until = now + _PAUSE_S * 10
        return self.paused_until > now

    def read(self, reader: int, attempt: tuple[int, int] | None) -> bool:
        """Read once, for this batch and task. What is written between attempts is dropped."""
        try:
            data = os.read(reader, _READ_BYTES)
        except BlockingIOError:
            return False
        self.paused_until = time.monotonic() + _PAUSE_S if len(data) < _READ_BYTES // 16 else 0.0
        if attempt:
            self._turn_to(attempt)
            self._keep(self.readers[reader], data)
        return True

    def drain(self, attempt: tuple[int, int] | None) -> None:
        for reader in self.readers:
            for _ in range(_MOST_READS):
                if not self.read(reader, attempt):
                    break

    def finish_before(self, stop: int) -> None:
        """Write out what is held back for a task before `stop`, whose ending comes next."""
        if self._attempt and self._attempt[1] < stop:
            self._finish()

    def note(self, attempt: tuple[int, int], text: str) -> None:
        """Tell the user something about an attempt, in its standard error."""
        self._turn_to(attempt)
        self._note(text)

    def add(self, attempt: tuple[int, int], data: bytes) -> None:
        """Output that did not come through the pipes."""
        self._turn_to(attempt)
        for first in range(0, len(data), _READ_BYTES):
            self._keep(Stream.STDOUT, data[first : first + _READ_BYTES])

    def _turn_to(self, attempt: tuple[int, int]) -> None:
        if attempt != self._attempt:
            self._finish()
            self._attempt = attempt

    def _keep(self, stream: Stream, data: bytes) -> None:
        written = self._written.setdefault(stream, _Written())
        room = max(self._limit_bytes - written.size_bytes, 0)
        written.size_bytes += len(data)
        if room:
            self._add(stream, data[:room])
        if len(data) > room:
            if not written.tail:
                limit = format_size(self._limit_bytes)
                self._note(f"{stream} passed the limit of {limit}, so only its end is kept from here on")
            written.tail = (written.tail + data[room:])[-_TAIL_BYTES:]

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
        self._attempt, self._written = None, {}

    def _note(self, text: str) -> None:
        newline = "\n" if self._written.get(Stream.STDERR, _Written()).line_open else ""
        self._add(Stream.STDERR, f"{newline}[rota: {text}]\n".encode(errors="backslashreplace"))

    def _add(self, stream: Stream, data: bytes) -> None:
        assert self._attempt
        self._written.setdefault(stream, _Written()).line_open = not data.endswith(b"\n")
        self._journal.add(Wrote(*self._attempt, stream, data))
