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
    from rota.client.executor import Executor
    from rota.client.futures import Future
    from rota.model.views import AttemptView, JobView, NodeView

__all__ = [
    "AttemptView",
    "CallError",
    "Client",
    "DeniedError",
    "Executor",
    "Future",
    "JobView",
    "NodeView",
    "NotFoundError",
    "RefusedError",
    "RotaError",
    "UnreachableError",
    "UsageError",
    "__version__",
]

# Every rota process imports this package, and most of them need none of these.
_LAZY = {
    "AttemptView": "rota.model.views",
    "Client": "rota.client.client",
    "Executor": "rota.client.executor",
    "Future": "rota.client.futures",
    "JobView": "rota.model.views",
    "NodeView": "rota.model.views",
}

if not TYPE_CHECKING:  # so that type checkers still report a misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'rota' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return __all__
