"""Watching a cluster as a whole, and its settings."""

import os
from typing import TYPE_CHECKING, Any

from rota.client.transport.connection import Connection
from rota.model.dashboard_views import Curves, Overview, RunningTask
from rota.net import connecting, http
from rota.wire import api

if TYPE_CHECKING:
    from rota.model.cluster.checkups import Finding

_BACKUP_S = 86_400


class OperatingVerbs:
    _connection: Connection

    def overview(self) -> Overview:
        return self._connection.request("GET", "/overview", Overview)

    def curves(self, span: str = "hour") -> Curves:
        """What each user has held over the last hour, day, week or month."""
        return self._connection.request("GET", "/overview/curves", Curves, {"span": span})

    def running(self, *, node: str | None = None, limit: int | None = None) -> list[RunningTask]:
        return self._connection.listing(
            "/running",
            list[RunningTask],
            lambda last: {"node": node, "after": last.slot if last else 0},
            limit,
        )

    def web_link(self) -> str:
        """Signs one browser in to the dashboard, within ten minutes."""
        address = self._connection.address
        asked = api.NewLink(local=address.endpoints[0].startswith("/"))
        link = self._connection.request("POST", "/web/links", api.Link, body=asked)
        if link.port:
            return f"http://127.0.0.1:{link.port}{link.path}"
        probe, endpoint = connecting.connect(address, http.TIMEOUT_S)
        probe.close()
        return f"https://{endpoint}{link.path}"

    def doctor(self, *directories: str | os.PathLike[str]) -> "list[Finding]":
        """What is well and what to mend, on this machine and in the cluster. It starts no cluster.

        Nodes are asked whether they share the directories, or else your home and the working directory.
        """
        from rota.client import doctor

        return doctor.examine(self._connection, directories)

    def settings(self) -> dict[str, Any]:
        """Those in force, as rota.toml would have them, without secrets."""
        return self._connection.request("GET", "/settings", dict[str, Any])

    def reload(self) -> api.Reloaded:
        """Have the server read rota.toml again. If it is wrong, nothing changes."""
        return self._connection.request("POST", "/settings/reload", api.Reloaded)

    def back_up(self, directory: str | os.PathLike[str]) -> int:
        """Copy the running cluster into a new directory, which can be a ROTA_HOME. Gives its size in bytes."""
        self._connection.whoami()  # which starts a personal cluster
        asked = api.Backup(os.path.abspath(directory))
        return self._connection.request_once("POST", "/backup", int, body=asked, timeout_s=_BACKUP_S)
