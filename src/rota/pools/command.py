"""Machines from three programs of the site's own. docs/pools.md states what each is given and must print."""

import os
import shlex
import subprocess

from msgspec import Struct

from rota.errors import RefusedError, UnreachableError
from rota.model.cluster.pools import Phase, Sighting
from rota.pools import programs, setup_lines
from rota.pools.contract import Order, Place
from rota.pools.programs import Program, words


class Options(Struct, frozen=True, forbid_unknown_fields=True):
    launch: Program
    list: Program
    terminate: Program
    setup: tuple[str, ...] = ()
    rota: Program | None = None

    def __post_init__(self) -> None:
        for program in (self.launch, self.list, self.terminate, "rota" if self.rota is None else self.rota):
            words(program)


class Kind:
    def __init__(self, place: Place, options: Options) -> None:
        self._place, self._options = place, options

    def launch(self, order: Order) -> None:
        agent = shlex.join([*words(self._options.rota or self._place.rota), *order.arguments])
        setup = setup_lines.recorded(self._options.setup, self._options.setup)
        # In braces, so that a shell which reads this from a pipe has all of it before a set-up line can.
        script = "\n".join(["{", "set -e", *setup, f"exec {agent} <<'TOKEN'", order.token, "TOKEN", "}", ""])
        if (done := self._run(self._options.launch, order.name, script)).returncode:
            raise RefusedError(_complaint("launch", done))

    def list(self) -> list[Sighting]:
        if (done := self._run(self._options.list, self._place.prefix)).returncode:
            raise UnreachableError(_complaint("list", done))
        found = []
        for line in done.stdout.splitlines():
            name, phase, message = (*line.split(None, 2), "", "", "")[:3]
            if name.startswith(self._place.prefix):
                if phase.lower() not in ("", *Phase):
                    raise UnreachableError(
                        f"the list program printed {line[:200]!r}, not NAME {'|'.join(Phase)}"
                    )
                found.append(Sighting(name, name, Phase(phase.lower() or Phase.RUNNING), message.strip()))
        return found

    def terminate(self, machine: Sighting) -> None:
        if (done := self._run(self._options.terminate, machine.name)).returncode:
            raise UnreachableError(_complaint("terminate", done))

    def last_words(self, name: str) -> str:
        """There are none. It is terminated once more, in case the listing has overlooked it."""
        self.terminate(Sighting(name, name, Phase.ENDED))
        return ""

    def _run(self, program: Program, argument: str, script: str = "") -> subprocess.CompletedProcess[str]:
        spec = self._place.spec
        sizes = {
            "CPUS": spec.cpus,
            "GPUS": spec.gpus,
            "MEMORY_BYTES": spec.memory_bytes,
            "DISK_BYTES": spec.disk_bytes,
            "LIFETIME_S": spec.lifetime_s,
        }
        env = {f"ROTA_MACHINE_{name}": str(int(size)) for name, size in sizes.items() if size is not None}
        return programs.run(
            [*words(program), argument], input=script, env=os.environ | env | {"ROTA_POOL": spec.name}
        )


def _complaint(which: str, done: subprocess.CompletedProcess[str]) -> str:
    return f"the {which} program failed: {programs.complaint(done)}"
