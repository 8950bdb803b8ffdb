"""What the dashboard and `rota top` draw."""

from typing import Annotated

from litestar import get
from litestar.datastructures import State
from litestar.params import FromQuery, Parameter

from rota.model import input_limits
from rota.model.dashboard_views import Curves, Overview, RunningTask, Span, TaskGrid, Timeline
from rota.model.jobs.job import State as JobState
from rota.server.auth.guard import USERS
from rota.server.queries import cluster_summary, job_queries, task_charts, task_statuses
from rota.server.routes.request_context import Call, Limit, Number, caller_of, service_of
from rota.wire import api


@get("/overview", allows=USERS)
async def show_overview(state: State) -> Overview:
    service = service_of(state)
    await service.until_agent_joined()
    return service.summary.overview()


@get("/overview/curves", allows=USERS)
async def show_curves(state: State, span: FromQuery[Span] = Span.HOUR) -> Curves:
    """What each user has held over time."""
    return service_of(state).recorder.curves(span)


@get("/running", allows=USERS)
async def list_running(
    state: State, request: Call, node: FromQuery[str | None] = None, after: Number = 0, limit: Limit = 200
) -> list[RunningTask]:
    """For the next page, pass the last `slot` as `after`."""
    return cluster_summary.running_tasks(service_of(state).writer, caller_of(request), node, after, limit)


@get("/jobs/{job:int}/tasks", allows=USERS, any_job=True)
async def list_tasks(
    state: State,
    request: Call,
    job: Number,
    states: FromQuery[list[JobState] | None] = None,
    cursor: Number = 0,
    limit: Limit = 200,
) -> api.TaskPage:
    """A page may be short, or empty, and still have a cursor."""
    writer = service_of(state).writer
    return task_statuses.of_job(
        writer, caller_of(request), job_queries.find(writer, job), states or [*JobState], cursor, limit
    )


@get("/jobs/{job:int}/picture", allows=USERS, any_job=True)
async def show_task_grid(
    state: State,
    job: Number,
    first: Number = 0,
    stop: Number = input_limits.MAX_ID,
    cells: Annotated[int, Parameter(ge=1, le=10_000)] = 1_000,
) -> TaskGrid:
    """The states of the tasks from position `first` until `stop`, in at most so many cells."""
    writer = service_of(state).writer
    return await task_charts.task_grid(writer, job_queries.find(writer, job), first, stop, cells)


@get("/jobs/{job:int}/timeline", allows=USERS, any_job=True)
async def show_timeline(state: State, job: Number) -> Timeline:
    writer = service_of(state).writer
    return task_charts.timeline(writer, job_queries.find(writer, job))


HANDLERS = [show_overview, show_curves, list_running, list_tasks, show_task_grid, show_timeline]
