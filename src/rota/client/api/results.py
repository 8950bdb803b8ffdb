"""A job's table of results, and what it has used."""

import array
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from rota.client.api.job_lookup import FindingVerbs, Target
from rota.client.notices import tell
from rota.model import os_errors
from rota.model.input_limits import MAX_COLUMNS
from rota.model.options.kinds import JobRef, Names
from rota.model.results import table
from rota.model.results.sizing import Used
from rota.model.results.table import Column, Columns, Order, ResultPage, Scalar, Source
from rota.model.text import listed
from rota.model.views import UsageRow


class Table(NamedTuple):
    columns: list[Column]
    rows: Iterator[list[Scalar]]  # each is read only when it is asked for


class ResultVerbs(FindingVerbs):
    def results(
        self, job: JobRef, *, sort: str | None = None, state: Names = (), group: int | str | None = None
    ) -> list[dict[str, Scalar]]:
        """A flat dict for each task, ready for `pandas.DataFrame`. All have the same keys.

        `sort` is a column, with a - before it for the largest first.
        """
        columns, rows = self._table(self.choose(job, state=state, group=group), sort)
        return [table.as_object(row, columns, for_json=False) for row in rows]

    def _table(self, target: Target, sort: str | None) -> Table:
        found = self._connection.request("GET", f"/jobs/{target.job}/results/columns", Columns)
        if found.is_cut:
            tell(
                f"the tasks have over {MAX_COLUMNS:,} names; `rota show {target.job}.TASK` has all of one task's"
            )
        rows = self._rows(target, found)
        return Table(found.columns, rows if sort is None else _sorted(rows, Order(sort, found.columns)))

    def _rows(self, target: Target, columns: Columns) -> Iterator[list[Scalar]]:
        known = {(column.source, column.key) for column in columns.columns}
        late: dict[str, None] = {}
        query = target.query | ({} if target.task is None else {"tasks": str(target.task)})
        cursor: int | None = 0
        while cursor is not None:
            page = self._connection.request(
                "GET", f"/jobs/{target.job}/results", ResultPage, query | {"cursor": cursor}
            )
            for source in (Source.PARAMETER, Source.REPORTED):
                names = set().union(*(getattr(row, source) for row in page.rows))
                late |= dict.fromkeys(name for name in names if (source, name) not in known)
            yield from (table.cells(row, columns.columns) for row in page.rows)
            cursor = page.cursor
        if late and not columns.is_cut:
            tell(f"tasks that have ended meanwhile also have {listed(list(late))}; ask again for that")

    def job_usage(self, job: JobRef) -> UsageRow:
        """What one job has held and used so far: its own part of what `usage` reports."""
        return self._connection.request("GET", f"/jobs/{self.resolve(job).job}/usage", UsageRow)

    def _used(self, job: int) -> Used:
        return self._connection.request("GET", f"/jobs/{job}/used", Used)


def _sorted(rows: Iterable[list[Scalar]], order: Order) -> Iterator[list[Scalar]]:
    """Only the keys are in memory."""
    import tempfile

    keys = []
    offsets = array.array("q", [0])
    with tempfile.TemporaryFile() as spool:
        for row in rows:
            keys.append(order.key(row))
            try:
                offsets.append(offsets[-1] + spool.write(msgspec.json.encode(row)))
            except OSError as error:
                raise os_errors.of_staging(error, "cannot sort the results") from None
        spool.flush()
        for index in sorted(range(len(keys)), key=keys.__getitem__, reverse=order.is_descending):
            yield msgspec.json.decode(
                os.pread(spool.fileno(), offsets[index + 1] - offsets[index], offsets[index])
            )
