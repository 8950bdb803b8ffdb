"""`qrsh`: a shell on a node, or one command there."""

from rota.client.terminal import interactive
from rota.compat.shims import attending, submitting
from rota.compat.shims.gridengine import qsub
from rota.directives import gridengine
from rota.directives.options import Option, Said, flag, idle, refused, yes_or_no
from rota.errors import UsageError
from rota.model.jobs.dialects import Dialect

_TABLE = gridengine.table(
    Option("-pty", "terminal", yes_or_no),
    flag("-noshell", "through_shell", False),
    *idle("-verbose", takes=0),
    *refused("-t, -inherit, -nostdin", "rota's qrsh starts a new job of one task"),
    *refused("-verify, -w, -sync, -terse", "it is for qsub"),
)


def run(words: list[str]) -> int:
    typed = Said()
    rest = _TABLE.parse(words, typed)
    if not typed.get("binary", True):
        raise UsageError("-b n cannot be honoured: rota's qrsh runs a command", "give a script to qsub")
    qsub.name_after(typed, rest or ["QRLOGIN"])
    command = rest or [interactive.own_shell(), "-l"]
    if rest and typed.get("through_shell", True):  # its words are joined, and a shell splits them again
        command = [typed.get("shell", "/bin/sh"), "-c", " ".join(rest)]
    made, said = submitting.draft(Dialect.GRID_ENGINE, typed, command)
    made.change_policy(again_on=None, hold_on=None)
    return attending.attend(made, terminal=said.get("terminal", not rest))
