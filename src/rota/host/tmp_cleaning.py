"""Keeping files that are in use from the cleaning of /tmp, which goes by their age."""

import fcntl
import os
import time
from pathlib import Path


def keep_from_cleaning(directory: str | Path) -> int | None:
    """systemd-tmpfiles leaves alone all that is under a locked directory. This lock lasts with its descriptor."""
    try:
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return None
    for _ in range(100):  # the cleaner holds it while it looks inside
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.01)
        except OSError:
            break
        else:
            break
    return descriptor
