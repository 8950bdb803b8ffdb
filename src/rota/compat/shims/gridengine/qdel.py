"""`qdel`."""

from rota.client.api.client import Client
from rota.client.transport import own_task
from rota.compat.shims import rows
from rota.compat.shims.gridengine import job_names
from rota.compat.shims.rows import Row
from rota.directives.options import Option, Said, Table, idle, listed
from rota.errors import DeniedError, UsageError
from rota.model.text import plain

# Without -f too, a job is deleted whether or not its node answers.
_TABLE = Table([Option("-u", "users", listed), Option("-t", "tasks"), *idle("-f", takes=0)], gnu=False)


def run(words: list[str]) -> int:
    said = Said()
    named = _TABLE.parse(words, said, mixed=True)
    if not named and "users" not in said:
        raise UsageError("no job is named")
    if "tasks" in said:
        if len(named) != 1 or not named[0].isdecimal():
            raise UsageError("-t goes with one job id", "or write each like 12.1-5")
        named = [f"{named[0]}.{said.get('tasks')}"]
    client = Client()
    status = 0
    done = set[str]()
    user = client.whoami()
    chosen = job_names.named(client, named or ["*"], said.get("users"))
    for word, found in sorted(chosen.items(), key=lambda item: any(map(rows.is_own, item[1]))):
        if not found and word.partition(".")[0] not in done:
            print(f'denied: job "{plain(word)}" does not exist' if named else "There are no jobs registered")
            status = 1
        for job, own in sorted(rows.by_job(found).items(), key=lambda item: own_task.is_own(item[0])):
            try:
                rows.cancel(client, own)
                print("\n".join(f"{user} has {text}" for text in _deeds(own)))
                done.add(str(job))
            except DeniedError:
                print(f'{user} - you do not have the necessary privileges to delete the job "{job}"')
                status = 1
    return status


def _deeds(found: list[Row]) -> list[str]:
    job = found[0].job
    array = found[0].status.array
    deeds = [
        f"registered the {f'job-array task {job.id}.{job_names.tasks(row)}' if array else f'job {job.id}'} for deletion"
        for row in found
        if row.attempt
    ]
    for row in (row for row in found if not row.attempt):
        if sum(map(len, row.numbers)) == job.tasks.waiting:
            deeds.append(f"deleted job {job.id}")
        else:
            deeds.append(f"deleted job-array task {job.id}.{job_names.tasks(row)}")
    return deeds
