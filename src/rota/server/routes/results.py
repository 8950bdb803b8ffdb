"""What a job's tasks have come to: their results and usage, and their output as a browser reads it."""

from collections.abc import AsyncIterator

from litestar import get
from litestar.datastructures import State
from litestar.response import Stream

from rota.model import input_limits
from rota.model.dashboard_views import Blocked, OutputWindow
from rota.model.jobs.job import Job
from rota.model.results.sizing import Used
from rota.model.results.table import Columns, ResultPage
from rota.model.views import UsageRow
from rota.server.auth.guard import USERS
from rota.server.queries import accounting, job_queries, logs, task_charts
from rota.server.queries.results import result_table
from rota.server.routes.request_context import Groups, Number, Numbers, States, choice_of, service_of
from rota.server.writer import Writer


def _kept(state: State, job: int) -> tuple[Writer, Job]:
    writer = service_of(state).writer
    return writer, job_queries.find_kept(writer, job)


def _download(content: AsyncIterator[bytes], name: str, media_type: str) -> Stream:
    headers = {"content-disposition": f'attachment; filename="{name}"', "x-content-type-options": "nosniff"}
    return Stream(content, media_type=media_type, headers=headers)


@get("/jobs/{job:int}/results", allows=USERS)
async def list_results(
    state: State,
    job: Number,
    tasks: Numbers = None,
    states: States = None,
    groups: Groups = None,
    cursor: Number = 0,
) -> ResultPage:
    """A row for each task, in their order."""
    return await result_table.page(*_kept(state, job), choice_of(tasks, states, groups), cursor)


@get("/jobs/{job:int}/results/columns", allows=USERS)
async def list_columns(state: State, job: Number, stop: Number = input_limits.MAX_ID) -> Columns:
    """Those that the tasks before the position `stop` have."""
    return await result_table.columns(*_kept(state, job), stop)


@get("/jobs/{job:int}/results/csv", allows=USERS, include_in_schema=False)
async def download_results(state: State, job: Number) -> Stream:
    return _download(result_table.as_csv(*_kept(state, job)), f"rota-{job}.csv", "text/csv")


@get("/jobs/{job:int}/used", allows=USERS, any_job=True)
async def show_used(state: State, job: Number) -> Used:
    writer = service_of(state).writer
    return await result_table.used(writer, job_queries.find(writer, job))


@get("/jobs/{job:int}/usage", allows=USERS, any_job=True)
async def show_usage(state: State, job: Number) -> UsageRow:
    """The job's own part of what `POST /usage` reports."""
    writer = service_of(state).writer
    return await accounting.of_job(writer, job_queries.find(writer, job))


@get("/jobs/{job:int}/blocked", allows=USERS, any_job=True)
async def list_blocked(state: State, job: Number) -> Blocked:
    """The first tasks that wait for other tasks."""
    writer = service_of(state).writer
    return task_charts.blocked(writer, job_queries.find(writer, job))


@get("/jobs/{job:int}/tasks/{task:int}/output", allows=USERS)
async def read_window(
    state: State,
    job: Number,
    task: Number,
    attempt: Number = 1,
    after: Number = 0,
    before: Number = input_limits.MAX_ID,
) -> OutputWindow:
    """The last of an attempt's output between two of its pieces."""
    return logs.window(*_kept(state, job), task, attempt, after, before)


@get("/jobs/{job:int}/tasks/{task:int}/output/text", allows=USERS, include_in_schema=False)
async def download_output(state: State, job: Number, task: Number, attempt: Number = 1) -> Stream:
    writer, record = _kept(state, job)
    position = job_queries.span_of(writer, record, task).start
    return _download(logs.whole(writer, job, position, attempt), f"rota-{job}.{task}.log", "text/plain")


HANDLERS = [
    list_results,
    list_columns,
    download_results,
    show_used,
    show_usage,
    list_blocked,
    read_window,
    download_output,
]
