"""The process that runs Apprise, which is slow to import and may block.

It outlives the server. Each message has a file, which it locks, and in which it notes each URL that has had the
message. So a server that restarts can ask again, and nobody gets a message twice.
"""

import contextlib
import fcntl
import logging
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from msgspec import Struct, json

from rota.model.jobs.notifying import service

_AT_ONCE = 8
_SECRET_LENGTH = 5  # shorter parts of a URL are ordinary words


class Message(Struct, frozen=True):
    urls: list[str]
    title: str = ""
    body: str = ""
    receipts: str | None = None  # the path of its file. With none, the URLs are only checked


def main() -> None:
    """Reads a list of messages, and prints for each what went wrong, or null."""
    messages = json.decode(sys.stdin.buffer.read(), type=list[Message])
    import apprise

    asset = apprise.AppriseAsset(app_id="rota", app_desc="rota", http_redirects=False)
    services = [[apprise.Apprise.instantiate(url, asset=asset) for url in each.urls] for each in messages]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        troubles = list(pool.map(_deliver, messages, services))
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.buffer.write(json.encode(troubles))
        sys.stdout.flush()


def _deliver(message: Message, services: list[Any]) -> str | None:
    import apprise

    pairs = list(zip(message.urls, services, strict=True))
    troubles = [f"Apprise cannot use this {service(url)}" for url, target in pairs if not target]
    if not message.receipts:
        return "; ".join(troubles) or None
    with open(message.receipts, "a+") as receipts:
        fcntl.flock(receipts, fcntl.LOCK_EX)
        receipts.seek(0)
        done = receipts.read().split()
        for index, (url, target) in enumerate(pairs):
            if str(index) in done or not target:
                continue
            # As text, so that Apprise escapes it for a service that takes markup.
            result = apprise.Apprise(target).notify(
                message.body, message.title, body_format=apprise.NotifyFormat.TEXT, log_level=logging.WARNING
            )
            if result:
                print(index, file=receipts, flush=True)
                os.fsync(receipts.fileno())
            else:
                complaints = ["it did not take the message", *(entry.message for entry in result.logs())]
                troubles.append(f"{service(url)}: {_without_secrets(complaints[-1], url)}")
    return "; ".join(troubles) or None


def _without_secrets(text: str, url: str) -> str:
    for part in re.split(r"[/:@?&=]", url.partition("://")[2]):
        if len(part) >= _SECRET_LENGTH:
            text = text.replace(part, "...")
    return text[:200].rstrip(".")
