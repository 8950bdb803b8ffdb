"""Giving up root for a user's account, for good."""

import ctypes
import os
from collections.abc import Sequence

_PR_SET_DUMPABLE = 4
_KEYCTL = {"x86_64": 250, "aarch64": 219, "riscv64": 219, "ppc64le": 271}  # libc has no wrapper for it
_JOIN_SESSION_KEYRING = 1


def drop(uid: int, gid: int, groups: Sequence[int]) -> None:
    """Afterwards the account can signal this process, but neither trace it nor look into it through /proc."""
    libc = ctypes.CDLL(None, use_errno=True)
    os.environ.clear()
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    if libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot close the process to its account")
    if number := _KEYCTL.get(os.uname().machine):  # root's keys would stay with whoever inherits its keyring
        libc.syscall(number, _JOIN_SESSION_KEYRING, None)
