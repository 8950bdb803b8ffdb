"""`rota dispy`."""

import os
import sys

import click

from rota.errors import UsageError


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("program", type=click.Path(readable=False))
@click.argument("arguments", metavar="[ARG]...", nargs=-1, type=click.UNPROCESSED)
def dispy(program: str, arguments: tuple[str, ...]) -> None:
    """Run a Python program that was written for dispy, unchanged.

    Its `import dispy` gives rota.dispy, so its jobs run on your cluster. The exit status is the program's.
    """
    from rota.compat.dispy.namespace import STAND_IN_PATH

    if not os.path.exists(program):
        raise UsageError(f"there is no program {program}")
    # A fresh Python, so that nothing of this one shows, and a variable, so that its children inherit it.
    path = os.pathsep.join(filter(None, [STAND_IN_PATH, os.environ.get("PYTHONPATH")]))
    os.execve(sys.executable, [sys.executable, "--", program, *arguments], os.environ | {"PYTHONPATH": path})
