"""The processes of a step: where their output goes, and their numbers in the variables that PyTorch and others read."""

import os
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from rota.model.jobs import environment
from rota.model.jobs.dialects import STEP_MARKER
from rota.model.jobs.tasks import Stream
from rota.wire.steps import Host

_KEPT_BYTES = 8 << 10
_LONGEST_LINE_BYTES = 256 << 10
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")


@dataclass
class Rank:
    """One process of a step."""

    node: int  # among the task's
    env: dict[str, str] = field(default_factory=dict)
    gpus: list[int] | None = None
    reads_input: bool = False
    input_file: str | None = None
    label: str = ""  # before each line of its output
    outputs: dict[Stream, int] = field(default_factory=lambda: {Stream.STDOUT: 1, Stream.STDERR: 2})
    last_errors: bytes = b""
    _unfinished: dict[Stream, bytes] = field(default_factory=dict)

    def write(self, stream: Stream, data: bytes, *, by_lines: bool) -> None:
        """With no data, what has been held back."""
        if stream is Stream.STDERR:
            self.last_errors = (self.last_errors + data)[-_KEPT_BYTES:]
        if by_lines:
            data = self._whole_lines(stream, data)
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self.outputs[stream], rest) :]

    def _whole_lines(self, stream: Stream, more: bytes) -> bytes:
        data = self._unfinished.pop(stream, b"") + more
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if more and len(data) - end < _LONGEST_LINE_BYTES:
            data, self._unfinished[stream] = data[:end], data[end:]
        elif self.label and data[end:]:
            data += b"\n"
        return b"".join(self.label.encode() + line for line in _LINE.findall(data)) if self.label else data


def on_each(hosts: Sequence[Host], count: int) -> list[Rank]:
    """For --ranks. The first gets the input, and the node's threads are shared out."""
    world = count * len(hosts)
    threads = environment.filled_in(os.environ)
    return [
        Rank(
            node,
            env={
                "RANK": str(node * count + local),
                "WORLD_SIZE": str(world),
                "LOCAL_RANK": str(local),
                "LOCAL_WORLD_SIZE": str(count),
                **of_node(node),
                **dict.fromkeys(threads, str(max(host.cpus // count, 1))),
            },
            reads_input=not (node or local),
            label=f"{node * count + local}: " if world > 1 else "",
        )
        for node, host in enumerate(hosts)
        for local in range(count)
    ]


def one_on_each(hosts: Sequence[Host]) -> list[Rank]:
    """For torchrun, which starts the ranks itself and marks their output."""
    threads = environment.filled_in(os.environ)
    return [
        Rank(node, of_node(node) | dict.fromkeys(threads, str(max(host.cpus // (host.gpus or 1), 1))))
        for node, host in enumerate(hosts)
    ]


def of_node(node_rank: int) -> dict[str, str]:
    return dict.fromkeys(("NODE_RANK", "PET_NODE_RANK"), str(node_rank))


def is_in_step() -> bool:
    return "PET_NODE_RANK" in os.environ or STEP_MARKER in os.environ


def spread(processes: int, nodes: int) -> list[int]:
    """As evenly as can be, with the most on the first."""
    each, rest = divmod(processes, nodes)
    return [each + (node < rest) for node in range(nodes)]


def execute(argv: Sequence[str]) -> NoReturn:
    """Raises OSError."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would too
        signal.signal(number, signal.SIG_DFL)
    os.execvp(argv[0], list(argv))
