"""Removing what tasks have left. Root never does this in a user's directory: it runs `main` instead."""

import contextlib
import os
import shutil
import sys


def remove_tree(path: str | os.PathLike[str]) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if os.path.isdir(path) and _open_up(path):  # a task left a directory that cannot be written to
        for parent, names, _ in os.walk(path):
            for name in names:
                _open_up(os.path.join(parent, name))
        shutil.rmtree(path, ignore_errors=True)


def _open_up(directory: str | os.PathLike[str]) -> bool:
    with contextlib.suppress(OSError):
        if not os.path.islink(directory):
            os.chmod(directory, 0o700)
            return True
    return False


def main() -> None:
    """Remove a tree as the account with this uid, gid and further groups."""
    from rota.runner.limits import privileges

    uid, gid, *groups = map(int, sys.argv[2:])
    privileges.drop(uid, gid, groups)
    remove_tree(sys.argv[1])
