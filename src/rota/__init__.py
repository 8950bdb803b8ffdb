"""rota: one durable queue for commands, scripts and Python calls."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rota.errors import (
    CallError,
    DeniedError,
    NotFoundError,
    RefusedError,
    RotaError,
    UnreachableError,
    UsageError,
)
from rota.model.version import VERSION as __version__

if TYPE_CHECKING:
    from rota.client.client import Client
    from rota.client.events import Event
    from rota.client.executor import Executor
    from rota.client.futures import Future
    from rota.client.plugins import register_joblib
    from rota.client.provisions import Use
    from rota.inside import files, report, send_file
    from rota.model.views import AttemptView, JobView, NodeView

__all__ = [
    "AttemptView",
    "CallError",
    "Client",
    "DeniedError",
    "Event",
    "Executor",
    "Future",
    "JobView",
    "NodeView",
    "NotFoundError",
    "RefusedError",
    "RotaError",
    "UnreachableError",
    "UsageError",
    "Use",
    "__version__",
    "files",
    "register_joblib",
    "report",
    "send_file",
]

# Every rota process imports this package, and most of them need none of these.
_LAZY = {
    "AttemptView": "rota.model.views",
    "Client": "rota.client.client",
    "Event": "rota.client.events",
    "Use": "rota.client.provisions",
    **dict.fromkeys(("files", "report", "send_file"), "rota.inside"),
    "Executor": "rota.client.executor",
    "Future": "rota.client.futures",
    "JobView": "rota.model.views",
    "NodeView": "rota.model.views",
    "register_joblib": "rota.client.plugins",
}

if not TYPE_CHECKING:  # so that type checkers still report a misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'rota' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return __all__
