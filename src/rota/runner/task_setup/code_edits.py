"""Which files of a command's code have been edited since the submit. They are looked at before each task in place."""

import os

from rota.model.files.code_versions import CodeFile


class CodeEdits:
    def __init__(self, directory: str, files: tuple[CodeFile, ...]) -> None:
        self._directory = directory
        self._files = files
        # By path and time, so that each version is read once.
        self._verdicts: dict[tuple[str, int], bool] = {}

    def now(self) -> tuple[str, ...]:
        return tuple(file.path for file in self._files if self._differs(file))

    def _differs(self, file: CodeFile) -> bool:
        path = os.path.join(self._directory, file.path)
        try:
            status = os.stat(path)
            if status.st_size != file.size_bytes or status.st_ctime_ns == file.changed_ns:
                return status.st_size != file.size_bytes
            version = path, status.st_ctime_ns
            if version not in self._verdicts:
                import hashlib

                with open(path, "rb") as opened:
                    self._verdicts[version] = hashlib.file_digest(opened, "sha256").hexdigest() != file.digest
            return self._verdicts[version]
        except OSError:  # it may lie outside the directory, where this node has nothing
            return not file.path.startswith(os.pardir)
