"""Reading `rota.toml` again while the server runs. If any of it is wrong, nothing changes."""

import asyncio
import logging
from dataclasses import fields, replace

from rota.core.state.clock import Now
from rota.errors import RotaError
from rota.server import settings
from rota.server.autoscaler import scaling_loop
from rota.server.ops import server_log
from rota.server.service import Service
from rota.wire.api import Reloaded

log = logging.getLogger(__name__)
_AT_START = ("database", "storage", "listen", "advertise", "web_port")
_running: set[asyncio.Task[None]] = set()


async def reload(service: Service) -> Reloaded:
    writer = service.writer
    read = settings.load(service.home.settings)
    was = writer.settings
    names = [field.name for field in fields(read) if field.compare]
    changed = [name for name in names if getattr(read, name) != getattr(was, name)]
    later = [name for name in changed if name in _AT_START]
    new = replace(read, **{name: getattr(was, name) for name in later})
    handler = server_log.open_handler(new, service.home, personal=service.is_personal)

    def apply(now: Now) -> None:
        scaling_loop.apply_file(writer, new.pools, now)
        writer.use_settings(new)

    try:
        await writer.commit(apply)
    except RotaError:
        handler.close()
        raise
    server_log.use(handler, new)
    done = Reloaded([settings.key_of(name) for name in changed if name not in later], later)
    log.info("read the settings again; changed: %s", ", ".join(done.changed) or "none")
    if later:
        log.warning("these change only at the next start: %s", ", ".join(later))
    return done


def on_signal(service: Service) -> None:
    async def attempt() -> None:
        try:
            await reload(service)
        except RotaError as error:
            log.error("the settings stay as they were: %s", error)

    task = asyncio.create_task(attempt())
    _running.add(task)  # the loop keeps only a weak reference
    task.add_done_callback(_running.discard)
