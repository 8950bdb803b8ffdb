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
    from rota.client.api.client import Client
    from rota.client.executor.events import Event
    from rota.client.executor.executor import Executor
    from rota.client.executor.futures import Future
    from rota.client.executor.staged_files import Use
    from rota.client.executor.values.shared_values import Ref
    from rota.compat.joblib.registration import register_joblib
    from rota.inside import files, report, send_file
    from rota.inside.file_values import File
    from rota.model.views import AttemptView, JobView, NodeView

__all__ = [
    "AttemptView",
    "CallError",
    "Client",
    "DeniedError",
    "Event",
    "Executor",
    "File",
    "Future",
    "JobView",
    "NodeView",
    "NotFoundError",
    "Ref",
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
    "Client": "rota.client.api.client",
    "Event": "rota.client.executor.events",
    "Use": "rota.client.executor.staged_files",
    **dict.fromkeys(("files", "report", "send_file"), "rota.inside"),
    "Executor": "rota.client.executor.executor",
    "File": "rota.inside.file_values",
    "Ref": "rota.client.executor.values.shared_values",
    "Future": "rota.client.executor.futures",
    "JobView": "rota.model.views",
    "NodeView": "rota.model.views",
    "register_joblib": "rota.compat.joblib.registration",
}

if not TYPE_CHECKING:  # so that type checkers still report a misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'rota' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return __all__
