"""Other schedulers' options for mail, as --mail and --notify-on."""

import getpass

from rota.directives.meaning import Meaning
from rota.directives.options import IDLE, listed
from rota.model.jobs import notifying
from rota.model.jobs.notifying import NotifyOn

_OF_SLURM = {
    "BEGIN": [NotifyOn.BEGIN],
    "END": [NotifyOn.END],
    "FAIL": [NotifyOn.FAILURE],
    "ALL": [NotifyOn.BEGIN, NotifyOn.END],
    "NONE": [],
}
_OF_QSUB = {"b": [NotifyOn.BEGIN], "e": [NotifyOn.END], "a": [NotifyOn.FAILURE], "n": []}


def of_slurm(text: str) -> dict[str, object]:
    return _events([word.upper() for word in listed(text)], _OF_SLURM)


def of_qsub(text: str) -> dict[str, object]:
    return _events([letter for letter in text if letter not in ", "], _OF_QSUB)


def _events(words: list[str], known: dict[str, list[NotifyOn]]) -> dict[str, object]:
    """Any other word, like TIME_LIMIT_90, is without effect."""
    events = [event.value for word in words for event in known.get(word, ())]
    return {"notify_on": events} | {word[:40]: IDLE for word in words if word not in known}


def recipients(text: str) -> dict[str, object]:
    """A script may hold `$USER@example.org`, which those schedulers accept and then cannot deliver."""
    addresses = [part.strip() for part in text.split(",") if part.strip()]
    wrong = [address for address in addresses if not notifying.is_address(address)]
    return {"mail": [address for address in addresses if address not in wrong]} | dict.fromkeys(wrong, IDLE)


def settle(found: Meaning) -> None:
    """An address alone asks for no mail."""
    said = found.said
    if said.get("notify_on"):
        found.copy("notify_on")
        found.ask("mail", said.get("mail") if "mail" in said else _own_name(), "mail", "notify_on")


def _own_name() -> list[str]:
    try:
        return list(filter(notifying.is_address, [getpass.getuser()]))
    except (KeyError, OSError):
        return []
