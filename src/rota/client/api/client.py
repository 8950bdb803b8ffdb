"""Everything that the command line can do, from Python. Each group of methods has a module beside this one."""

from typing import Self

from rota.client.api.job_control import ControllingVerbs
from rota.client.api.job_lookup import Target
from rota.client.api.nodes import NodeVerbs
from rota.client.api.operations import OperatingVerbs
from rota.client.api.pool_trials import PoolTrialVerbs
from rota.client.api.projects import ProjectVerbs
from rota.client.api.results import ResultVerbs
from rota.client.api.submitting import SubmittingVerbs
from rota.client.transport import logins
from rota.client.transport.connection import Connection
from rota.model.options.kinds import FilePath
from rota.wire import api

__all__ = ["Client", "Target"]


class Client(
    PoolTrialVerbs, SubmittingVerbs, ControllingVerbs, ResultVerbs, NodeVerbs, ProjectVerbs, OperatingVerbs
):
    """A cluster: the one in `home`, or of ROTA_TOKEN or `rota login`, or else the personal one, started when needed.

    A job is given by its id, by its name, or as the JobView that `submit` returned. A name means the newest job
    that has it. `"12.7"` and `"fit.7"` are single tasks. `cancel`, `retry`, `requeue`, `logs` and `results` also
    take several, like `"12.7-9"`.
    """

    def __init__(self, home: FilePath | None = None) -> None:
        self._connection = Connection(logins.locate(home))

    @classmethod
    def _over(cls, connection: Connection) -> Self:
        client = cls.__new__(cls)
        client._connection = connection
        return client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """A client holds nothing open between requests."""

    def down(self, *, cancel: bool = False, machines: bool = False) -> api.WentDown | None:
        """Stop the server and its agents; None if none ran. Unless cancelled, jobs go on at the next start.

        With `machines`, every pool's machines are destroyed, and `undestroyed` lists those that could not be.
        """
        return self._connection.go_down(cancel=cancel, machines=machines)
