"""Everything that one server keeps, opened together."""

from pathlib import Path

from rota.store.accounting import Accounting
from rota.store.attempt_history import AttemptHistory
from rota.store.blobs import Blobs
from rota.store.credentials import Credentials
from rota.store.db.damage import Damage
from rota.store.db.database import Database
from rota.store.files import Files
from rota.store.machine_records import MachineRecords
from rota.store.notes import Notes
from rota.store.outcomes.cache import Cache
from rota.store.outcomes.failures import Failures
from rota.store.outcomes.notifications import Notifications
from rota.store.outcomes.results import Results
from rota.store.output import Output
from rota.store.payloads import Payloads
from rota.store.records import Records
from rota.store.usage_history import UsageHistory


class Store:
    def __init__(self, database: Database, blobs: Path) -> None:
        self.database = database
        self.damage = Damage()
        self.records = Records(self.database, self.damage)
        self.machine_records = MachineRecords(self.database, self.damage)
        self.payloads = Payloads(self.database)
        self.history = AttemptHistory(self.database, self.damage)
        self.results = Results(self.database, self.damage)
        self.failures = Failures(self.database, self.damage)
        self.cache = Cache(self.database)
        self.notifications = Notifications(self.database)
        self.accounting = Accounting(self.database, self.damage)
        self.usage_history = UsageHistory(self.database)
        self.output = Output(self.database)
        self.notes = Notes(self.database, self.damage)
        self.files = Files(self.database, self.damage)
        self.credentials = Credentials(self.database)
        self.blobs = Blobs(blobs)
