"""dispy's API, on a rota cluster. Write `import rota.dispy as dispy`, or run `rota dispy PROGRAM`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rota.compat.dispy.log import logger
from rota.compat.dispy.values import ClusterStatus, DispyJob, DispyNode, DispyNodeAvailInfo
from rota.dispy import config, httpd

if TYPE_CHECKING:
    from rota.compat.dispy.allocations import NodeAllocate
    from rota.compat.dispy.constructors import JobCluster, SharedJobCluster
    from rota.compat.dispy.recovery import recover_jobs

__version__ = "4.15.2"  # the release of dispy whose API this is

__all__ = [
    "ClusterStatus",
    "DispyJob",
    "DispyNode",
    "DispyNodeAvailInfo",
    "JobCluster",
    "NodeAllocate",
    "SharedJobCluster",
    "config",
    "httpd",
    "logger",
    "recover_jobs",
]

# Jobs import this package too, where there may be only the standard library.
_LAZY = {
    "JobCluster": "constructors",
    "NodeAllocate": "allocations",
    "SharedJobCluster": "constructors",
    "recover_jobs": "recovery",
}

if not TYPE_CHECKING:  # so that type checkers still report a misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'rota.dispy' has no attribute {name!r}")
        return getattr(import_module(f"rota.compat.dispy.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
