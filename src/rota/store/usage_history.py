"""What users held over time, in steps of several lengths."""

from collections.abc import Iterator, Mapping

import sqlalchemy as sa
from msgspec.structs import asdict
from sqlalchemy import bindparam

from rota.model.dashboard_views import Amounts
from rota.store.db.database import Database, Statement, upsert
from rota.store.schema import loads

_SUMS = "cpus memory_bytes gpus"
_STEPS = loads.c.step_s == bindparam("step_s")
_ADD = upsert(loads, f"step_s start owner {_SUMS}", _SUMS, adding=True)
_DROP = Statement(loads.delete().where(_STEPS, loads.c.start < bindparam("since")))
_SINCE = Statement(
    sa.select(*loads.c["start", "owner", *_SUMS.split()]).where(_STEPS, loads.c.start >= bindparam("since"))
)


class UsageHistory:
    def __init__(self, database: Database) -> None:
        self._db = database

    def add(self, step_s: int, start: int, sums: Mapping[str, Amounts], keep_since: int) -> None:
        rows = [
            {"step_s": step_s, "start": start, "owner": user, **asdict(each)} for user, each in sums.items()
        ]
        self._db.run_many(_ADD, rows)
        self._db.run(_DROP, step_s=step_s, since=keep_since)

    def since(self, step_s: int, since: int) -> Iterator[tuple[int, str, Amounts]]:
        for start, user, *sums in self._db.run(_SINCE, step_s=step_s, since=since):
            yield start, user, Amounts(*sums)
