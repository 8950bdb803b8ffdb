"""What the fork server of commands, servers and agents does once for them all."""

import gc
import importlib
import pkgutil

from rota.compat import shims
from rota.server import event_loop
from rota.store.db.database import Statement
from rota.store.db.sqlite import Sqlite

from support.processes import forking

_MODULES = (
    "psutil",
    "rota.agent.hardware.host_load",
    "rota.agent.main",
    "rota.cli.cluster.daemons",
    "rota.cli.main",
    "rota.server.main",
    "rota.server.ops.databases",
    "uvicorn.lifespan.off",
    *(module.name for module in pkgutil.walk_packages(shims.__path__, "rota.compat.shims.")),
)
_app = event_loop.create_app(None)  # which takes longer than all the rest of a forked server's start


def _app_for(service):
    _app.state.service = service
    return _app


for module in _MODULES:
    importlib.import_module(module)
for each in gc.get_objects():
    if type(each) is Statement:
        each.compiled(Sqlite.dialect)
event_loop.create_app = _app_for
forking.install()
