"""`rota pools import`."""

from pathlib import Path

import click

from rota.cli.printing import json_option, note, print_json
from rota.errors import RefusedError

_path = click.Path(path_type=Path, readable=False)


@click.command("import")
@click.argument("resources", metavar="CLOUD_RESOURCES.CONF", type=_path)
@click.argument("settings", metavar="[CLOUD_SCHEDULER.CONF]", type=_path, required=False)
@click.option("--collector", metavar="HOST[:PORT]", help="HTCondor's central manager, as machines reach it.")
@click.option("--instance-types", metavar="NAME[=PRICE],...", help="For every cloud. A price is for an hour.")
@click.option("--image", help="For every cloud, and for jobs without +VMAMI.")
@json_option
def import_(resources: Path, settings: Path | None, as_json: bool, **given: str | None) -> None:
    """Print Cloud Scheduler's clouds as pools for rota.toml, and name what is not carried over.

    It needs no cluster, and changes nothing.
    """
    from rota.compat.cloud_scheduler.conversion import convert

    result = convert(resources, settings, **given)
    if as_json:
        print_json(result)
    else:
        click.echo(result.toml if result.pools else "", nl=False)
        for text in result.notes:
            note(text)
    if not result.pools:
        raise RefusedError(f"no cloud in {resources} could become a pool")
