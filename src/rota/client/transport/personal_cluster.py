"""Starting the personal cluster, or a private one, and telling its user what it cannot outlive or see."""

import contextlib
import functools
import os
import sys
from dataclasses import dataclass

import msgspec

from rota.client.notices import tell
from rota.errors import RefusedError, UnreachableError
from rota.host import locks, personal_server, this_node
from rota.host.home import Home, allocation, default_homes
from rota.model.jobs.environment import SLOT_MARKER

_NAMED_HOMES = 3


@dataclass(frozen=True)
class Private:
    """A cluster that ends with this process."""

    cpus: int


def start(home: Home, private: Private | None = None) -> None:
    """Start a server unless a good one is there. Of many clients at once, one starts it and the rest wait."""
    if sys.platform != "linux":
        raise RefusedError("a rota server needs Linux")
    home.create()
    with personal_server.turn(home):
        # Within the turn, or a waiting client of the older release could start its own server again.
        if locks.should_be_replaced(home.server_lock):
            locks.stop_if_personal(home.server_lock)
        if not locks.is_held(home.server_lock):
            personal_server.start_server(home, *((private.cpus, os.getpid()) if private else ()))


def refuse_shared_site() -> None:
    """Where the site names a shared cluster, a personal one would put load on its login node."""
    if server := this_node.site_server():
        local = os.path.isabs(server)
        raise UnreachableError(
            f"{this_node.SITE_SETTINGS} names the shared cluster {server}, so no personal one starts",
            "ask its admin to start `rota server`"
            if local
            else "ask its admin to start this machine's agent, or for a token for `rota login TOKEN`",
        )


def check_fit_for_jobs(home: Home, server: locks.Holder) -> None:
    """Before a submission: refuse another allocation's cluster, and say if a logout would end this one."""
    if SLOT_MARKER in os.environ:
        return
    if server.allocation and (own := allocation()) and own != server.allocation:
        raise RefusedError(
            f"the cluster in {home.path} runs in the allocation {server.allocation}, and this is {own}",
            "unset ROTA_HOME, or give each allocation its own",
        )
    if server.lifetime:
        _warn_of_logout(server.lifetime)


@functools.cache  # once is enough for a program that submits many
def _warn_of_logout(lifetime: str) -> None:
    from rota.host import systemd

    if lifetime == systemd.Lifetime.SESSION:
        tell(
            "this host will kill the cluster and its tasks when the login that started it ends",
            "stay logged in, or ask the admin for a user systemd with D-Bus, or for KillExcludeUsers",
        )
    elif not systemd.lingers():
        tell(
            "this host will kill the cluster and its tasks when you log out",
            "`loginctl enable-linger` prevents that, also for jobs that already run",
        )


def jobs_elsewhere(home: Home, *, running_only: bool = False) -> str | None:
    """Names the user's personal clusters on other hosts, or in other allocations, that have had jobs."""
    found = []
    with contextlib.suppress(OSError):
        if not os.environ.get("ROTA_HOME") and home.path.parent == default_homes().resolve():
            others = (Home(path) for path in home.path.parent.iterdir() if path != home.path)
            found = sorted(filter(None, (_describe(other, running_only) for other in others)), reverse=True)
    if not found:
        return None
    more = f"; and {len(found) - _NAMED_HOMES} more" if len(found) > _NAMED_HOMES else ""
    return f"you have jobs {'; '.join(text for *_, text in found[:_NAMED_HOMES])}{more}"


def _describe(home: Home, running_only: bool) -> tuple[bool, float, str] | None:
    """Whether it is up, when it last started or stopped, and how to reach it. Its database is its server's alone."""
    holder = locks.last_holder(home.server_lock)
    try:
        last_job = msgspec.json.decode((home.path / "last-ids.json").read_bytes())["ids"][0]
    except (OSError, msgspec.DecodeError, LookupError, TypeError):
        last_job = None  # the last release kept no such file
    if not holder or last_job == 0:
        return None
    # An allocation's end kills its server, and a lock on another host may not show here.
    is_up = not holder.ended and (
        locks.is_held(home.server_lock) or not (holder.is_here or holder.allocation)
    )
    if running_only and not is_up:
        return None
    text = f"on {holder.host}"
    if holder.allocation or holder.is_here:
        within = f" in the allocation {holder.allocation}" if holder.allocation else ""
        text += f"{within}, with ROTA_HOME={home.path}"
    return is_up, home.server_lock.stat().st_mtime, text
