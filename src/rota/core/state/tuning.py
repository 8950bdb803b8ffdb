"""Those of the server's settings that the core goes by."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    lost_after_s: float = 120  # of silence, after which a node loses its tasks
    lease_s: float = 30  # the same, for an SSH host that was brought for one job
    quarantine_s: float = 30  # the first time; it doubles from there
    keep_warm_s: float = 60  # for which an idle slot waits for its job's next call
    half_life_s: float = 7 * 86_400  # of usage
    overdue_after_s: float = 86_400
    first_backoff_s: float = 1
    max_backoff_s: float = 300
    max_reruns: int = 3  # of a task whose node was lost
