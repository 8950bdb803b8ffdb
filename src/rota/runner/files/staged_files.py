"""The files that a job's client has sent to this node, and the arguments of its setup here."""

from pathlib import Path

from rota import inside
from rota.model.jobs.node_setup import NodeUse, SentFile
from rota.model.jobs.task_spec import Python
from rota.runner.program import CannotStartError
from rota.runner.slot_directory import SlotConfig


class StagedFiles:
    def __init__(self, directory: Path, python: Python, config: SlotConfig) -> None:
        self.directory = directory
        self.use: NodeUse | None = None
        self.is_due = True  # `provide` has work to do
        self._python = python
        self._config = config
        self._placed: dict[str, SentFile] = {}

    @property
    def setup_args(self) -> str | None:
        return (self.use and self.use.args) or self._python.setup_args

    def update(self, use: NodeUse) -> None:
        """Another round is for the slots that come after this one."""
        if not self.use or (use.round == self.use.round and use.version > self.use.version):
            self.use = use
            self.is_due = True

    def provide(self) -> None:
        for_this_node = self.use.files if self.use else ()
        wanted = {file.name: file for file in (*self._python.files, *for_this_node)}
        try:
            self.directory.parent.mkdir(mode=0o700, exist_ok=True)
            self.directory.mkdir(exist_ok=True)
            for name, file in wanted.items():
                if self._placed.get(name) != file:
                    with open(f"{self._config.blobs}/{file.blob}", "rb") as source:
                        inside.place(source, self.directory / name, file.mode)
                    self._placed[name] = file
        except OSError as error:
            raise CannotStartError(f"its files cannot be set up on {self._config.node}: {error}") from None
        self.is_due = False
