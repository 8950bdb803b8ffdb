"""The files of a cluster that are not in its database. With a standby they lie where both servers see them."""

import contextlib
import filecmp
import os
import shutil
from pathlib import Path

from rota.errors import RefusedError
from rota.host.home import Home

_DIRECTORIES = ("blobs", "pools")
_FILES = ("tls.pem", "tasks.key", "cluster.id")


def share(home: Home, storage: Path) -> None:
    """Leave links in the home. What it holds moves to the storage, unless that has its own."""
    if not storage.is_dir():  # one that is not mounted must not pass for an empty one
        raise RefusedError(f"the storage {storage} is not a directory", "create it, or mount it")
    try:
        for name in (*_DIRECTORIES, *_FILES):
            own = home.path / name
            shared = storage / name
            if name in _DIRECTORIES:
                shared.mkdir(mode=0o700, exist_ok=True)
            if own.resolve() == shared.resolve():
                continue
            _copy(own, shared)
            if own.is_file() and not filecmp.cmp(own, shared, shallow=False):
                own.replace(own.with_name(f"{name}.unshared"))
            elif own.is_dir() and not own.is_symlink():
                shutil.rmtree(own)
            own.unlink(missing_ok=True)
            own.symlink_to(shared)
    except OSError as error:
        raise RefusedError(f"cannot use the storage {storage}: {error}") from None


def copy_files(home: Home, target: Path) -> None:
    """The settings get another name, or a server in the copy would use the live database and pools."""
    for name in (*_DIRECTORIES, *_FILES):
        _copy(home.path / name, target / name)
    _copy(home.settings, target / "rota.toml.saved")


def _copy(source: Path, target: Path) -> None:
    """Synced, replacing nothing, and passing over what has just been deleted."""
    with contextlib.suppress(FileNotFoundError):
        if source.is_dir():
            target.mkdir(mode=0o700, exist_ok=True)
            for path in source.iterdir():
                _copy(path, target / path.name)
        elif source.is_file() and not target.exists():
            partial = Path(shutil.copy2(source, target.with_name(f"{target.name}.copying")))
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(target)
