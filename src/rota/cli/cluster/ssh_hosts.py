"""`rota nodes ping` and `rota nodes exec`: a list of hosts over SSH, with no agent and no cluster."""

import math
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import click
from msgspec import Struct

from rota.cli.printing import json_option, print_json
from rota.errors import RotaError, UnreachableError, UsageError
from rota.model.text import plain
from rota.model.units import format_duration, parse_duration

_hosts_option = click.option(
    "--hosts", multiple=True, metavar="HOSTS", help="A pattern like 'ws[01-40]', @FILE or '!COMMAND'."
)
_exclude_option = click.option(
    "--exclude", multiple=True, metavar="HOSTS", help="Leave these out. Takes the same forms."
)


class _Outcome(Struct, frozen=True):
    state: Literal["ok", "failed", "timed_out", "unreachable"]
    exit_code: int | None = None
    stdout: str = ""
    stderr: str = ""
    error: str | None = None


@click.command()
@click.argument("patterns", metavar="[HOSTS]...", nargs=-1)
@_hosts_option
@_exclude_option
@json_option
def ping(patterns: tuple[str, ...], hosts: tuple[str, ...], exclude: tuple[str, ...], as_json: bool) -> None:
    """Check that hosts can be reached over SSH.

    Exits with 1 if any cannot.
    """
    _report(_run_everywhere(hosts + patterns, exclude, "true", 30), as_json)


@click.command("exec", context_settings={"allow_interspersed_args": False})
@_hosts_option
@_exclude_option
@click.option(
    "--timeout", default="30s", show_default=True, metavar="TIME", help="Stop the command after this."
)
@json_option
@click.argument("command", nargs=-1, required=True)
def exec_(
    hosts: tuple[str, ...], exclude: tuple[str, ...], timeout: str, as_json: bool, command: tuple[str, ...]
) -> None:
    """Run a command on hosts over SSH, and group identical output.

    A single argument is a line for sh. Several are a program and its arguments, passed as they are.
    Exits with 1 if the command fails on any host.

    \b
        rota nodes exec --hosts 'ws[01-40]' -- Rscript --version
        rota nodes exec --hosts @lab.txt -- 'df -h /tmp | tail -1'
    """
    timeout_s = parse_duration(timeout)
    shell = shlex.join(["sh", "-c", command[0] if len(command) == 1 else shlex.join(command)])
    # sshd does not stop a command whose client has gone, so the host keeps the time as well.
    script = f"timeout -k 1 9 true 2> /dev/null && exec timeout -k 2 {math.ceil(timeout_s) + 1} {shell}\nexec {shell}"
    _report(_run_everywhere(hosts, exclude, script, timeout_s, with_profile=True), as_json)


def _run_everywhere(
    sources: Sequence[str],
    exclude: Sequence[str],
    script: str,
    timeout_s: float,
    *,
    with_profile: bool = False,
) -> dict[str, _Outcome]:
    import tempfile

    from rota.ssh import profiles
    from rota.ssh.hosts import host_name, resolve
    from rota.ssh.logins import Logins, TimedOutError
    from rota.ssh.parallel import each

    if not sources:
        raise UsageError("no hosts are given", "name them, as in --hosts 'ws[01-40]'")
    targets = resolve(sources, exclude)

    def visit(target: str) -> _Outcome:
        try:
            # On stdin, which keeps the variables out of `ps`.
            settings = profiles.read(logins, target).script.encode() if with_profile else b""
            done = logins.run(target, f'eval "$(cat)"\n{script}', stdin=settings, timeout_s=timeout_s)
        except TimedOutError:
            return _Outcome("timed_out", error=f"still running after {format_duration(timeout_s)}")
        except RotaError as error:
            # Without the host's name, so that hosts which fail alike are grouped.
            said = error.message.removeprefix(f"cannot log in to {target}: ")
            said = re.sub(rf"(?<![\w.-]){re.escape(host_name(target))}(?![\w.-])", "HOST", said)
            return _Outcome("unreachable" if isinstance(error, UnreachableError) else "failed", error=said)
        finally:
            logins.close(target)
        stdout, stderr = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
        return _Outcome("failed" if done.returncode else "ok", done.returncode, stdout, stderr)

    # Not under TMPDIR, which can be too long for a socket's name.
    with tempfile.TemporaryDirectory(prefix="rota-", dir="/tmp", ignore_cleanup_errors=True) as directory:
        logins = Logins(Path(directory), interactive=sys.stdin is not None and sys.stdin.isatty())
        try:
            outcomes = each(visit, targets)
        finally:
            logins.close_all()
    return {
        target: _Outcome("failed", error=outcome.message) if isinstance(outcome, RotaError) else outcome
        for target, outcome in zip(targets, outcomes, strict=True)
    }


def _report(outcomes: dict[str, _Outcome], as_json: bool) -> None:
    from msgspec.structs import asdict

    from rota.ssh.hosts import fold

    groups: dict[_Outcome, list[str]] = defaultdict(list)
    for target, outcome in outcomes.items():
        groups[outcome].append(target)
    ordered = sorted(groups.items(), key=lambda group: (group[0].state != "ok", -len(group[1])))
    if as_json:
        print_json([{"hosts": targets, **asdict(outcome)} for outcome, targets in ordered])
    else:
        for outcome, targets in ordered:
            count = f" ({len(targets):,})" if len(targets) > 1 else ""
            click.echo(plain(f"{fold(targets)}{count}: {_headline(outcome)}"))
            for line in outcome.stdout.splitlines() + outcome.stderr.splitlines():
                click.echo(f"  {plain(line.expandtabs())}")
    if any(outcome.state != "ok" for outcome in groups):
        sys.exit(1)


def _headline(outcome: _Outcome) -> str:
    if outcome.error:
        return f"{outcome.state.replace('_', ' ')}: {outcome.error}"
    return f"exit code {outcome.exit_code}" if outcome.exit_code else "ok"


COMMANDS = (ping, exec_)
