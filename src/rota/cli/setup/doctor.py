"""`rota doctor`."""

import sys

import click

from rota.cli.printing import json_option, print_json
from rota.client.api.client import Client
from rota.errors import RotaError
from rota.model.cluster.checkups import Finding, Level
from rota.model.text import plain
from rota.model.units import counted

_COLOURS = {Level.OK: "green", Level.WARNING: "yellow", Level.FAULT: "red"}


@click.command()
@click.argument("directories", metavar="[DIR]...", nargs=-1, type=click.Path(exists=True, file_okay=False))
@json_option
def doctor(directories: tuple[str, ...], as_json: bool) -> None:
    """Check this machine and the cluster, and say what to mend.

    Nodes are asked whether they share each DIR, or else your home and this directory. For an admin it checks all
    users' accounts. It starts no cluster, and exits with 1 if it finds a fault.
    """
    try:
        client = Client()
    except RotaError as error:
        findings = [Finding("settings", Level.FAULT, error.message, error.hint)]
    else:
        findings = client.doctor(*directories)
    if as_json:
        print_json(findings)
    else:
        _print(findings)
    if any(finding.level is Level.FAULT for finding in findings):
        sys.exit(1)


def _print(findings: list[Finding]) -> None:
    """The worst come last, where they stay on the screen."""
    width = max(len(finding.check) for finding in findings)
    for finding in sorted(findings, key=lambda finding: list(Level).index(finding.level)):
        level = click.style(finding.level.ljust(7), fg=_COLOURS[finding.level])
        click.echo(f"{level}  {finding.check.ljust(width)}  {plain(finding.message)}")
        if finding.hint:
            click.echo(f"{'':{width + 11}}hint: {plain(finding.hint)}")
    faults = sum(finding.level is Level.FAULT for finding in findings)
    click.echo(f"{counted(faults, 'fault')} to mend" if faults else "no fault found")
