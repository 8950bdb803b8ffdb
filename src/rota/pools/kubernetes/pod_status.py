"""What a Pod's status says of its machine."""

from datetime import datetime

from msgspec.structs import replace

from rota.model.cluster.pools import Phase, Sighting
from rota.pools.kubernetes.api import Json

CONTAINER = "agent"
_STARTING = ("ContainerCreating", "PodInitializing")
_HOPELESS = ("InvalidImageName", "ErrImageNeverPull")
# The kubelet retries other failures for ever, and cannot tell a busy registry from a misspelt image.
_PATIENCE_S = 120
_OOM_KILLED = "reached its memory limit, so Kubernetes killed all that ran in it (OOMKilled)"


def sighting(pod: Json, now: float) -> Sighting:
    status, lifetime_s = pod.get("status", {}), pod["spec"].get("activeDeadlineSeconds")
    started_at = datetime.fromisoformat(status["startTime"]).timestamp() if "startTime" in status else now
    phase, message = _progress(pod, now - started_at)
    ends_at = started_at + lifetime_s if "startTime" in status and lifetime_s else None
    seen = Sighting(pod["metadata"]["name"], pod["metadata"]["uid"], phase, message, ends_at)
    if eviction := _eviction(status):
        return replace(seen, killed_because=f"was evicted by Kubernetes ({eviction})")
    if _exits(status).get(CONTAINER, {}).get("reason") == "OOMKilled":
        return replace(seen, killed_because=_OOM_KILLED, out_of_memory=True)
    return seen


def _eviction(status: Json) -> str:
    """By its node, which is short of something, or else by a drain or a preemption."""
    if status.get("reason") == "Evicted":
        return _words(status)
    disruption = _condition(status, "DisruptionTarget")
    return _words(disruption) if disruption.get("status") == "True" else ""


def _condition(status: Json, kind: str) -> Json:
    return next((each for each in status.get("conditions", []) if each["type"] == kind), {})


def _containers(status: Json) -> list[Json]:
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]


def _exits(status: Json) -> dict[str, Json]:
    states = {each["name"]: each["state"] for each in _containers(status)}
    return {name: state["terminated"] for name, state in states.items() if "terminated" in state}


def _progress(pod: Json, age_s: float) -> tuple[Phase, str]:
    status = pod.get("status", {})
    exits = _exits(status)
    deleted = "deletionTimestamp" in pod["metadata"]
    # Another container can keep the Pod running after the agent has gone.
    if deleted or CONTAINER in exits or status.get("phase") in ("Succeeded", "Failed"):
        return Phase.ENDED, (
            _words(status)
            or _eviction(status)
            or ("the Pod was deleted" if deleted else "")
            or "; ".join(
                f"{name} exited with status {how['exitCode']}: {_words(how)}"
                for name, how in exits.items()
                if how["exitCode"] or name == CONTAINER
            )
        )
    if not pod["spec"].get("nodeName"):
        return Phase.QUEUED, _words(_condition(status, "PodScheduled"))
    for container in _containers(status):
        waiting = container["state"].get("waiting", {})
        if (reason := waiting.get("reason")) and reason not in _STARTING:
            return Phase.ENDED if reason in _HOPELESS or age_s > _PATIENCE_S else Phase.RUNNING, _words(
                waiting
            )
    # It holds its resources from here on, so the time to join counts, also while an image is pulled.
    return Phase.RUNNING, "" if status.get("phase") == "Running" else "ContainerCreating"


def _words(state: Json) -> str:
    """On one line. A failed container's message is the end of its log."""
    lines = [line.strip() for line in state.get("message", "").splitlines() if line.strip()]
    return ": ".join(filter(None, (state.get("reason"), "; ".join(lines)[-1000:])))
