"""What `mpirun` calls in place of ssh: `rsh [OPTION...] HOST WORD...`. The words are shell code."""

import fcntl
import itertools
import sys

from rota.errors import RotaError, UsageError
from rota.host.steps.ranks import Rank
from rota.host.steps.running import Step
from rota.host.steps.task_directory import TaskDirectory
from rota.model.text import listed

_FAILED = 255  # as from ssh


def main() -> None:
    directory = TaskDirectory.of_own_task()
    assert directory
    name, *words = itertools.dropwhile(lambda word: word.startswith("-"), sys.argv[1:])
    try:
        with directory.in_transit.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            rank = Rank(_node_named(directory, name), reads_input=True)
            failure = Step(directory, ["/bin/sh", "-c", " ".join(words)], [rank], for_mpi=True).run()
    except RotaError as error:
        print(f"rota: {error}", file=sys.stderr)
        sys.exit(_FAILED)
    sys.exit(failure.exit_code if failure else 0)


def _node_named(directory: TaskDirectory, name: str) -> int:
    for index, host in enumerate(directory.hosts):
        if name in (host.name, host.node):
            return index
    raise UsageError(
        f"{name} is none of this task's nodes", f"it has {listed([each.name for each in directory.hosts])}"
    )
