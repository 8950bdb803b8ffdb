"""What the fork server of commands, servers and agents imports."""

import importlib

from support.processes import forking

for module in (
    "rota.agent.main",
    "rota.agent.hardware.host_load",
    "rota.cli.main",
    "rota.server.main",
    "rota.server.event_loop",
    "rota.server.ops.databases",
    "rota.store.db.sqlite",
):
    importlib.import_module(module)
forking.install()
