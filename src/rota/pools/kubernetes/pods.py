"""Machines that are Pods.

The token is in a Secret of the same name. The Pod is made first, so that the Secret can name it as its owner from
the start, and Kubernetes deletes the two together. A Pod cannot start until its Secret exists, and one that
never got it is listed as ended.
"""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from rota.errors import RefusedError, RotaError, UnreachableError
from rota.model.cluster import pod_memory
from rota.model.cluster.pools import Phase, Sighting
from rota.pools import programs, setup_lines
from rota.pools.contract import Order, Place
from rota.pools.kubernetes.api import AbsentError, Api, Json
from rota.pools.kubernetes.pod_status import CONTAINER, sighting

_LABEL = "rota/pool"
_MOUNT = "/var/run/rota"
_PAGE = 200
_OWN_FIELDS = (("metadata", "name"), ("metadata", "namespace"), ("spec", "restartPolicy"))

_Text = Annotated[str, Meta(min_length=1)]


class Options(Struct, frozen=True, forbid_unknown_fields=True):
    image: _Text
    namespace: _Text | None = None
    context: _Text | None = None
    kubeconfig: _Text | None = None
    node_selector: dict[str, str] = {}
    service_account: _Text | None = None
    gpu_resource: _Text = "nvidia.com/gpu"
    setup: tuple[str, ...] = ()
    rota: programs.Program = "rota"  # in the image
    pod: dict[str, dict[str, Any]] = {}

    def __post_init__(self) -> None:
        programs.words(self.rota)
        if unknown := sorted(self.pod.keys() - {"metadata", "spec"}):
            raise ValueError(f"`pod` holds only `metadata` and `spec`, not `{unknown[0]}`")
        for part, field in _OWN_FIELDS:
            if field in self.pod.get(part, {}):
                raise ValueError(f"`pod.{part}.{field}` is set by rota")


class Kind:
    def __init__(self, place: Place, options: Options) -> None:
        self._place, self._options = place, options
        self._api = Api(options.kubeconfig, options.context, options.namespace)
        self._label = place.prefix.rstrip("-")  # a label cannot end in a dash
        self._supplied: set[str] = set()  # Pods known to have their Secret, which saves asking

    def launch(self, order: Order) -> None:
        pod = json.loads(self._api.call("POST", "pods", self._manifest(order), fieldValidation="Strict"))
        owner = {"apiVersion": "v1", "kind": "Pod", "name": order.name, "uid": pod["metadata"]["uid"]}
        secret = {
            "metadata": {"name": order.name, "labels": {_LABEL: self._label}, "ownerReferences": [owner]},
            "immutable": True,
            "stringData": {"token": order.token},
        }
        try:
            self._api.call("POST", "secrets", secret)
        except RefusedError as refusal:
            try:
                self._delete(f"pods/{order.name}", gracePeriodSeconds=0)
            except RotaError:
                raise UnreachableError(refusal.message) from None
            raise
        self._supplied.add(order.name)

    def list(self) -> list[Sighting]:
        return [self._sighting(pod) for pod in self._pods()]

    def terminate(self, machine: Sighting) -> None:
        # The log goes with the Pod. It is not worth a failure, nor the right to read logs.
        with contextlib.suppress(RotaError, OSError):
            log = self._api.call(
                "GET", f"pods/{machine.name}/log", container=CONTAINER, tailLines=20, limitBytes=20_000
            )
            (self._place.directory / f"{machine.name}.log").write_bytes(log)
        self._delete(f"pods/{machine.name}")

    def last_words(self, name: str) -> str:
        self._supplied.discard(name)
        with contextlib.suppress(RotaError):  # this only hurries the garbage collector
            self._delete(f"secrets/{name}")
        path = self._place.directory / f"{name}.log"
        words = path.read_text(errors="replace") if path.exists() else ""
        path.unlink(missing_ok=True)
        return words.strip()

    def _pods(self) -> Iterator[Json]:
        query: Json = {"labelSelector": f"{_LABEL}={self._label}", "limit": _PAGE, "continue": ""}
        while True:
            try:
                page = json.loads(self._api.call("GET", "pods", **query))
                pods, query["continue"] = page["items"], page["metadata"].get("continue")
            except (ValueError, LookupError, TypeError):
                raise UnreachableError("the answer from Kubernetes is not a list of Pods") from None
            yield from (pod for pod in pods if pod["metadata"]["name"].startswith(self._place.prefix))
            if not query["continue"]:
                return

    def _sighting(self, pod: Json) -> Sighting:
        seen = sighting(pod, time.time())
        if (
            seen.phase != Phase.ENDED
            and pod["status"]["phase"] == "Pending"
            and self._lacks_secret(seen.name)
        ):
            return replace(seen, phase=Phase.ENDED, message="its launch was cut short before it had a token")
        return seen

    def _lacks_secret(self, name: str) -> bool:
        """Only if that is sure. Otherwise the time to join ends the machine, and the listing still holds."""
        if name not in self._supplied:
            try:
                self._api.call("GET", f"secrets/{name}")
            except RefusedError as error:
                return isinstance(error, AbsentError)
            self._supplied.add(name)
        return False

    def _delete(self, path: str, **query: Any) -> None:
        with contextlib.suppress(AbsentError):
            self._api.call("DELETE", path, **query)

    def _manifest(self, order: Order) -> Json:
        spec, options = self._place.spec, self._options
        memory_bytes = spec.memory_bytes and pod_memory.limit_for(spec.memory_bytes, spec.cpus)
        wanted = {"cpu": spec.cpus, "memory": memory_bytes, options.gpu_resource: spec.gpus}
        amounts = {name: str(amount) for name, amount in wanted.items() if amount}
        # With a limit, one task that writes more than it has booked would get the whole Pod evicted.
        storage = {"ephemeral-storage": str(spec.disk_bytes)} if spec.disk_bytes else {}
        argv = setup_lines.before(options.setup, [*programs.words(options.rota), *order.arguments], "sh")
        container = {
            "name": CONTAINER,
            "image": options.image,
            "command": ["sh", "-c", f'exec "$@" < {_MOUNT}/token', "sh"],
            # Kubernetes would expand $(NAME).
            "args": [word.replace("$", "$$") for word in argv],
            "resources": {"requests": amounts | storage, "limits": amounts},
            "volumeMounts": [{"name": "rota-token", "mountPath": _MOUNT, "readOnly": True}],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        pod_spec = {
            "containers": [container],
            "volumes": [{"name": "rota-token", "secret": {"secretName": order.name}}],
            "restartPolicy": "Never",
            "activeDeadlineSeconds": spec.lifetime_s and math.ceil(spec.lifetime_s),
            "nodeSelector": options.node_selector,
            "serviceAccountName": options.service_account,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,  # a Service named rota would set ROTA_* variables
            "shareProcessNamespace": True,  # pid 1 is then the Pod's own, which reaps, whatever the image
        }
        identity = {"metadata": {"name": order.name, "labels": {_LABEL: self._label}}}
        manifest: Json = _merged(_merged({"spec": pod_spec}, options.pod), identity)
        return manifest


def _merged(own: Any, theirs: Any) -> Any:
    """Tables merge by key. Lists of tables merge by `name`, and grow by the rest. Anything else is replaced."""
    if isinstance(own, dict) and isinstance(theirs, dict):
        return own | {key: _merged(own.get(key), value) for key, value in theirs.items()}
    if isinstance(own, list) and isinstance(theirs, list) and all(isinstance(x, dict) for x in own + theirs):
        names = [item["name"] for item in own]
        changed = [
            _merged(item, next((other for other in theirs if other.get("name") == item["name"]), {}))
            for item in own
        ]
        return changed + [item for item in theirs if item.get("name") not in names]
    return theirs
