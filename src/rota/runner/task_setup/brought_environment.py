"""The submitter's Python environment, on an SSH host to which the job's client has brought it."""

import os
import re
from typing import NamedTuple

from rota.model.jobs.environment import BROUGHT
from rota.model.jobs.task_spec import TaskSpec


class Brought(NamedTuple):
    original: str
    here: str  # the same, if the host shares that disk

    @classmethod
    def of(cls, spec: TaskSpec) -> "Brought | None":
        if spec.ssh_hosts and spec.ssh_hosts.environment and BROUGHT in os.environ:
            return cls(spec.ssh_hosts.environment, os.environ[BROUGHT])
        return None

    @property
    def variables(self) -> dict[str, str]:
        """A copy has all that the original finds, and the host's ~/.local would hide some of it."""
        return {} if self.here == self.original else {"PYTHONNOUSERSITE": "1"}

    def translate(self, text: str) -> str:
        return re.sub(rf"(?<![\w.-]){re.escape(self.original)}(?![\w.-])", lambda _: self.here, text)

    def links_in(self, directory: str) -> dict[str, str]:
        """For a copy of the submit directory, so that `.venv/bin/python` and `.venv/bin/activate` are there."""
        return {os.path.relpath(self.original, directory): self.here}
