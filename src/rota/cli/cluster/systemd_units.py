"""systemd units for the daemons."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import click

_WORD = r'"(?:[^"\\]|\\.)*"'
_UNIT = """\
[Unit]
Description=rota {daemon}
Wants=network-online.target
After=network-online.target remote-fs.target

[Service]
Environment={home}
ExecStart={command}
Restart=on-failure
RestartSec=2
# Stop only the daemon. Tasks run on, and the next start adopts them.
KillMode=process
{more}
[Install]
WantedBy={target}
"""
_FOR_USER = """\
# Save this as ~/.config/systemd/user/rota-{daemon}.service, and then run:
#   systemctl --user enable --now rota-{daemon} && loginctl enable-linger"""
_FOR_SYSTEM = """\
# Save this as /etc/systemd/system/rota-{daemon}.service, and then run:
#   systemctl enable --now rota-{daemon}"""
_AGENT = """\
# A task that runs out of memory must not take the agent with it.
OOMPolicy=continue
Delegate=yes
# A task gets its submitter's limits, up to these.
LimitNOFILE=131072
LimitMEMLOCK=infinity
LimitSTACK=infinity
TasksMax=infinity
"""


class Installed(NamedTuple):
    home: Path
    arguments: list[str]


def arguments(command: click.Command, values: Mapping[str, Any]) -> list[str]:
    """The options that give a command these values, and no token."""
    words = []
    for option in command.params:
        value = values[option.name or ""]
        if (
            isinstance(option, click.Option)
            and option.name != "print_unit"
            and value is not None
            and value is not False  # but 0 is a value
        ):
            for each in value if isinstance(value, tuple) else [value]:
                each = os.path.abspath(each) if isinstance(option.type, click.Path) else each
                words.append(option.opts[0] if each is True else f"{option.opts[0]}={each}")
    return words


def unit(daemon: str, home: str, argv: list[str]) -> str:
    return _UNIT.format(
        daemon=daemon,
        home=_quoted(f"ROTA_HOME={home}"),
        command=" ".join(_quoted(word).replace("$", "$$") for word in argv),
        more=_AGENT * (daemon == "agent"),
        target="multi-user.target" if os.geteuid() == 0 else "default.target",
    )


def for_current_command(daemon: str, home: str) -> str:
    """Headed by how to install it."""
    context = click.get_current_context()
    argv = [sys.executable, "-m", "rota", daemon, *arguments(context.command, context.params)]
    how = (_FOR_SYSTEM if os.geteuid() == 0 else _FOR_USER).format(daemon=daemon)
    return f"{how}\n{unit(daemon, home, argv)}"


def parse(text: str) -> Installed | None:
    """Only what `unit` has made."""
    found = re.search(rf"^Environment=({_WORD})\nExecStart=(.*)$", text, re.MULTILINE)
    if not found:
        return None
    words = [_unquoted(word.replace("$$", "$")) for word in re.findall(_WORD, found[2])]
    return Installed(Path(_unquoted(found[1]).removeprefix("ROTA_HOME=")), words[4:])


def prints_to_journal() -> bool:
    stdout = os.fstat(1)
    return os.environ.get("JOURNAL_STREAM") == f"{stdout.st_dev}:{stdout.st_ino}"


def _quoted(word: str) -> str:
    return '"{}"'.format(
        word.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("%", "%%")
    )


def _unquoted(word: str) -> str:
    return re.sub(r"\\(.)", lambda escape: escape[1].replace("n", "\n"), word[1:-1]).replace("%%", "%")
