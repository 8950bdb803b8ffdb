"""Pools, their machines and what those have cost, on disk."""

from collections.abc import Iterable
from typing import TypeVar

import msgspec
import sqlalchemy as sa
from sqlalchemy import bindparam

from rota.model.cluster.clouds import Charge
from rota.model.cluster.pools import Machine, Pool, Stage
from rota.model.events import Charged, MachineChanged, PoolChanged
from rota.store.credentials import REVOKE_MACHINE
from rota.store.db.damage import Damage, Kind
from rota.store.db.database import Database, Statement, as_json, insert, upsert
from rota.store.schema import charges, machines, pools

T = TypeVar("T")
_PUT_POOL = upsert(pools, "name record", "record")
_DROP_POOL = Statement(pools.delete().where(pools.c.name == bindparam("of")))
_PUT_MACHINE = upsert(machines, "id gone record", "gone record")
_POOLS = Statement(sa.select(pools.c.name, pools.c.record).order_by(pools.c.name))
_NOT_GONE = Statement(
    sa.select(machines.c.id, machines.c.record).where(~machines.c.gone).order_by(machines.c.id)
)
_ONE = Statement(sa.select(machines.c.id, machines.c.record).where(machines.c.id == bindparam("of")))
_ADD_CHARGE = insert(charges, "until record")
_CHARGES = Statement(sa.select(charges.c.id, charges.c.record).where(charges.c.until > bindparam("since")))
_LAST = Statement(sa.select(sa.func.max(machines.c.id)))


class MachineRecords:
    def __init__(self, database: Database, damage: Damage) -> None:
        self._db = database
        self._damage = damage

    def save(self, event: PoolChanged | MachineChanged | Charged) -> None:
        match event:
            case Charged(charge):
                self._db.run(_ADD_CHARGE, until=charge.until, record=as_json(charge))
            case MachineChanged(machine):
                is_gone = machine.stage is Stage.GONE
                self._db.run(_PUT_MACHINE, id=machine.id, gone=is_gone, record=as_json(machine))
                if machine.stage in (Stage.STOPPING, Stage.GONE):
                    self._db.run(REVOKE_MACHINE, of=machine.id)
            case PoolChanged(pool) if event.forgotten:
                self._db.run(_DROP_POOL, of=pool.spec.name)
            case PoolChanged(pool):
                self._db.run(_PUT_POOL, name=pool.spec.name, record=as_json(pool))

    def pools(self) -> list[Pool]:
        return self._readable("pool", Pool, self._db.run(_POOLS))

    def machines(self) -> list[Machine]:
        return self._readable("machine", Machine, self._db.run(_NOT_GONE))

    def machine(self, key: int) -> Machine | None:
        return next(iter(self._readable("machine", Machine, self._db.run(_ONE, of=key))), None)

    def charges(self, since: float) -> list[Charge]:
        return self._readable("charge", Charge, self._db.run(_CHARGES, since=since))

    def last_id(self) -> int:
        return self._db.first(_LAST)[0] or 0

    def _readable(self, kind: Kind, model: type[T], rows: Iterable[tuple[object, str]]) -> list[T]:
        decode = msgspec.json.Decoder(model).decode
        return [found for key, record in rows if (found := self._damage.read(kind, key, decode, record))]
