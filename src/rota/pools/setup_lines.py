"""The shell lines that run a pool's `setup` on a machine.

A task starts from its submitter's variables, and not from the machine's. So the shell records its state before and
after the setup, and the agent gives each task the difference: see `agent.slots.machine_setup`.
"""

import re
import shlex
from collections.abc import Iterable, Sequence

from rota.model.jobs.environment import AFTER_SETUP, BEFORE_SETUP

# The command line brings the NUL that ends the limits. It is all packed, since a variable holds 128 KiB and no NUL.
# The setup may have changed the PATH.
_STATE = "umask; /bin/cat /proc/self/limits /proc/self/cmdline /proc/self/environ"
_RECORD = f"{{ {_STATE}; }} | command -p gzip | command -p base64"
_START = r"(?:^|[;&\n])\s*"  # of a command
_LOADS = re.compile(_START + r"(?:module\s+(?:load|add)|ml(?:\s+load)?)((?:[ \t]+\w[\w./+-]*)+)")
_EXPORTS = re.compile(_START + r"export\s+([A-Za-z_]\w*)=([^;&\n]*)")
_OF_AN_ACTIVE_ENVIRONMENT = "CONDA_SHLVL CONDA_PREFIX CONDA_DEFAULT_ENV VIRTUAL_ENV"


def recorded(commands: Sequence[str], lines: Iterable[str]) -> list[str]:
    """`lines` run the `commands`."""
    if not commands:
        return []
    text = "\n".join(commands)
    # Conda changes nothing when it is asked for the environment that is active.
    forget = [f"unset {_OF_AN_ACTIVE_ENVIRONMENT}"] if re.search(r"\bactivate\b", text) else []
    return [
        *forget,
        f'rota_before="$({_undoing(text)}{_RECORD})"',
        *lines,
        f'export {AFTER_SETUP}="$({_RECORD})" {BEFORE_SETUP}="$rota_before"',
    ]


def checked(commands: Sequence[str]) -> list[str]:
    """Each command runs by itself, and ends the shell if it fails."""

    def line(command: str) -> str:
        failure = shlex.quote(f"this setup line failed: {command}")
        return f"eval {shlex.quote(command)} < /dev/null || {{ printf '%s\\n' {failure} >&2; exit 1; }}"

    return recorded(commands, map(line, commands))


def before(commands: Sequence[str], argv: Sequence[str], shell: str) -> list[str]:
    """A command line that runs them, and then becomes `argv`."""
    if not commands:
        return list(argv)
    return [shell, "-c", "\n".join([*checked(commands), 'exec "$@"']), shell, *argv]


def _undoing(text: str) -> str:
    """A machine has the server's variables, whose shell may have done the same. That must still count as a change."""
    steps = [f"module unload{names} > /dev/null 2>&1 || :" for names in _LOADS.findall(text)]
    for name, value in _EXPORTS.findall(text):
        if not re.search(rf"\$\{{?{name}\b", value):
            steps.append(f"unset {name}")
    return "".join(f"{step}; " for step in steps)
