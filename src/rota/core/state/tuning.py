"""The server's settings that the core goes by."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    lost_after_s: float = 120
    lease_s: float = 30
    quarantine_s: float = 30
    keep_warm_s: float = 60
    half_life_s: float = 7 * 86_400  # of usage
    overdue_after_s: float = 86_400
    first_backoff_s: float = 1
    max_backoff_s: float = 300
    max_reruns: int = 3
