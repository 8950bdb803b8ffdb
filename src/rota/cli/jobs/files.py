"""`rota fetch` and `rota rm`."""

import sys

import click

from rota.cli.arguments import one_job
from rota.cli.printing import json_option, note, note_error, print_json
from rota.client.api.client import Client
from rota.errors import NotFoundError, RefusedError, UsageError
from rota.model.units import counted


@click.command()
@one_job
@click.option(
    "--to", type=click.Path(file_okay=False), help="Put them here.  [default: the submit directory]"
)
@click.option("--overwrite", is_flag=True, help="Replace local files that differ, and keep no copy.")
@json_option
def fetch(job: str, to: str | None, overwrite: bool, as_json: bool) -> None:
    """Get the files that tasks wrote in snapshots.

    They come by themselves where they can. This gets them again, elsewhere, or when they could not.
    """
    fetched = Client().fetch(job, to, overwrite=overwrite)
    for line in (*fetched.notes(), fetched.summary()):
        note(line)
    if as_json:
        print_json(fetched)
    sys.exit(int(bool(fetched.skipped)))


@click.command()
@click.argument("jobs", metavar="[JOB...]", nargs=-1)
@click.option("--older-than", metavar="AGE", help="All your jobs that ended longer ago than this, like 30d.")
@json_option
def rm(jobs: tuple[str, ...], older_than: str | None, as_json: bool) -> None:
    """Delete what the server keeps of finished jobs.

    That is their output, results and files. Their usage stays on record, and nothing in your directories is
    touched.
    """
    if bool(jobs) == (older_than is not None):
        raise UsageError("give either jobs or --older-than", "as in: rota rm 12, or rota rm --older-than 30d")
    client = Client()
    removed = []
    chosen = jobs if older_than is None else list(map(str, client._kept_since(older_than)))
    for job in chosen:
        try:
            done = client.rm(job)
            removed.append(done)
        except (NotFoundError, RefusedError) as error:
            note_error(error)
            continue
        lost = f", with {counted(done.undelivered_files, 'file')} that had not been delivered"
        note(f"deleted what was kept of job {done.job}" + lost * bool(done.undelivered_files))
    if not chosen:
        note(f"nothing is kept of a job of yours that ended more than {older_than} ago")
    if as_json:
        print_json(removed)
    sys.exit(int(len(removed) < len(chosen)))
