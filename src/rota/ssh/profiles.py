"""Where a user's login on a host finds its tools.

sshd runs a command without reading ~/.profile and its kin. So the login shell is started apart, as for a person but
without a terminal, and prints its variables to a file. Whatever a profile does, it cannot break the agent.
Only variables that name places are taken: one like TZ or OMP_NUM_THREADS would change what a job computes.
"""

import shlex
from typing import NamedTuple

from rota.ssh.logins import Logins, TimedOutError

_TIMEOUT_S = 10  # for each of two tries
_OF_SESSION = frozenset(
    {"_", "HISTFILE", "HOME", "MAIL", "OLDPWD", "PWD", "SHELL", "SSH_AUTH_SOCK", "TEMP", "TMP", "TMPDIR"}
)
# The first try is interactive, since Debian's ~/.bashrc otherwise returns before conda's lines. The second is for
# profiles that then insist on a terminal. The command also waits on stdin, behind empty answers to any questions,
# for a profile that execs another shell. csh takes it only from there, since -l must be its only option.
_ASK = r"""
place=$(mktemp -d /tmp/rota-profile.XXXXXXXX) || exit
trap 'rm -rf "$place"' EXIT
dump=" exec /usr/bin/env -0 > $place/variables"
{ printf '%020d' 0 | tr 0 '\n'; echo "$dump"; } > "$place/input"
timeout -s KILL 9 true && limit="timeout -s KILL $timeout_s" || limit=
log_in() {
    rm -f "$place/variables"
    $limit "$SHELL" "$@" < "$place/input" > /dev/null 2>&1
    status=$?
    [ -s "$place/variables" ]
}
case $SHELL in
*csh) log_in -l ;;
*) log_in -l -i -c "$dump" || log_in -l -c "$dump" ;;
esac || exit $((status == 137 ? 137 : 1))
/usr/bin/env -0 || exit 1
printf '\0'; cat "$place/variables"
"""


class Profile(NamedTuple):
    variables: dict[str, str]
    trouble: str | None = None

    @property
    def script(self) -> str:
        """Lines for sh that set the variables, or say why they cannot."""
        if self.trouble:
            return f"echo {shlex.quote(f'rota: {self.trouble}')} >&2\n"
        return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in self.variables.items())


def read(logins: Logins, target: str) -> Profile:
    """What the profile adds to the variables of a bare command."""
    lost = "so what its profile puts on PATH is not found"
    too_slow = Profile({}, f"its login shell does not start within {_TIMEOUT_S} s, {lost}")
    try:
        done = logins.run(target, f"timeout_s={_TIMEOUT_S}{_ASK}", timeout_s=3 * _TIMEOUT_S)
    except TimedOutError:
        return too_slow
    if done.returncode == 137:
        return too_slow
    if done.returncode:
        return Profile({}, f"its login shell exits before it runs a command, {lost}")
    bare, logged_in = map(_variables_in, done.stdout.split(b"\0\0", 1))
    # A profile may have dropped what rota itself needs.
    places = [*logged_in.get("PATH", "").split(":"), *bare.get("PATH", "").split(":")]
    logged_in["PATH"] = ":".join(dict.fromkeys(filter(None, places)))
    changed = {name: value for name, value in logged_in.items() if value != bare.get(name)}
    return Profile({name: value for name, value in changed.items() if _names_places(name, value)})


def _variables_in(listing: bytes) -> dict[str, str]:
    settings = (each.partition("=") for each in listing.decode(errors="replace").split("\0"))
    return {name: value for name, _, value in settings}


def _names_places(name: str, value: str) -> bool:
    if name in _OF_SESSION or not (name.isascii() and name.isidentifier()):
        return False
    return any(part.startswith("/") and not part.startswith("//") for part in value.split(":"))  # but no URL
