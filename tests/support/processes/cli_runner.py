"""`rota` commands in the test's own process, through click's runner."""

import contextlib
import os
import sys
import threading
from unittest import mock

from click.testing import CliRunner

from rota.net import silence

# These replace their process, take it over, or hand its descriptors on.
_COMMANDS_OF_A_PROCESS = {"server", "agent", "dispy", "attach", "top", "shell", "db"}
_OPTIONS_OF_A_PROCESS = {"--pty", "--hosts", "-"}


def can_run(args, input):
    """The runner swaps the directory, the environment and the standard streams of the whole process."""
    if threading.current_thread() is not threading.main_thread() or not args or input:
        return False
    return args[0] not in _COMMANDS_OF_A_PROCESS and _OPTIONS_OF_A_PROCESS.isdisjoint(args)


def run(args, *, cwd, env):
    """The exit status, and the bytes of standard output and standard error."""
    from rota.cli.main import rota

    with (
        open(os.devnull, "rb") as nothing,
        contextlib.chdir(cwd),
        mock.patch.object(os, "_exit", sys.exit),
        mock.patch.object(silence, "_warned", set()),  # a process shows each warning once
    ):
        result = CliRunner().invoke(rota, args, nothing, env, catch_exceptions=False, prog_name="rota")
    return result.exit_code, result.stdout_bytes, result.stderr_bytes
