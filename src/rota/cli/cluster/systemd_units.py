"""systemd units for the daemons."""

import os
import sys

import click

_UNIT = """\
{how}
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
WantedBy={target}"""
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


def unit(daemon: str, home: str) -> str:
    """A unit that runs the current command with the same options, and without any token."""
    context = click.get_current_context()
    words = [sys.executable, "-m", "rota", daemon]
    for option in context.command.params:
        value = context.params[option.name or ""]
        if (
            isinstance(option, click.Option)
            and option.name != "print_unit"
            and value is not None
            and value is not False  # but 0 is a value
        ):
            for each in value if isinstance(value, tuple) else [value]:
                each = os.path.abspath(each) if isinstance(option.type, click.Path) else each
                words.append(option.opts[0] if each is True else f"{option.opts[0]}={each}")
    command = " ".join(_quoted(word).replace("$", "$$") for word in words)
    system = os.geteuid() == 0
    return _UNIT.format(
        how=(_FOR_SYSTEM if system else _FOR_USER).format(daemon=daemon),
        daemon=daemon,
        home=_quoted(f"ROTA_HOME={home}"),
        command=command,
        more=_AGENT * (daemon == "agent"),
        target="multi-user.target" if system else "default.target",
    )


def prints_to_journal() -> bool:
    stdout = os.fstat(1)
    return os.environ.get("JOURNAL_STREAM") == f"{stdout.st_dev}:{stdout.st_ino}"


def _quoted(word: str) -> str:
    return '"{}"'.format(
        word.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("%", "%%")
    )
