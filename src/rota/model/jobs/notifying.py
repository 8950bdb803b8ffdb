"""Where and when to send word of a job. A URL is a secret, so no message here repeats one."""

import re
from collections.abc import Iterable
from enum import StrEnum

from rota.errors import UsageError
from rota.model.input_limits import MAX_RECIPIENTS, check_count

_LONGEST_URL = 4_096
# The patterns are compiled when first used, since every command imports this.
# Stricter than any parser, so that Apprise cannot find another host in it than rota has.
_URL = r"(?i)([a-z][a-z0-9]{0,30})://(?:[^\s/?#@\\]*@)?([^\s/?#@\\]*)(/[^\s?\\]*)?(?:\?([^\s\\]*))?"
_ADDRESS = r"(?ai)\w[\w.+-]{0,63}(?:@[a-z0-9][a-z0-9.-]{0,200})?"
# Others can name a second host, or a file on the server.
_HARMLESS_SETTINGS = ("to", "priority", "tags", "topic", "thread", "format")


class NotifyOn(StrEnum):
    BEGIN = "begin"
    END = "end"
    FAILURE = "failure"  # any end but success


def check_urls(urls: tuple[str, ...]) -> None:
    check_count("URLs to notify", len(urls), MAX_RECIPIENTS)
    for url in urls:
        if is_address(url) and "@" in url:
            raise UsageError("--notify takes a URL, and this is a mail address", "use --mail")
        if len(url) > _LONGEST_URL or not url.isprintable() or not re.fullmatch(r"\w{1,31}://\S+", url):
            raise UsageError(
                "--notify takes a URL, and this is none", "write it like ntfys://TOPIC or slack://A/B/C"
            )


def check_addresses(addresses: tuple[str, ...]) -> None:
    check_count("mail addresses", len(addresses), MAX_RECIPIENTS)
    for address in addresses:
        if not is_address(address):
            raise UsageError(f"{address[:60]!r} is no mail address")


def is_address(text: str) -> bool:
    """A name alone counts, and is at the domain that the cluster's mail comes from."""
    return bool(re.fullmatch(_ADDRESS, text))


def service(url: str) -> str:
    """All of it that may be shown."""
    return f"{url.partition('://')[0].lower()}://..."


def parse_allowed(entry: str) -> str:
    """An entry of `notify_allow`."""
    if not (match := re.fullmatch(r"([a-z][a-z0-9]*://[\w.:\[\]-]*)/?", entry.strip().lower())):
        raise UsageError(
            f"{entry[:60]!r} is neither a service nor a host", "write it like slack:// or ntfys://ntfy.sh"
        )
    return match[1]


def why_not_allowed(url: str, allowed: Iterable[str]) -> str | None:
    match = re.fullmatch(_URL, url)
    if not match or {f"{match[1]}://".lower(), f"{match[1]}://{match[2]}".lower()}.isdisjoint(allowed):
        return f"the server may not contact this {service(url)}"
    for setting in filter(None, re.split("[&;]", match[4] or "")):
        if setting.partition("=")[0].lower() not in _HARMLESS_SETTINGS:
            return f"after the ? of a URL to notify, the server takes only {', '.join(_HARMLESS_SETTINGS)}"
    return None
