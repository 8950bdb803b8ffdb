"""What squeue's lines mean. The states and reasons are those of Slurm 22.05 and 24.11."""

import re
from collections.abc import Iterable

from rota.errors import UnreachableError
from rota.model.cluster.pools import Phase, Sighting

FORMAT = "%j|%i|%T|%e|%D|%P|%r"

# CONFIGURING is while its node powers up, which is no fault of the agent.
_WAITING = ("PENDING", "CONFIGURING", "REQUEUE_FED")
_RUNNING = ("RUNNING", "RESIZING", "SIGNALING", "STOPPED", "SUSPENDED")
_OVER = (
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "DEADLINE"),
    *("NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "OUT_OF_MEMORY"),
)
_REVOKED = "REVOKED"  # what the cluster that took a job says, once another of its federation has it
_ELSEWHERE = "another cluster of the federation has it"

# Slurm keeps a job pending for these reasons until a person steps in. For some it prints a sentence.
_HOPELESS = (
    r"JobHeld(Admin|User)|JobHoldMaxRequeue|[a-z ]+ requeued held|job requeued in (held|special exit) state",
    r"DependencyNeverSatisfied|BadConstraints|Invalid(Account|QOS)",
    r"Reservation(Deleted|Invalid)|Reservation \S+ (was deleted|is invalid)",
    r"BurstBufferOperation|burst_buffer/\w+: Invalid burst buffer spec .*",
)
# The same, but of one partition and its QOS. A job that names several may yet start in another.
_HOPELESS_THERE = (
    r"Partition(Config|TimeLimit)|MaxMemPerLimit",
    r"(Account|QOS)NotAllowed|Job's (account|QOS) not (permitted|known).*|uid \d+ not in group permitted .*",
    r"(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+",
)
# For a job of one node this means only that the partition's nodes are down just now.
_TOO_MANY_NODES = "PartitionNodeLimit"


def sightings(lines: Iterable[str]) -> list[Sighting]:
    """One for each name. Each cluster of a federation may have a record of a job."""
    return list({each.name: each for each in sorted(map(sighting, lines), key=_weight)}.values())


def _weight(record: Sighting) -> tuple[bool, bool, bool]:
    return record.message != _ELSEWHERE, not record.gone, record.phase is Phase.RUNNING


def sighting(line: str) -> Sighting:
    try:
        name, job, state, end, nodes, partitions, reason = line.split("|", 6)
    except ValueError:
        raise UnreachableError(f"squeue printed a line that rota cannot read: {line!r}") from None
    reason = "" if reason == "None" else reason
    if state == _REVOKED:
        return Sighting(name, job, Phase.QUEUED, _ELSEWHERE)
    if state in _WAITING:
        phase = Phase.ENDED if _is_hopeless(reason, nodes, partitions) else Phase.QUEUED
        return Sighting(name, job, phase, reason)
    if state in _RUNNING:
        return Sighting(name, job, Phase.RUNNING, ends_at=float(end) if end.isdecimal() else None)
    return Sighting(name, job, Phase.ENDED, f"{state} ({reason})" if reason else state, gone=state in _OVER)


def _is_hopeless(reason: str, nodes: str, partitions: str) -> bool:
    if re.fullmatch("|".join(_HOPELESS), reason):
        return True
    if "," in partitions:
        return False
    if reason == _TOO_MANY_NODES:
        return nodes != "1"
    return bool(re.fullmatch("|".join(_HOPELESS_THERE), reason))
