"""Plain JSON to and from one namespace of a Kubernetes API server.

The official client finds the server and signs in. Its models are not used: they would drop or reject the fields
of a server newer than themselves.
"""

import json
import os
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

from rota.errors import RefusedError, RotaError, UnreachableError
from rota.pools.contract import TIMEOUT_S, PoolFullError
from rota.pools.threads import on_own_thread

Json = dict[str, Any]
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_CONNECT_S = 10
# Load balancers drop idle connections without a word, and a call on one would hang until its timeout.
_HEADERS = {"Accept": "application/json, */*", "Content-Type": "application/json", "Connection": "close"}
_OVER_QUOTA = re.compile(r"exceeded quota: \S+, requested: (\S+), used: \S+, limited: (\S+)")


class AbsentError(RefusedError):
    """The server has no such object."""


class Api:
    def __init__(self, kubeconfig: str | None, context: str | None, namespace: str | None) -> None:
        self._kubeconfig, self._context, self._namespace = kubeconfig, context, namespace
        self._connection: tuple[Any, str] | None = None

    def call(self, method: str, path: str, body: Json | None = None, **query: str | int) -> bytes:
        """RefusedError means that nothing was changed. After an UnreachableError that is not known."""
        try:
            return _bounded(lambda: self._exchange(method, path, body, query))
        except RotaError as error:
            if not isinstance(error, AbsentError):
                self._connection = None  # the user may have signed in again, or mended the file
            raise

    def _exchange(self, method: str, path: str, body: Json | None, query: dict[str, str | int]) -> bytes:
        client, namespace = self._connection = self._connection or self._connect()
        from urllib3.exceptions import ConnectTimeoutError

        try:
            request = client.param_serialize(
                method,
                f"/api/v1/namespaces/{{namespace}}/{path}",
                path_params={"namespace": namespace},
                query_params=list(query.items()),
                header_params=dict(_HEADERS),
                body=body,
                auth_settings=["BearerToken"],
            )
            reply = client.call_api(*request, _request_timeout=(_CONNECT_S, TIMEOUT_S))
            data: bytes = reply.read()
        except Exception as error:  # of urllib3, the client, or a sign-in that is being renewed
            kind = RefusedError if isinstance(error, ConnectTimeoutError) else UnreachableError
            raise kind(f"no answer from Kubernetes at {client.configuration.host}: {error}") from None
        if not 200 <= reply.status < 300:
            raise _failure(reply.status, data)
        return data

    def _connect(self) -> tuple[Any, str]:
        try:
            from kubernetes import client, config
        except ImportError:
            raise RefusedError(
                "the Kubernetes client is not installed", "pip install 'rota[kubernetes]'"
            ) from None
        settings = client.Configuration()
        files = self._kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
        chosen = self._kubeconfig or self._context or os.path.exists(os.path.expanduser(files))
        try:
            if not chosen and "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
                files = "this Pod's service account"
                config.load_incluster_config(settings)
                usual = _OWN_NAMESPACE.read_text().strip()
            else:
                loader = config.kube_config._get_kube_config_loader(
                    filename=files, active_context=self._context, persist_config=True
                )
                loader.load_and_set(settings)
                usual = loader.current_context["context"].get("namespace")
        except Exception as error:  # a malformed file can raise anything
            # YAML's own message quotes the line, which may hold a credential.
            cause = getattr(error, "problem", None) or error
            raise RefusedError(
                f"cannot sign in to Kubernetes with {files}: {cause}",
                "check the pool's `kubeconfig` and `context`",
            ) from None
        settings.retries = False  # a repeat would hide that the first try may have worked
        return client.ApiClient(settings), self._namespace or usual or "default"


def _failure(status: int, data: bytes) -> RotaError:
    try:
        message = str(json.loads(data)["message"])
    except (ValueError, LookupError, TypeError):  # from a proxy
        message = f"HTTP status {status}: {' '.join(data.decode(errors='replace').split())[:200]}"
    if status == 404:
        return AbsentError(message)
    if status == 401:
        return RefusedError(f"Kubernetes does not accept the credentials: {message}", "sign in again")
    if over_quota := _OVER_QUOTA.search(message):
        requested, limited = map(_amounts, over_quota.groups())
        if all(amount <= limited[name] for name, amount in requested.items()):
            return PoolFullError(message)
        return RefusedError(message, "one machine is more than the whole quota; make the pool's smaller")
    # A timeout may have come after the write, and a conflict is with something that exists.
    return (
        RefusedError(message)
        if 400 <= status < 500 and status not in (408, 409)
        else UnreachableError(message)
    )


def _amounts(listed: str) -> dict[str, Decimal]:
    """From a list like `limits.memory=4Gi,pods=2`."""
    from kubernetes.utils import parse_quantity

    pairs = (each.split("=") for each in listed.split(","))
    return {name: parse_quantity(amount) for name, amount in pairs}


def _bounded(work: Callable[[], bytes]) -> bytes:
    """The client's own timeouts do not cover name lookups, or the program that a kubeconfig signs in with."""
    try:
        return on_own_thread(work).result(TIMEOUT_S)
    except TimeoutError:
        raise UnreachableError(f"no answer from Kubernetes in {TIMEOUT_S} s") from None
